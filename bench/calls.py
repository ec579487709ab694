"""The cost of going through Python and C. The package must be installed: `pip install .`"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from harness import ROOT, Bench, Process, Sample, Table, run_json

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
    figures = bench.alternate({"ours": ours, "peer": peer})
    we, other = figures["ours"].median, figures["peer"].median
    return [f"{we:,.2f}", f"{other:,.2f}", f"{other / we:.2f}x"]


def through_c(bench: Bench, model: Path, inputs: int, calls: int, unit_ms: float) -> Sample:
    """Compiles `dispatch.c` against the library beside the binary, and runs it."""
    crate, folder, program = ROOT / "crates/milane-c", bench.milane.parent, bench.scratch / "c"
    flags = [f"-I{crate}/include", f"-I{crate}/examples", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    Process(["cc", "-O2", ROOT / "bench/dispatch.c", *flags, "-lmilane_c", "-o", program]).finish()
    return Sample([run_json([program, model, inputs, bench.threads, calls])[0] / unit_ms])


def tiny(in_c: bool, bench: Bench) -> Sequence[str]:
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
    c, python = partial(through_c, bench, path, 2, 10_000, 1e-3), partial(timed, ours, 10_000, 1e-6)
    return cells(bench, c if in_c else python, partial(timed, theirs, 10_000, 1e-6))


def resnet(in_c: bool, bench: Bench) -> Sequence[str]:
    import milane
    from onnx_models import prepare

    model, arrays = prepare("resnet50")
    context = milane.Context("cpu", threads=bench.threads)
    ours = partial(context.compute, context.load(model), dict(np.load(arrays)))
    command = bench.command("run", model, "--inputs", arrays, "--repeat", 45)
    c, python = partial(through_c, bench, model, 1, 5, 1), partial(timed, ours, 5, 1e-3)
    return cells(bench, c if in_c else python, lambda: Sample([run_json(command)[0]["run_ms"]]))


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
        "interfaces",
        ["Work, and its peer", "milane", "Peer", "Ratio"],
        {
            "Python: add and relu on 16 floats, in µs; ONNX Runtime": partial(tiny, False),
            "Python: ResNet-50, in ms; `milane run`": partial(resnet, False),
            "Python: a step of `tiny`, in ms; `milane train`": training,
            "C: add and relu on 16 floats, in µs; ONNX Runtime from Python": partial(tiny, True),
            "C: ResNet-50, in ms; `milane run`": partial(resnet, True),
        },
    )
]
