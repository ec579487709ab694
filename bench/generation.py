"""Reading a prompt and writing tokens, against llama.cpp."""

import json
import math
import statistics
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
from harness import CACHE, Bench, Process, Sample, Table, run_json
from training import QWEN3, SMOLLM2

SMOLLM2_ID = "HuggingFaceTB/SmolLM2-135M"
NEW_TOKENS = 64
# For each of our formats: the peer's, and the bytes of a weight with its share of the scales.
FORMATS = {"bf16": ("BF16", 2.0), "int8": ("Q8_0", 66 / 64), "int4": ("Q4_0", 34 / 64)}


@dataclass(frozen=True)
class Work:
    weights: str
    config: dict[str, Any]
    prompt: int = 256
    depth: int = 0
    """The tokens that are already in the cache when decoding starts."""
    repeats: int = 3
    threads: int | None = None
    isa: str = ""

    def model(self, bench: Bench) -> list[object]:
        """The flags that name the model. Any but SmolLM2 has random weights."""
        if self.config is SMOLLM2:
            return ["--model", SMOLLM2_ID]
        path = bench.scratch / "config.json"
        path.write_text(json.dumps(self.config))
        return ["--model", path, "--scratch", "--tokenizer", SMOLLM2_ID]

    def generate(self, bench: Bench, prompt: int, tokens: int) -> list[object]:
        args = [*self.model(bench), "--raw", "--prompt", " the" * prompt, "--max-tokens", tokens]
        args += ["--ignore-eos", "--temperature", 0]
        args += [] if self.weights == "bf16" else ["--quantize", self.weights]
        return bench.command("generate", *args, threads=self.threads)

    def limits(self, bench: Bench) -> tuple[float, float]:
        """Tokens a second, at the peak rate of products and at the rate of reading."""
        sizes, limit = self.config, partial(bench.limit, threads=self.threads, isa=self.isa)
        width, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
        queries, keys = (
            sizes[f"num_{it}_heads"] * sizes["head_dim"] for it in ("attention", "key_value")
        )
        linear = layers * width * (2 * queries + 2 * keys + 3 * sizes["intermediate_size"])
        seconds = 2 * linear / limit("bf16" if self.weights == "bf16" else "int8").flops
        seconds += 2 * layers * queries * self.prompt / limit("bf16").flops
        weights = (linear + width * sizes["vocab_size"]) * FORMATS[self.weights][1]
        cache = 2 * 2 * layers * keys * (self.depth + NEW_TOKENS / 2)
        return 1 / seconds, limit("bf16").bytes / (weights + cache)


def ours(bench: Bench, work: Work, prefill: bool) -> Sample:
    """Each figure comes from a new process, so it includes compiling and first touching memory."""
    command = (
        work.generate(bench, work.prompt, 1)
        if prefill
        else work.generate(bench, max(work.depth, 1), NEW_TOKENS + 1)
    )
    runs = [run_json(command, {"MILANE_ISA": work.isa})[0] for _ in range(work.repeats)]
    if prefill:
        return Sample([1e3 * len(run["prompt_ids"]) / run["prefill_ms"] for run in runs])
    return Sample([1e3 * run["decode_tokens"] / run["decode_ms"] for run in runs])


def gguf(bench: Bench, work: Work) -> Path:
    """The model in the peer's format, with every matrix quantized as ours are."""
    name = f"{work.config['model_type']}-{work.config['hidden_size']}"
    plain, path = (CACHE / f"{name}-{kind}.gguf" for kind in ("BF16", FORMATS[work.weights][0]))
    CACHE.mkdir(parents=True, exist_ok=True)
    if not plain.exists():
        Process(
            [
                bench.milane,
                "export",
                *work.model(bench),
                "--format",
                "gguf",
                "--dtype",
                "bf16",
                "--out",
                plain,
            ]
        ).finish()
    if not path.exists():
        partial_file = path.with_suffix(".part")
        Process(
            [
                llama_cpp.programs("") / "llama-quantize",
                "--pure",
                plain,
                partial_file,
                FORMATS[work.weights][0],
            ]
        ).finish()
        partial_file.rename(path)
    return path


def theirs(bench: Bench, work: Work, prefill: bool, flash: str) -> Sample:
    args = (
        ["-p", work.prompt, "-n", 0] if prefill else ["-p", 0, "-n", NEW_TOKENS, "-d", work.depth]
    )
    args += ["-m", gguf(bench, work), "-t", work.threads or bench.threads, "-r", work.repeats]
    (result,), _ = run_json(
        [llama_cpp.programs(work.isa) / "llama-bench", *args, "-fa", flash, "-o", "json"]
    )
    bench.peers.add(f"llama.cpp from {llama_cpp.PACKAGE.replace('==', ' ')}")
    return Sample(result["samples_ts"])


def measure(work: Work, bench: Bench) -> list[str]:
    cells = []
    for prefill, limit in zip((True, False), work.limits(bench), strict=True):
        modes = ("on", "off") if bench.every_peer else ("auto",)
        peers = {
            f"flash attention {mode}": partial(theirs, bench, work, prefill, mode) for mode in modes
        }
        samples = bench.alternate({"milane": partial(ours, bench, work, prefill), **peers})
        rate, peer = samples["milane"].median, max(samples[name].median for name in peers)
        cells += [
            f"{rate:,.0f}",
            f"{peer:,.0f}",
            f"**{rate / peer:.2f}x**",
            f"{limit:,.0f} ({rate / limit:.0%})",
        ]
    return cells


def first_token(work: Work, bench: Bench) -> list[str]:
    """The whole life of a process that writes one token after ten, with the file already cached."""
    seconds, peak_mib = [], math.nan
    for turn in range(1 + bench.rounds * work.repeats):
        began = time.perf_counter()
        # A mirror of the Hub may be asked anew for each file that the model lacks.
        _, peak_mib = run_json(work.generate(bench, 10, 1), {"HF_HUB_OFFLINE": "1"} if turn else {})
        seconds.append(time.perf_counter() - began)
    return [f"{statistics.median(seconds[1:]):.2f} s", f"{peak_mib:,.0f}"]


SMALL = {name: Work(name, SMOLLM2) for name in FORMATS}
WORKS = {
    **{f"SmolLM2-135M, {name}": work for name, work in SMALL.items()},
    **{f"Qwen3-0.6B, {name}": Work(name, QWEN3, repeats=1) for name in FORMATS},
    "SmolLM2-135M, int8, 2,048 tokens": replace(SMALL["int8"], prompt=2048, depth=2048, repeats=1),
    "SmolLM2-135M, int8, one thread": replace(SMALL["int8"], threads=1, repeats=2),
    "SmolLM2-135M, int8, AVX2": replace(SMALL["int8"], isa="avx2", repeats=2),
}
COMPARED = ("llama.cpp", "Speed-up", "Limit (reached)")
TABLES = [
    Table(
        "generation",
        ["Tokens a second", "Prefill", *COMPARED, "Decode", *COMPARED],
        {row: partial(measure, work) for row, work in WORKS.items()},
    ),
    Table(
        "first-token",
        ["SmolLM2-135M", "First token", "Peak MiB"],
        {name: partial(first_token, work) for name, work in SMALL.items()},
    ),
]
