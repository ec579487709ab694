"""Tokenizing and learning a tokenizer, beside the `tokenizers` package. As a script, the peer."""

import json
import sys
import sysconfig
import time
from functools import partial
from pathlib import Path

from harness import Bench, Sample, Table, run_json

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def write_text(path: Path, megabytes: int) -> None:
    """Code and prose: the sources of Python's own library, repeated as need be."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(it.read_text(errors="replace") for it in sources).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(text)


def row(megabytes: int, learns: bool, bench: Bench) -> list[str]:
    path = bench.scratch / "text.txt"
    write_text(path, megabytes)
    model = ["--model", "stories15m"] if learns else ["--tokenizer", TOKENIZER]
    threads = {"RAYON_NUM_THREADS": str(bench.threads)}

    def ours() -> Sample:
        start = time.perf_counter()
        _, peak = run_json(bench.command("data", "--data", path, "--rows", 0, *model))
        return Sample([time.perf_counter() - start], peak)

    def theirs() -> Sample:
        result, peak = run_json([sys.executable, __file__, path, int(learns)], threads)
        bench.peers.add(f"tokenizers {result['version']}")
        return Sample([result["seconds"]], peak)

    we, peer = bench.alternate({"milane": ours, "tokenizers": theirs}).values()
    times = [f"{we.median:.2f} s", f"{peer.median:.2f} s", f"{peer.median / we.median:.1f}x"]
    return [*times, f"{we.peak_mib:,.0f} / {peer.peak_mib:,.0f} MiB"]


def run_peer(path: str, learns: bool) -> None:
    """Encodes batches of 64 KB pieces on all cores, with no offsets, and keeps nothing."""
    import tokenizers

    start = time.perf_counter()
    if learns:
        learner = tokenizers.ByteLevelBPETokenizer()
        learner.train([path], vocab_size=32000, show_progress=False)
        tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())
    else:
        tokenizer = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
        start = time.perf_counter()
    with open(path) as file:
        while batch := [it for _ in range(64) if (it := file.read(1 << 16))]:
            tokenizer.encode_batch_fast(batch, add_special_tokens=False)
    print(json.dumps({"seconds": time.perf_counter() - start, "version": tokenizers.__version__}))


TABLES = [
    Table(
        "tokenizing",
        ["Work", "milane", "tokenizers", "Speed-up", "Peak memory"],
        {
            "50 MB with SmolLM2's tokenizer": partial(row, 50, False),
            "1 GB with the same": partial(row, 1000, False),
            "Learn 32,000 tokens from 10 MB, and tokenize it": partial(row, 10, True),
        },
    )
]

if __name__ == "__main__":
    run_peer(sys.argv[1], sys.argv[2] == "1")
