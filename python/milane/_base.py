"""The parts of the builder that are not operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from milane import _native
from milane._native import Context, Dim, Graph
from milane._operand import Operand

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from milane._builder import GraphBuilder

Shape = Sequence[int | Dim]
Ints = Sequence[int]


class Base:
    """Ports, constants, gradients and `build`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._native = _native.Builder()

    def input(self, name: str, shape: Shape, data_type: DTypeLike = "float32") -> Operand:
        """Declares an input. A `Dim` in its shape takes its size from each call's data."""
        return self._wrap(self._native.port(name, shape, data_type, False))[0]

    def state(self, name: str, shape: Shape, data_type: DTypeLike = "float32") -> Operand:
        """Declares a tensor that the graph may `update` in place."""
        return self._wrap(self._native.port(name, shape, data_type, True))[0]

    def constant(
        self, value: ArrayLike, shape: Ints | None = None, data_type: str | None = None
    ) -> Operand:
        """Adds a copy of `value`, converted to `data_type` and reshaped if those are given.

        For "int4", "uint4" and "bfloat16", which NumPy lacks, `value` holds the packed bytes.
        """
        # Here, so that the command does not wait for NumPy to load.
        from milane._arrays import dense

        if data_type in ("int4", "uint4", "bfloat16"):
            if shape is None:
                raise TypeError(f"a constant of {data_type} needs its shape")
            return self._wrap(self._native.constant(value, (shape, data_type)))[0]
        array = dense(value, data_type, convert=True)
        return self._wrap(self._native.constant(array.reshape(shape or array.shape), None))[0]

    def gradients(self, loss: Operand, parameters: Sequence[Operand]) -> list[Operand]:
        """The gradient of the sum of `loss` with respect to each of `parameters`."""
        handles = [self._handle(parameter) for parameter in parameters]
        return self._wrap(self._native.gradients(self._handle(loss), handles))

    def build(self, outputs: Mapping[str, Operand]) -> Graph:
        """Compiles the graph that computes the named `outputs` and every update."""
        handles = [(name, self._handle(operand)) for name, operand in outputs.items()]
        return self._native.build(self.context, handles)

    def _wrap(self, handles: list[int]) -> list[Operand]:
        return [Operand(cast("GraphBuilder", self), handle) for handle in handles]

    def _handle(self, operand: object) -> int:
        if not isinstance(operand, Operand):
            kind = type(operand).__name__
            raise TypeError(f"expected an operand, not {kind}: add data with builder.constant")
        if operand.builder is not self:
            raise TypeError("an operand comes from another builder")
        return operand._handle

    def _call(
        self,
        name: str,
        operands: Sequence[Operand],
        optional: Mapping[str, Operand | None] | None = None,
        /,
        **options: Any,
    ) -> list[Operand]:
        """Adds an operator. It, its optional operands and its options have WebNN's names."""
        names = ["input", *(f"operand {at}" for at in range(1, len(operands)))]
        given = dict(zip(names, operands, strict=False))
        given |= {key: value for key, value in (optional or {}).items() if value is not None}
        handles = {key: self._handle(operand) for key, operand in given.items()}
        return self._wrap(self._native.call(name, handles | options))

    def _op(self, name: str, /, *operands: Operand, **options: Any) -> Operand:
        return self._call(name, operands, **options)[0]

    def _pair(self, a: Operand | float, b: Operand | float) -> list[Operand]:
        """Gives a number the type of the operand beside it."""
        like = self._handle(a if isinstance(a, Operand) else b)
        return [
            it if isinstance(it, Operand) else self._wrap(self._native.scalar(like, it))[0]
            for it in (a, b)
        ]

    def _binary(self, name: str, a: Operand | float, b: Operand | float, label: str) -> Operand:
        return self._op(name, *self._pair(a, b), label=label)
