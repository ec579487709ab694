"""Whole training steps, against PyTorch."""

import json
import os
import random
import shutil
import sys
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness import Bench, Process, Sample, Table, run_json

WARM_UP_STEPS = 2
# The norm reads the gradient. AdamW reads it again, rewrites three f32 arrays, and writes the
# weight in bf16 for both directions.
OPTIMIZER_BYTES = 4 + 4 + 3 * 8 + 2 * 2
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
# What holds each of PyTorch's three libraries of kernels to AVX2.
TORCH_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# Makes glibc keep the memory that PyTorch frees, so that no step waits for fresh pages.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def config(family: str, sizes: Sequence[int], heads: Sequence[int]) -> dict[str, Any]:
    shape = dict(zip(SIZES + HEADS, [*sizes, *heads], strict=True))
    fixed = {"tie_word_embeddings": True, "max_position_embeddings": 4096}
    return {"model_type": family, **shape, **fixed}


STORIES_15M = config("llama", (32000, 288, 768, 6), (6, 6, 48))
STORIES_110M = config("llama", (32000, 768, 2048, 12), (12, 12, 64))
QWEN3 = config("qwen3", (151936, 1024, 3072, 28), (16, 8, 128))
SMOLLM2 = config("llama", (49152, 576, 1536, 30), (9, 3, 64))


@dataclass(frozen=True)
class Work:
    config: dict[str, Any]
    batch: int
    seq: int
    steps: int
    """Timed steps in a turn."""
    mode: str = "eager"
    """How PyTorch is known to be fastest: eager or compiled."""
    hub_id: str = ""
    """Where the weights are, unless they are random."""
    lora: int = 0
    int8: bool = False
    """Whether to time int8 products as well."""
    threads: int | None = None
    isa: str = ""
    peer_keeps_memory: bool = False

    def model(self, bench: Bench) -> str:
        path = bench.scratch / "config.json"
        path.write_text(json.dumps(self.config))
        return self.hub_id or str(path)


class Ours:
    """Runs `milane train` on random tokens until it has logged enough steps."""

    def __init__(self, bench: Bench, work: Work, precision: str) -> None:
        self.bench, self.work, self.precision = bench, work, precision
        self.start: dict[str, Any] = {}

    def command(self, steps: int, *flags: object) -> list[object]:
        """Makes the data, and clears the run folder."""
        work, data, out = self.work, self.bench.scratch / "tokens.bin", self.bench.scratch / "run"
        ids = random.Random(0).choices(range(min(work.config["vocab_size"], 1 << 16)), k=1 << 18)
        data.write_bytes(array("H", ids).tobytes())
        shutil.rmtree(out, ignore_errors=True)
        args = ["--model", work.model(self.bench), "--data", data, "--out", out, "--steps", steps]
        args += ["--batch", work.batch, "--seq", work.seq, "--eval-every", 0]
        args += ["--precision", self.precision, *(["--lora", work.lora] if work.lora else [])]
        return self.bench.command("train", *args, *flags, threads=work.threads)

    def __call__(self) -> Sample:
        work, command, out = self.work, self.command(1000), self.bench.scratch / "run"
        process, steps = Process(command, {"MILANE_ISA": work.isa}), list[float]()
        while len(steps) < WARM_UP_STEPS + work.steps:
            time.sleep(0.2)
            if process.child.poll() is not None:
                raise process.failure()
            events = read_events(out / "metrics.jsonl")
            steps = [event["step_ms"] for event in events if event["event"] == "step"]
        self.start = events[0]
        return Sample(steps[WARM_UP_STEPS:], process.finish(kill=True)[1])

    def limit_ms(self) -> float:
        """The products at the machine's peak, and then the optimizer at its bandwidth."""
        work, sizes = self.work, self.work.config
        tokens, precision = work.batch * work.seq, self.start["precision"]
        limit = partial(self.bench.limit, threads=work.threads, isa=work.isa)
        wide = limit("bf16" if precision == "int8" else precision)
        # Forward and input gradient for every weight; the weight's own gradient if it is trained.
        linear = 4 * tokens * self.start["parameters"]
        trained = (6 if work.lora else 2) * tokens * self.start["trainable"]
        heads = sizes["num_hidden_layers"] * sizes["num_attention_heads"]
        attention = 6 * tokens * work.seq * heads * sizes["head_dim"]
        seconds = linear / limit(precision).flops + (trained + attention) / wide.flops
        return float(1e3 * (seconds + OPTIMIZER_BYTES * self.start["trainable"] / wide.bytes))


def read_events(path: Path) -> list[dict[str, Any]]:
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


