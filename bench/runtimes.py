"""Times one ONNX file in milane, ONNX Runtime or OpenVINO, on tensors made beforehand."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Bench, Sample, run_json

WARM_UP_RUNS = 3


def milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3


@dataclass
class Contest:
    """One model on one set of inputs. Each turn loads it anew, and gives its median run.

    A turn loads twice and times the second: a virtual machine may take a second to give back the
    pages that it has reclaimed, and would charge that to whoever came first.
    """

    bench: Bench
    model: Path
    inputs: dict[str, Any]
    turn_ms: float = 600
    """About how long a turn runs. ONNX Runtime's first turn sets the number of runs from it."""
    threads: int = 0
    isa: str = ""
    runs: int = 0
    expected: dict[str, Any] = field(default_factory=dict)
    """ONNX Runtime's outputs, until milane's have been checked against them."""
    load_ms: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.threads = self.threads or self.bench.threads
        np.savez(self.bench.scratch / "inputs.npz", **self.inputs)

    def loaded(self, name: str, load: Callable[[], Any]) -> Any:
        load()
        began = time.perf_counter()
        model = load()
        self.load_ms.setdefault(name, []).append((time.perf_counter() - began) * 1e3)
        return model

    def timed(self, run: Callable[[], object]) -> Sample:
        fastest = min(milliseconds(run) for _ in range(WARM_UP_RUNS))
        self.runs = self.runs or max(5, min(2000, round(self.turn_ms / fastest)))
        return Sample([statistics.median(milliseconds(run) for _ in range(self.runs))])

    def onnx_runtime(self) -> Sample:
        import onnxruntime as ort

        self.bench.peers.add(f"ONNX Runtime {ort.__version__}")
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        load = partial(ort.InferenceSession, self.model, options, ["CPUExecutionProvider"])
        session = self.loaded("ONNX Runtime", load)
        names = [output.name for output in session.get_outputs()]
        results = dict(zip(names, session.run(names, self.inputs), strict=True))
        if not self.runs:
            self.expected = results
        binding = session.io_binding()
        for name, array in self.inputs.items():
            binding.bind_cpu_input(name, array)
        for name, array in results.items():
            room = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
            binding.bind_ortvalue_output(name, room)
        return self.timed(lambda: session.run_with_iobinding(binding))

    def openvino(self, precision: str) -> Sample:
        import openvino as ov

        self.bench.peers.add(f"OpenVINO {ov.__version__.split('-')[0]}")
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": precision,
        }

        def load() -> Any:
            core = ov.Core()
            model = core.read_model(self.model)
            model.reshape({name: list(array.shape) for name, array in self.inputs.items()})
            return core.compile_model(model, "CPU", settings).create_infer_request()

        request = self.loaded(f"OpenVINO {precision}", load)
        return self.timed(lambda: request.infer(self.inputs, share_inputs=True, share_outputs=True))

    def run_milane(self, precision: str, *flags: object) -> Any:
        flags += ("--inputs", self.bench.scratch / "inputs.npz", "--precision", precision)
        command = self.bench.command("run", self.model, *flags, threads=self.threads)
        return run_json(command, {"MILANE_ISA": self.isa})[0]

    def limit_ms(self, precision: str) -> float:
        """The time of the products that milane computes, at the machine's peak rate."""
        trace = self.bench.scratch / "trace.json"
        self.run_milane(precision, "--profile", trace)
        peak = self.bench.limit(precision, self.threads, self.isa).flops
        return float(1e3 * json.loads(trace.read_text())["otherData"]["flops"] / peak)

    def milane(self, precision: str) -> Sample:
        outputs = self.bench.scratch / "outputs.npz"
        is_checked = precision == "f32" and bool(self.expected)
        self.run_milane(precision, *(["--outputs", outputs] if is_checked else []))
        result = self.run_milane(precision, "--repeat", self.runs)
        self.load_ms.setdefault(f"milane {precision}", []).append(result["load_ms"])
        if is_checked:
            self.check(dict(np.load(outputs)))
        return Sample([result["run_ms"]])

    def check(self, outputs: dict[str, Any]) -> None:
        """A time counts only for the right result."""
        while self.expected:
            name, expected = self.expected.popitem()
            expected = expected.astype(np.float64)
            error = np.linalg.norm(outputs[name] - expected) / (np.linalg.norm(expected) + 1e-30)
            if not error <= 1e-3:
                raise RuntimeError(f"{self.model.name}: {name} is {error:.1e} from ONNX Runtime's")
