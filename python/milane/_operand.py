"""Values under construction, and Python's operators on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from milane._native import Dim

if TYPE_CHECKING:
    from milane._builder import GraphBuilder

Operator = Callable[["Operand", "Operand | float"], "Operand"]


def _operator(name: str) -> Operator:
    return lambda self, other: self.builder._binary(name, self, other, "")


def _reflected(name: str) -> Operator:
    return lambda self, other: self.builder._binary(name, other, self, "")


class Operand:
    """WebNN's `MLOperand`. `+ - * / ** @ < <= > >= & | ^ ~` and `abs` add operators.

    A number beside an operand takes the operand's type. `==` compares the handles themselves:
    `GraphBuilder.equal` compares elements.
    """

    __slots__ = ("_handle", "builder")
    # So that a NumPy scalar on the left leaves the operator to this class.
    __array_ufunc__ = None

    def __init__(self, builder: GraphBuilder, handle: int) -> None:
        self.builder = builder
        self._handle = handle

    @property
    def data_type(self) -> str:
        """The type of the elements, such as "float32"."""
        return self.builder._native.describe(self._handle)[0]

    @property
    def shape(self) -> tuple[int | Dim, ...]:
        """The length of each axis."""
        return self.builder._native.describe(self._handle)[1]

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")
    __lt__, __le__ = _operator("lesser"), _operator("lesserOrEqual")
    __gt__, __ge__ = _operator("greater"), _operator("greaterOrEqual")
    __and__, __or__ = _operator("logicalAnd"), _operator("logicalOr")
    __xor__ = _operator("logicalXor")

    def __matmul__(self, other: Operand) -> Operand:
        return self.builder.matmul(self, other)

    def __neg__(self) -> Operand:
        return self.builder.neg(self)

    def __abs__(self) -> Operand:
        return self.builder.abs(self)

    def __invert__(self) -> Operand:
        return self.builder.logical_not(self)

    def __bool__(self) -> bool:
        raise TypeError("an operand has no value until its graph runs: use where, &, | or ~")

    def __repr__(self) -> str:
        return f"Operand({self.data_type}{list(self.shape)})"
