"""What the dashboard costs a run."""

import contextlib
import json
import os
import pty
import subprocess
import termios
from functools import partial

from harness import ROOT, Bench, Sample, Table


def train(bench: Bench, *flags: str) -> Sample:
    """Trains the default model on a terminal whose output is read and dropped."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    run = ["--data", ROOT / "crates", "--out", bench.scratch / "watched", "--force"]
    steps = ["--steps", 60, "--eval-every", 0, "--sample-tokens", 0]
    command = [str(it) for it in bench.command("train", *run, *steps, *flags)]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while os.read(ours, 1 << 16):
                pass
        os.close(ours)
        return Sample([json.loads(child.communicate()[0])["tokens_per_s"]])


def row(bench: Bench) -> list[str]:
    turns = {"bar": partial(train, bench), "dashboard": partial(train, bench, "--dashboard")}
    plain, watched = (it.median for it in bench.alternate(turns).values())
    return [f"{plain:,.0f}", f"{watched:,.0f}", f"{watched / plain - 1:+.1%}"]


TABLES = [Table("watching", ["Tokens/s", "Progress bar", "Dashboard", "Change"], {"tiny": row})]