class Peer:
    """PyTorch at our precision. It waits between turns if memory allows, so as to compile once."""

    def __init__(self, bench: Bench, ours: Ours, mode: str) -> None:
        self.bench, self.ours, self.mode = bench, ours, mode
        self.process: Process | None = None

    def __call__(self) -> Sample:
        work, script = self.ours.work, Path(__file__).with_name("torch_trainer.py")
        settings = {name: getattr(work, name) for name in ("lora", "batch", "seq", "steps")}
        settings |= {"model": work.model(self.bench), "mode": self.mode}
        settings["threads"] = work.threads or self.bench.threads
        settings["bf16"] = self.ours.start["precision"] == "bf16"
        env = TORCH_AVX2 if work.isa == "avx2" else {}
        env = env | (KEEP_MEMORY if work.peer_keeps_memory else {})
        self.process = self.process or Process([sys.executable, script, json.dumps(settings)], env)
        answer = self.process.ask()
        self.bench.peers.add(f"PyTorch {answer['version']}")
        if answer["peak_mib"] * 2**20 * 4 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
            self.close()
        return Sample(answer["ms"], answer["peak_mib"])

    def close(self) -> None:
        if self.process:
            self.process.finish(kill=True)
        self.process = None


def measure(work: Work, bench: Bench) -> list[str]:
    ours = {"milane": Ours(bench, work, "auto")}
    if work.int8:
        ours["int8"] = Ours(bench, work, "int8")
    modes = ("eager", "compiled") if bench.every_peer else (work.mode,)
    peers = {mode: Peer(bench, ours["milane"], mode) for mode in modes}
    try:
        samples = bench.alternate({**ours, **peers})
    finally:
        for peer in peers.values():
            peer.close()
    mode = min(modes, key=lambda mode: samples[mode].median)
    theirs, sample, limit = samples[mode], samples["milane"], ours["milane"].limit_ms()
    int8 = samples["int8"].median if work.int8 else None
    memory = sample.peak_mib / theirs.peak_mib
    return [
        f"{sample.median:,.0f} ms, {ours['milane'].start['precision']}",
        f"{theirs.median:,.0f} ms, {mode}",
        f"**{theirs.median / sample.median:.2f}x**",
        f"{int8:,.0f} ms, {theirs.median / int8:.2f}x" if int8 else "-",
        f"{limit:,.0f} ms ({limit / sample.median:.0%})",
        f"{sample.peak_mib:,.0f} of {theirs.peak_mib:,.0f} ({memory:.0%})",
    ]


def serial_share(work: Work, bench: Bench) -> list[str]:
    """What more threads would not speed up: ops that ran on one, and the time between ops."""
    path, flags = bench.scratch / "trace.json", ("--sample-tokens", 0, "--profile")
    run_json(Ours(bench, work, "auto").command(WARM_UP_STEPS + 2 * work.steps, *flags, path))
    trace = json.loads(path.read_text())
    ops = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    within = 1e3 * trace["otherData"]["serial_ms"] / sum(op["dur"] for op in ops)
    # From the first update to the last there are only whole steps, and nothing is compiled.
    updates = [index for index, op in enumerate(ops) if op["name"].startswith("adamW")]
    steady = ops[updates[0] : updates[-1]]
    between = 1 - sum(op["dur"] for op in steady) / (ops[updates[-1]]["ts"] - steady[0]["ts"])
    return [f"{share:.1%}" for share in (within, between, within + between)]


def table(name: str, rows: dict[str, Work]) -> Table:
    header = ["Sequences × tokens", "milane", "PyTorch", "Speed-up", "With int8 products"]
    header += ["Limit (reached)", "Peak MiB, of PyTorch's"]
    return Table(name, header, {row: partial(measure, work) for row, work in rows.items()})


SMALL = Work(STORIES_110M, 1, 256, steps=6)
LORA = Work(SMOLLM2, 4, 256, 4, "compiled", "HuggingFaceTB/SmolLM2-135M", lora=8, int8=True)
TABLES = [
    table(
        "training",
        {
            "Stories110M, 1 × 256": SMALL,
            "The same, with PyTorch's allocator tuned": replace(SMALL, peer_keeps_memory=True),
            "Stories110M, 10 × 256": Work(STORIES_110M, 10, 256, 3, "compiled", int8=True),
            "Qwen3-0.6B, 1 × 256": Work(QWEN3, 1, 256, steps=3),
            "SmolLM2-135M with LoRA 8, 4 × 256": LORA,
        },
    ),
    table(
        "shapes",
        {
            "Stories110M, 1 × 32": replace(SMALL, seq=32, steps=4),
            "Stories15M, 64 × 32": Work(STORIES_15M, 64, 32, steps=3),
            "Stories15M, 1 × 4,096": Work(STORIES_15M, 1, 4096, steps=2),
            "Stories110M, 1 × 256, one thread": replace(SMALL, steps=3, threads=1),
            "Stories110M, 1 × 256, AVX2": replace(SMALL, steps=3, isa="avx2"),
        },
    ),
    Table(
        "serial",
        ["Sequences × tokens", "Ops on one thread", "Between ops", "Serial share"],
        {
            "Stories110M, 1 × 256": partial(serial_share, SMALL),
            "SmolLM2-135M with LoRA 8, 4 × 256": partial(serial_share, LORA),
        },
    ),
]
