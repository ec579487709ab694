"""Saving and resuming a run, beside `torch.save` and `torch.load`. As a script, the peer."""

import json
import os
import sys
import time
from pathlib import Path

from harness import Bench, Sample, Table, run_json
from training import SMALL, Ours, read_events


def measure(bench: Bench) -> list[str]:
    run, loads = bench.scratch / "run", dict[str, Sample]()

    def sample(name: str, save_ms: float, load_ms: float) -> Sample:
        loads.setdefault(name, Sample([])).values.append(load_ms)
        return Sample([save_ms])

    def ours() -> Sample:
        run_json(Ours(bench, SMALL, "auto").command(1, "--sample-tokens", 0))
        run_json(bench.command("train", "--resume", "--out", run, "--steps", 2))
        last = {event["event"]: event for event in read_events(run / "metrics.jsonl")}
        return sample("milane", last["checkpoint"]["save_ms"], last["start"]["setup_ms"])

    def theirs() -> Sample:
        command = [sys.executable, __file__, SMALL.model(bench), bench.scratch, bench.threads]
        return sample("PyTorch", *run_json(command)[0])

    saves = bench.alternate({"milane": ours, "PyTorch": theirs})
    return [
        cell
        for times in (saves, loads)
        for we, peer in [(times["milane"].median, times["PyTorch"].median)]
        for cell in (f"{we:,.0f}", f"{peer:,.0f}", f"{peer / we:.2f}x")
    ]


def run_peer(config: str, folder: Path, threads: int) -> None:
    """Saves the model and AdamW's moments to disk, and then makes both again from the files."""
    import torch
    import transformers
    from torch_trainer import load

    torch.set_num_threads(threads)
    folder, model = folder / "torch", load(config, 0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.zeros(1, 8, dtype=torch.long)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()

    start = time.perf_counter()
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    saved = time.perf_counter()
    del model, optimizer

    # The weights are cloned, since their mapped pages would else be read during the first step.
    resumed = time.perf_counter()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for weight in model.parameters():
        weight.data = weight.data.clone()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    print(json.dumps([1e3 * (saved - start), 1e3 * (time.perf_counter() - resumed)]))


COMPARED = ("PyTorch", "Speed-up")
TABLES = [
    Table(
        "checkpoints",
        ["Milliseconds", "Save", *COMPARED, "Resume", *COMPARED],
        {"Stories110M": measure},
    )
]

if __name__ == "__main__":
    run_peer(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
