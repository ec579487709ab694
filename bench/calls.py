"""The cost of going through Python. The package must be installed: `pip install .`"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from harness import ROOT, Bench, Sample, Table, run_json

TINY = """<ir_version: 10, opset_import: ["": 21]>
    g (float[16] a, float[16] b) => (float[16] y) { sum = Add(a, b) y = Relu(sum) }"""


def timed(call: Callable[[], object], calls: int, unit: float) -> Sample:
    """Nine means of `calls` calls each."""
    means = []
    for _ in range(10):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        means.append((time.perf_counter() - start) / calls / unit)
    return Sample(means[1:])


def cells(bench: Bench, ours: Callable[[], Sample], peer: Callable[[], Sample]) -> Sequence[str]:
    figures = bench.alternate({"Python": ours, "peer": peer})
    python, other = figures["Python"].median, figures["peer"].median
    return [f"{python:,.2f}", f"{other:,.2f}", f"{other / python:.2f}x"]


def tiny(bench: Bench) -> Sequence[str]:
    import milane
    import onnx
    import onnxruntime

    path, options = bench.scratch / "tiny.onnx", onnxruntime.SessionOptions()
    onnx.save(onnx.parser.parse_model(TINY), path)
    options.intra_op_num_threads = bench.threads
    session = onnxruntime.InferenceSession(path, options)
    context = milane.Context("cpu", threads=bench.threads)
    graph, inputs = context.load(path), {name: np.ones(16, np.float32) for name in "ab"}
    ours, theirs = partial(context.compute, graph, inputs), partial(session.run, ["y"], inputs)
    assert np.array_equal(ours()["y"], theirs()[0])
    return cells(bench, lambda: timed(ours, 10_000, 1e-6), lambda: timed(theirs, 10_000, 1e-6))


def resnet(bench: Bench) -> Sequence[str]:
    import milane
    from onnx_models import prepare

    model, arrays = prepare("resnet50")
    context = milane.Context("cpu", threads=bench.threads)
    ours = partial(context.compute, context.load(model), dict(np.load(arrays)))
    command = bench.command("run", model, "--inputs", arrays, "--repeat", 45)
    return cells(
        bench, lambda: timed(ours, 5, 1e-3), lambda: Sample([run_json(command)[0]["run_ms"]])
    )


def training(bench: Bench) -> Sequence[str]:
    import milane

    data = ROOT / "crates"

    def folder() -> Path:
        return Path(tempfile.mkdtemp(dir=bench.scratch))

    def ours() -> Sample:
        run = milane.train(data, out=folder(), steps=60, device="cpu", threads=bench.threads)
        return Sample([run["step_ms"]])

    def theirs() -> Sample:
        command = bench.command("train", "--data", data, "--out", folder(), "--steps", 60)
        return Sample([run_json(command)[0]["step_ms"]])

    return cells(bench, ours, theirs)


TABLES = [
    Table(
        "python",
        ["Work, and its peer", "Python", "Peer", "Ratio"],
        {
            "Add and relu on 16 floats, in µs; ONNX Runtime": tiny,
            "ResNet-50, in ms; `milane run`": resnet,
            "A step of `tiny`, in ms; `milane train`": training,
        },
    )
]
