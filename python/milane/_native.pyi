from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from typing_extensions import Self, Unpack

from milane import GraphBuilder, Report

__all__ = [
    "VERSION",
    "Builder",
    "Context",
    "Dim",
    "Engine",
    "Error",
    "FileError",
    "Generator",
    "Graph",
    "Kernel",
    "NotSupportedError",
    "OperationError",
    "Tensor",
    "blob_f16",
    "blob_int8",
    "command",
    "evaluate",
    "export",
    "quantize_int8",
    "train",
]

VERSION: str

class Error(Exception):
    """The base of milane's own exceptions."""

class FileError(Error):
    """A file cannot be read, written or understood."""

class NotSupportedError(Error):
    """This device or build cannot serve a valid request."""

class OperationError(Error):
    """A device failed, or memory ran out."""

@final
class Dim:
    """A named dimension, which takes any size from 0 to `max_size`."""

    def __new__(cls, name: str, max_size: int) -> Self: ...
    @property
    def max_size(self) -> int: ...
    def __add__(self, other: int | Dim, /) -> Dim: ...
    def __radd__(self, other: int, /) -> Dim: ...
    def __sub__(self, other: int | Dim, /) -> Dim: ...
    def __rsub__(self, other: int, /) -> Dim: ...
    def __mul__(self, other: int | Dim, /) -> Dim: ...
    def __rmul__(self, other: int, /) -> Dim: ...
    def __floordiv__(self, other: int | Dim, /) -> Dim: ...
    def __rfloordiv__(self, other: Dim, /) -> Dim: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __hash__(self) -> int: ...

@final
class Tensor:
    """Memory on a context's device, which `Context.dispatch` reads and writes."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def data_type(self) -> str: ...
    def resize(self, shape: Sequence[int]) -> None:
        """Takes another shape within the capacity."""
    def reserve(self, shape: Sequence[int]) -> None:
        """Grows the capacity to hold `shape`, keeping the contents."""

@final
class Graph:
    """A graph, compiled for the context that built or loaded it."""

    @property
    def inputs(self) -> dict[str, tuple[str, tuple[int | Dim, ...]]]: ...
    @property
    def outputs(self) -> dict[str, tuple[str, tuple[int | Dim, ...]]]: ...
    @property
    def states(self) -> dict[str, tuple[str, tuple[int | Dim, ...]]]: ...
    def get_input_names(self) -> list[str]: ...
    def get_output_names(self) -> list[str]: ...
    def save(self, path: str | PathLike[str]) -> None:
        """Writes the graph to one file, which `Context.load` and `milane run` read."""
    def explain(self, shapes: dict[str, Sequence[int]] | None = None) -> Report:
        """Where each op runs, and why."""
    def check(self, inputs: Mapping[str, Any]) -> Report:
        """Compares the device with the CPU on these arrays."""

class _Options(TypedDict, total=False):
    chip: Literal["m1", "m2", "m3", "m4", "m5"]
    threads: int
    precision: Literal["auto", "f32", "bf16", "f16", "int8"]
    accelerated: bool
    power_preference: str
    rewrites: bool

@final
class Context:
    """WebNN's `MLContext`: a device, with the graphs and tensors made on it."""

    def __new__(cls, device: str = "auto", **options: Unpack[_Options]) -> Self: ...
    @property
    def device(self) -> str: ...
    @property
    def accelerated(self) -> bool: ...
    @property
    def power_preference(self) -> str: ...
    def create_graph_builder(self) -> GraphBuilder:
        """A builder whose graphs are compiled for this context."""
    def load(self, path: str | PathLike[str], dims: dict[str, int] | None = None) -> Graph:
        """Reads and compiles an ONNX model or a saved graph. `dims` fixes named dimensions."""
    def create_tensor(
        self, shape: Sequence[int | Dim], data_type: DTypeLike | None = None
    ) -> Tensor:
        """A zeroed tensor, by default of float32."""
    def create_constant_tensor(self, data: ArrayLike) -> Tensor:
        """A tensor that holds a copy of `data`, and never changes."""
    def write_tensor(self, tensor: Tensor, data: ArrayLike) -> None:
        """Replaces a tensor's contents."""
    def read_tensor(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        """A tensor's contents, as a new array."""
    def dispatch(
        self,
        graph: Graph,
        inputs: dict[str, Tensor],
        outputs: dict[str, Tensor],
        states: dict[str, Tensor] | None = None,
    ) -> None:
        """Runs a graph on tensors, given by port name."""
    def compute(self, graph: Graph, inputs: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any]]:
        """Runs a graph on arrays, given by input name, and gives each output as a new array."""
    def op_support_limits(self) -> dict[str, Any]:
        """For each operator, the data types and ranks that this context takes."""
    def statistics(self) -> dict[str, int]:
        """What the device has done so far."""
    def close(self) -> None:
        """Refuses all further work."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Engine:
    """The Neural Engine, or with `device="ane-sim"` a simulation of `chip`."""

    def __new__(cls, device: str = "ane", chip: str = "m4") -> Self: ...
    def compile(
        self,
        text: str,
        weights: dict[str, bytes],
        input_bytes: Sequence[int],
        output_bytes: Sequence[int],
    ) -> Kernel:
        """Compiles MIL text, given its weight files by name and the size of each port in bytes."""
    @property
    def compiles(self) -> int: ...

@final
class Kernel:
    """A compiled program. Ports count in the order of their sorted names."""

    def write_input(self, index: int, data: bytes) -> None: ...
    def evaluate(self) -> None: ...
    def read_output(self, index: int) -> bytes: ...

def blob_f16(values: ArrayLike) -> bytes:
    """A weight file that holds float32 `values` as fp16, at offset 64."""

def blob_int8(values: ArrayLike) -> bytes:
    """A weight file that holds int8 `values`, at offset 64."""

def quantize_int8(values: ArrayLike) -> tuple[bytes, float]:
    """A weight file that holds float32 `values` in int8, and the scale that restores them."""

# The rest is called only by the package's own modules.

@final
class Builder:
    def __new__(cls) -> Self: ...
    def port(
        self, name: str, shape: Sequence[int | Dim], dtype: DTypeLike, is_state: bool
    ) -> list[int]: ...
    def constant(self, data: ArrayLike, packed: tuple[Sequence[int], str] | None) -> list[int]: ...
    def scalar(self, like: int, value: float) -> list[int]: ...
    def call(self, name: str, arguments: dict[str, Any]) -> list[int]: ...
    def gradients(self, loss: int, parameters: list[int]) -> list[int]: ...
    def describe(self, operand: int) -> tuple[str, tuple[int | Dim, ...]]: ...
    def type_name(self, dtype: DTypeLike) -> str: ...
    def build(self, context: Context, outputs: list[tuple[str, int]]) -> Graph: ...

@final
class Generator:
    def __new__(cls, options: dict[str, Any]) -> Self: ...
    def generate(self, options: dict[str, Any], on_text: Callable[[str], object]) -> Report: ...

def train(options: dict[str, Any], on_event: Callable[[dict[str, Any]], object]) -> Report: ...
def evaluate(options: dict[str, Any]) -> Report: ...
def export(options: dict[str, Any]) -> Report: ...
def command(program: list[str], arguments: list[str]) -> int: ...
