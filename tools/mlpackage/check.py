"""The whole check of one package: its form, and then its values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from .description import admits, check_signature, descriptions
from .files import block_of, declared, open_package, require
from .replay import Arrays, Replay


@dataclass(frozen=True)
class Run:
    """What a function is given and must give, by MIL name."""

    function: str | None
    feed: Arrays
    expected: Arrays
    rtol: float
    atol: float
    # Whether `rtol` is measured against a tensor's largest element, and not against each.
    by_largest: bool = False


def check(package: Path, run: Run | None, recorded: bool, allow_defaults: bool) -> list[str] | None:
    """Raises on a fault. With values, gives the ops that kept any from being compared."""
    model, root = open_package(package)
    described, default = descriptions(model)
    for name, function in model.mlProgram.functions.items():
        Replay(root, allow_defaults).run(function)
        check_signature(described[name], function, model.specificationVersion)
    values = package.with_suffix(".safetensors")
    if recorded and values.exists():
        run = recorded_run(values, model, described)
    if run is None:
        return None
    name = run.function or default
    require(name in described, f"the function must be one of {list(described)}")
    return compare(run, described[name], model.mlProgram.functions[name], root)


def recorded_run(path: Path, model: Any, described: dict[str, Any]) -> Run:
    """The first run of a program on a simulator. Its states began as zeros."""
    with safe_open(path, "numpy") as file:
        name, keys = file.metadata()["function"], file.keys()
        arrays = {key: file.get_tensor(key) for key in keys}
    feed = {feature.name: arrays.pop(feature.name) for feature in described[name].input}
    operations = block_of(model.mlProgram.functions[name]).operations
    dtypes = {declared(item)[0] for op in operations for item in op.outputs}
    # NumPy and a device round at different places, which shows where sums cancel.
    return Run(name, feed, arrays, 1e-2 if "fp16" in dtypes else 1e-4, 1e-6, by_largest=True)


def compare(run: Run, description: Any, function: Any, root: Path) -> list[str]:
    require(run.expected, "no value is expected")
    replay = Replay(root, True, run.feed)
    scope = replay.run(function)
    strangers = sorted(set(run.feed) - set(scope))
    require(not strangers, f"values are given for {strangers}, which the program lacks")
    for feature in description.input:
        shape = list(run.feed[feature.name].shape)
        is_allowed = admits(feature.type.multiArrayType, shape)
        require(is_allowed, f"'{feature.name}' does not allow the shape {shape}")
    computed = set(scope) - set(run.feed) | {feature.name for feature in description.state}
    for name, want in run.expected.items():
        require(name in computed, f"'{name}' is expected, but the program does not compute it")
        if scope[name].val is not None:
            compare_arrays(name, np.atleast_1d(scope[name].val), np.atleast_1d(want), run)
    is_whole = all(scope[name].val is not None for name in run.expected)
    return [] if is_whole else sorted(set(replay.stuck)) or ["an op"]


def compare_arrays(name: str, got: NDArray[Any], want: NDArray[Any], run: Run) -> None:
    same_type = (got.dtype, got.shape) == (want.dtype, want.shape)
    require(same_type, f"'{name}' is {got.dtype}{got.shape}, expected {want.dtype}{want.shape}")
    wrong = got != want
    if got.dtype.kind == "f":
        got, want = got.astype(np.float64), want.astype(np.float64)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0) if run.by_largest else 0
        wrong = ~np.isclose(got, want, run.rtol, run.atol + run.rtol * largest, equal_nan=True)
    samples = f"got {got[wrong][:3]}, expected {want[wrong][:3]}"
    require(not wrong.any(), f"'{name}' differs in {wrong.sum()} of {wrong.size} values: {samples}")
