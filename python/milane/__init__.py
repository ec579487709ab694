"""Train and run neural networks on the Apple Neural Engine, through Core ML, and on any CPU."""

from milane import raw
from milane._builder import GraphBuilder
from milane._llm import Generator, evaluate, export, generate, train
from milane._native import (
    VERSION,
    Context,
    Dim,
    Error,
    FileError,
    Graph,
    NotSupportedError,
    OperationError,
    Tensor,
)
from milane._operand import Operand
from milane._report import Report

__version__ = VERSION

__all__ = [
    "ML",
    "Context",
    "Dim",
    "Error",
    "FileError",
    "Generator",
    "Graph",
    "GraphBuilder",
    "NotSupportedError",
    "Operand",
    "OperationError",
    "Report",
    "Tensor",
    "evaluate",
    "export",
    "generate",
    "raw",
    "train",
]


class ML:
    """WebNN's entry point, as pywebnn spells it. `Context` takes more options."""

    def create_context(
        self, power_preference: str = "default", accelerated: bool = True, device_type: str = "auto"
    ) -> Context:
        """A context on the device `device_type`, or on the best one for the two hints."""
        return Context(device_type, power_preference=power_preference, accelerated=accelerated)
