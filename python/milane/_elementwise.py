"""The element-wise operators."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from milane._base import Base
from milane._operand import Operand

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Elementwise(Base):
    """Operands broadcast, and a number takes the type of the operand beside it."""

    def add(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a + b`."""
        return self._binary("add", a, b, label)

    def sub(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a - b`."""
        return self._binary("sub", a, b, label)

    def mul(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a * b`."""
        return self._binary("mul", a, b, label)

    def div(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a / b`; for integers, rounded toward zero."""
        return self._binary("div", a, b, label)

    def max(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """The greater of each pair."""
        return self._binary("max", a, b, label)

    def min(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """The lesser of each pair."""
        return self._binary("min", a, b, label)

    def pow(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a` to the power `b`."""
        return self._binary("pow", a, b, label)

    def equal(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a == b`, as uint8."""
        return self._binary("equal", a, b, label)

    def not_equal(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a != b`, as uint8."""
        return self._binary("notEqual", a, b, label)

    def greater(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a > b`, as uint8."""
        return self._binary("greater", a, b, label)

    def greater_or_equal(
        self, a: Operand | float, b: Operand | float, *, label: str = ""
    ) -> Operand:
        """`a >= b`, as uint8."""
        return self._binary("greaterOrEqual", a, b, label)

    def lesser(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """`a < b`, as uint8."""
        return self._binary("lesser", a, b, label)

    def lesser_or_equal(
        self, a: Operand | float, b: Operand | float, *, label: str = ""
    ) -> Operand:
        """`a <= b`, as uint8."""
        return self._binary("lesserOrEqual", a, b, label)

    def logical_and(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """1 where both uint8 operands are nonzero."""
        return self._binary("logicalAnd", a, b, label)

    def logical_or(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """1 where either uint8 operand is nonzero."""
        return self._binary("logicalOr", a, b, label)

    def logical_xor(self, a: Operand | float, b: Operand | float, *, label: str = "") -> Operand:
        """1 where just one uint8 operand is nonzero."""
        return self._binary("logicalXor", a, b, label)

    def abs(self, input: Operand, *, label: str = "") -> Operand:
        """The absolute value."""
        return self._op("abs", input, label=label)

    def ceil(self, input: Operand, *, label: str = "") -> Operand:
        """Rounds up."""
        return self._op("ceil", input, label=label)

    def cos(self, input: Operand, *, label: str = "") -> Operand:
        """The cosine."""
        return self._op("cos", input, label=label)

    def erf(self, input: Operand, *, label: str = "") -> Operand:
        """The error function."""
        return self._op("erf", input, label=label)

    def exp(self, input: Operand, *, label: str = "") -> Operand:
        """The exponential."""
        return self._op("exp", input, label=label)

    def floor(self, input: Operand, *, label: str = "") -> Operand:
        """Rounds down."""
        return self._op("floor", input, label=label)

    def identity(self, input: Operand, *, label: str = "") -> Operand:
        """A copy."""
        return self._op("identity", input, label=label)

    def log(self, input: Operand, *, label: str = "") -> Operand:
        """The natural logarithm."""
        return self._op("log", input, label=label)

    def neg(self, input: Operand, *, label: str = "") -> Operand:
        """`-x`."""
        return self._op("neg", input, label=label)

    def reciprocal(self, input: Operand, *, label: str = "") -> Operand:
        """`1 / x`."""
        return self._op("reciprocal", input, label=label)

    def round_even(self, input: Operand, *, label: str = "") -> Operand:
        """Rounds to the nearest integer, ties to even."""
        return self._op("roundEven", input, label=label)

    def sign(self, input: Operand, *, label: str = "") -> Operand:
        """-1, 0 or 1."""
        return self._op("sign", input, label=label)

    def sin(self, input: Operand, *, label: str = "") -> Operand:
        """The sine."""
        return self._op("sin", input, label=label)

    def sqrt(self, input: Operand, *, label: str = "") -> Operand:
        """The square root."""
        return self._op("sqrt", input, label=label)

    def tan(self, input: Operand, *, label: str = "") -> Operand:
        """The tangent."""
        return self._op("tan", input, label=label)

    def logical_not(self, input: Operand, *, label: str = "") -> Operand:
        """1 where the uint8 input is zero."""
        return self._op("logicalNot", input, label=label)

    def is_nan(self, input: Operand, *, label: str = "") -> Operand:
        """1 where the input is NaN, as uint8."""
        return self._op("isNaN", input, label=label)

    def is_infinite(self, input: Operand, *, label: str = "") -> Operand:
        """1 where the input is infinite, as uint8."""
        return self._op("isInfinite", input, label=label)

    def gelu(self, input: Operand, *, label: str = "") -> Operand:
        """`x * (1 + erf(x / sqrt(2))) / 2`."""
        return self._op("gelu", input, label=label)

    def hard_swish(self, input: Operand, *, label: str = "") -> Operand:
        """`x * clamp(x + 3, 0, 6) / 6`."""
        return self._op("hardSwish", input, label=label)

    def relu(self, input: Operand, *, label: str = "") -> Operand:
        """`max(x, 0)`."""
        return self._op("relu", input, label=label)

    def sigmoid(self, input: Operand, *, label: str = "") -> Operand:
        """`1 / (1 + exp(-x))`."""
        return self._op("sigmoid", input, label=label)

    def silu(self, input: Operand, *, label: str = "") -> Operand:
        """`x * sigmoid(x)`, which WebNN lacks."""
        return self._op("silu", input, label=label)

    def softplus(self, input: Operand, *, label: str = "") -> Operand:
        """`log(1 + exp(x))`."""
        return self._op("softplus", input, label=label)

    def softsign(self, input: Operand, *, label: str = "") -> Operand:
        """`x / (1 + abs(x))`."""
        return self._op("softsign", input, label=label)

    def tanh(self, input: Operand, *, label: str = "") -> Operand:
        """The hyperbolic tangent."""
        return self._op("tanh", input, label=label)

    def elu(self, input: Operand, alpha: float = 1.0, *, label: str = "") -> Operand:
        """`x` above 0, else `alpha * (exp(x) - 1)`."""
        return self._op("elu", input, alpha=alpha, label=label)

    def leaky_relu(self, input: Operand, alpha: float = 0.01, *, label: str = "") -> Operand:
        """`x` above 0, else `alpha * x`."""
        return self._op("leakyRelu", input, alpha=alpha, label=label)

    def hard_sigmoid(
        self, input: Operand, alpha: float = 0.2, beta: float = 0.5, *, label: str = ""
    ) -> Operand:
        """`clamp(alpha * x + beta, 0, 1)`."""
        return self._op("hardSigmoid", input, alpha=alpha, beta=beta, label=label)

    def linear(
        self, input: Operand, alpha: float = 1.0, beta: float = 0.0, *, label: str = ""
    ) -> Operand:
        """`alpha * x + beta`."""
        return self._op("linear", input, alpha=alpha, beta=beta, label=label)

    def prelu(self, input: Operand, slope: Operand | float, *, label: str = "") -> Operand:
        """`x` above 0, else `slope * x`."""
        return self._binary("prelu", input, slope, label)

    def clamp(
        self, input: Operand, min_value: float = -inf, max_value: float = inf, *, label: str = ""
    ) -> Operand:
        """Limits each element."""
        return self._op("clamp", input, minValue=min_value, maxValue=max_value, label=label)

    def cast(self, input: Operand, data_type: DTypeLike, *, label: str = "") -> Operand:
        """Converts each element. A float becomes an integer by dropping its fraction."""
        return self._op("cast", input, dataType=self._native.type_name(data_type), label=label)

    def where(
        self,
        condition: Operand,
        true_value: Operand | float,
        false_value: Operand | float,
        *,
        label: str = "",
    ) -> Operand:
        """Chooses each element by the uint8 `condition`."""
        return self._op("where", condition, *self._pair(true_value, false_value), label=label)

    def quantize_linear(
        self, input: Operand, scale: Operand, zero_point: Operand, *, label: str = ""
    ) -> Operand:
        """`round_even(x / scale) + zero_point`,. Each scale covers a block."""
        return self._op("quantizeLinear", input, scale, zero_point, label=label)

    def dequantize_linear(
        self, input: Operand, scale: Operand, zero_point: Operand, *, label: str = ""
    ) -> Operand:
        """`(x - zero_point) * scale`, in the scale's type. Each scale covers a block."""
        return self._op("dequantizeLinear", input, scale, zero_point, label=label)
