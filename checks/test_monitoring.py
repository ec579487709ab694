"""TensorBoard files by TensorBoard's own reader, traces, and the dashboard on a real terminal."""

import json
import shlex
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TEXT = Path(__file__).resolve().parent.parent / "LICENSE"
TRAIN = ["train", "--data", TEXT, "--seq", 16, "--batch", 1, "--sample-tokens", 4, "--threads", 1]


def events(run, kind):
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return [it for it in map(json.loads, lines) if it["event"] == kind]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def test_tensorboard_has_each_step_once_after_a_crash_and_a_resume(milane, tmp_path):
    run = tmp_path / "run"
    flags = ["--out", run, "--steps", 9999, "--save-every", 0, "--eval-every", 4]
    milane(*TRAIN, *flags, "--stop-after", 5)
    resume = ["train", "--resume", "--out", run]
    with subprocess.Popen([milane.path, *resume], stderr=subprocess.DEVNULL) as crashing:
        wait_for(lambda: len(events(run, "step")) > 14)
        crashing.kill()
    milane(*resume, "--stop-after", 12)

    board = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
    assert [it["step"] for it in events(run, "step")] == list(range(1, 13))
    for kind, tags in {
        "step": ["train/loss", "train/lr", "train/grad_norm", "speed/tokens", "speed/step_ms"],
        "validation": ["validation/loss"],
    }.items():
        for tag in tags:
            expected = [(it["step"], np.float32(it[tag.split("/")[1]])) for it in events(run, kind)]
            assert expected and [(it.step, it.value) for it in board.Scalars(tag)] == expected


def test_a_profile_is_a_table_and_a_trace_of_slices(milane, tmp_path):
    run, trace = tmp_path / "run", tmp_path / "trace.json"
    for command in [[*TRAIN, "--out", run, "--steps", 2], ["generate", "--model", run]]:
        done = milane.run(*command, "--profile", trace)
        slices = [it for it in json.loads(trace.read_text())["traceEvents"] if it["ph"] == "X"]
        assert any("attention" in it["name"] for it in slices)
        assert any(it["name"] in done.stderr for it in slices)
        for before, after in zip(slices, slices[1:], strict=False):
            assert before["tid"] == after["tid"]
            assert before["ts"] + before["dur"] <= after["ts"] + 1e-6


class Terminal:
    """A shell in a tmux server of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.tmux("new-session", "-d", "-x", 80, "-y", 24, "-c", folder, "bash --norc")

    def tmux(self, *args):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.folder / "tmux", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def start(self, *command):
        line = f"stty -g >before; {shlex.join(map(str, command))}; s=$?; stty -g >after"
        self.tmux("send-keys", f"clear; {line}; echo status=$s", "Enter")

    def shows(self, *texts):
        def screen():
            text = self.tmux("capture-pane", "-p")
            return all(it in text for it in texts) and text

        return wait_for(screen)

    def assert_restored(self, status):
        self.shows(f"status={status}")
        assert self.tmux("display", "-p", "#{alternate_on}#{cursor_flag}").strip() == "01"
        assert (self.folder / "before").read_text() == (self.folder / "after").read_text()


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("MILANE_CACHE", str(tmp_path / "cache"))
    terminal = Terminal(tmp_path)
    yield terminal
    terminal.tmux("kill-server")


def test_the_dashboard_follows_a_run_and_gives_the_terminal_back(milane, terminal, tmp_path):
    terminal.start(milane.path, *TRAIN, "--steps", 999999, "--out", "run", "--dashboard")
    terminal.shows("training  run", "/999999", "FLOP/s", "optimizer", "CPU ")
    terminal.tmux("resize-window", "-x", 20, "-y", 5)
    terminal.tmux("resize-window", "-x", 130, "-y", 40)
    wait_for(lambda: len(terminal.shows("ctrl-c").strip().splitlines()) == 40)
    terminal.tmux("send-keys", "C-c")
    terminal.assert_restored(130)
    assert events(tmp_path / "run", "end")[-1]["outcome"] == "stopped"

    terminal.start(milane.path, "watch", "run")
    terminal.shows("stopped  run")
    terminal.tmux("send-keys", "Home")
    terminal.shows("replay at step 0")
    terminal.tmux("send-keys", "q")
    terminal.assert_restored(0)

    terminal.start(milane.path, "train", "--resume", "--out", "run", "--dashboard")
    terminal.shows("training  run")
    terminal.tmux("kill-server")
    wait_for(lambda: len(events(tmp_path / "run", "end")) == 2)
