"""Times one ONNX file in milane, ONNX Runtime or OpenVINO, on tensors made beforehand."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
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
    """One model on one set of inputs. Each turn loads it anew, and gives its median run."""

    bench: Bench
    model: Path
    inputs: dict[str, Any]
    turn_ms: float = 600
    """About how long a turn runs. ONNX Runtime's first turn sets the number of runs from it."""
    threads: int = 0
    runs: int = 0
    expected: dict[str, Any] = field(default_factory=dict)
    """ONNX Runtime's outputs, until milane's have been checked against them."""
    load_ms: dict[str, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.threads = self.threads or self.bench.threads
        np.savez(self.bench.scratch / "inputs.npz", **self.inputs)

    def timed(self, name: str, began: float, run: Callable[[], object]) -> Sample:
        self.load_ms.setdefault(name, []).append((time.perf_counter() - began) * 1e3)
        fastest = min(milliseconds(run) for _ in range(WARM_UP_RUNS))
        self.runs = self.runs or max(5, min(2000, round(self.turn_ms / fastest)))
        return Sample([statistics.median(milliseconds(run) for _ in range(self.runs))])

    def onnx_runtime(self) -> Sample:
        import onnxruntime as ort

        self.bench.peers.add(f"ONNX Runtime {ort.__version__}")
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        began = time.perf_counter()
        session = ort.InferenceSession(self.model, options, ["CPUExecutionProvider"])
        loading = time.perf_counter() - began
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
        began = time.perf_counter() - loading
        return self.timed("ONNX Runtime", began, lambda: session.run_with_iobinding(binding))

    def openvino(self, precision: str) -> Sample:
        import openvino as ov

        self.bench.peers.add(f"OpenVINO {ov.__version__.split('-')[0]}")
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": precision,
        }
        began = time.perf_counter()
        core = ov.Core()
        model = core.read_model(self.model)
        model.reshape({name: list(array.shape) for name, array in self.inputs.items()})
        request = core.compile_model(model, "CPU", settings).create_infer_request()

        def run() -> None:
            request.infer(self.inputs, share_inputs=True, share_outputs=True)

        return self.timed(f"OpenVINO {precision}", began, run)

    def milane(self, precision: str) -> Sample:
        inputs, outputs = (self.bench.scratch / name for name in ("inputs.npz", "outputs.npz"))
        is_checked = precision == "f32" and bool(self.expected)
        flags = ["--inputs", inputs, "--repeat", self.runs, "--precision", precision]
        flags += ["--outputs", outputs] if is_checked else []
        result, _ = run_json(self.bench.command("run", self.model, *flags, threads=self.threads))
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
