"""The operators that combine elements along axes."""

from __future__ import annotations

from milane._base import Base, Ints
from milane._operand import Operand


class Reductions(Base):
    """With `axes` left out, every axis is reduced; with an empty list, none."""

    def reduce_l1(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The sum of absolute values over `axes`."""
        return self._op("reduceL1", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_l2(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The Euclidean norm over `axes`."""
        return self._op("reduceL2", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_log_sum(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The logarithm of the sum over `axes`."""
        return self._op(
            "reduceLogSum", input, axes=axes, keepDimensions=keep_dimensions, label=label
        )

    def reduce_log_sum_exp(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The logarithm of the sum of exponentials over `axes`."""
        return self._op(
            "reduceLogSumExp", input, axes=axes, keepDimensions=keep_dimensions, label=label
        )

    def reduce_max(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The greatest element over `axes`."""
        return self._op("reduceMax", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_mean(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The mean over `axes`."""
        return self._op("reduceMean", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_min(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The least element over `axes`."""
        return self._op("reduceMin", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_product(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The product over `axes`."""
        return self._op(
            "reduceProduct", input, axes=axes, keepDimensions=keep_dimensions, label=label
        )

    def reduce_sum(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The sum over `axes`."""
        return self._op("reduceSum", input, axes=axes, keepDimensions=keep_dimensions, label=label)

    def reduce_sum_square(
        self,
        input: Operand,
        axes: Ints | None = None,
        keep_dimensions: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """The sum of squares over `axes`."""
        return self._op(
            "reduceSumSquare", input, axes=axes, keepDimensions=keep_dimensions, label=label
        )

    def arg_max(
        self,
        input: Operand,
        axis: int,
        keep_dimensions: bool = False,
        output_data_type: str = "int32",
        *,
        label: str = "",
    ) -> Operand:
        """The index of the first greatest element along `axis`."""
        return self._op(
            "argMax",
            input,
            axis=axis,
            keepDimensions=keep_dimensions,
            outputDataType=output_data_type,
            label=label,
        )

    def arg_min(
        self,
        input: Operand,
        axis: int,
        keep_dimensions: bool = False,
        output_data_type: str = "int32",
        *,
        label: str = "",
    ) -> Operand:
        """The index of the first least element along `axis`."""
        return self._op(
            "argMin",
            input,
            axis=axis,
            keepDimensions=keep_dimensions,
            outputDataType=output_data_type,
            label=label,
        )

    def cumulative_sum(
        self,
        input: Operand,
        axis: int,
        exclusive: bool = False,
        reversed: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """Running sums along `axis`."""
        return self._op(
            "cumulativeSum", input, axis=axis, exclusive=exclusive, reversed=reversed, label=label
        )

    def softmax(self, input: Operand, axis: int, *, label: str = "") -> Operand:
        """Exponentials that sum to 1 along `axis`."""
        return self._op("softmax", input, axis=axis, label=label)
