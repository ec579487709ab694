"""The operators on images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from milane._base import Base, Ints, Shape
from milane._operand import Operand


def _sliding(strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> dict[str, Any]:
    return {"strides": strides, "dilations": dilations, "padding": pads}


def _pooling(window: Ints | None, layout: str, rounding: str, sizes: Ints | None) -> dict[str, Any]:
    return {
        "windowDimensions": window,
        "layout": layout,
        "outputShapeRounding": rounding,
        "outputSizes": sizes,
    }


class Images(Base):
    """`pads` is WebNN's `padding`: top, bottom, left, right. A layout is "nchw" or "nhwc"."""

    def conv2d(
        self,
        input: Operand,
        filter: Operand,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        groups: int = 1,
        input_layout: str = "nchw",
        filter_layout: str = "oihw",
        bias: Operand | None = None,
        label: str = "",
    ) -> Operand:
        """A convolution. `filter_layout` is "oihw", "hwio", "ohwi" or "ihwo"."""
        options = _sliding(strides, dilations, pads)
        options |= {"groups": groups, "inputLayout": input_layout, "filterLayout": filter_layout}
        return self._call("conv2d", [input, filter], {"bias": bias}, **options, label=label)[0]

    def conv_transpose2d(
        self,
        input: Operand,
        filter: Operand,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        output_padding: Ints | None = None,
        output_sizes: Shape | None = None,
        groups: int = 1,
        input_layout: str = "nchw",
        filter_layout: str = "iohw",
        bias: Operand | None = None,
        label: str = "",
    ) -> Operand:
        """A transposed convolution. `filter_layout` is "iohw", "hwoi" or "ohwi"."""
        options = _sliding(strides, dilations, pads)
        options |= {"groups": groups, "inputLayout": input_layout, "filterLayout": filter_layout}
        options |= {"outputPadding": output_padding, "outputSizes": output_sizes, "label": label}
        return self._call("convTranspose2d", [input, filter], {"bias": bias}, **options)[0]

    def average_pool2d(
        self,
        input: Operand,
        window_dimensions: Ints | None = None,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        layout: str = "nchw",
        output_shape_rounding: str = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> Operand:
        """The mean of each window, by default the whole image. Padding is left out."""
        options = _pooling(window_dimensions, layout, output_shape_rounding, output_sizes)
        return self._op(
            "averagePool2d", input, **options, **_sliding(strides, dilations, pads), label=label
        )

    def l2_pool2d(
        self,
        input: Operand,
        window_dimensions: Ints | None = None,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        layout: str = "nchw",
        output_shape_rounding: str = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> Operand:
        """The Euclidean norm of each window, by default the whole image. Padding is left out."""
        options = _pooling(window_dimensions, layout, output_shape_rounding, output_sizes)
        return self._op(
            "l2Pool2d", input, **options, **_sliding(strides, dilations, pads), label=label
        )

    def max_pool2d(
        self,
        input: Operand,
        window_dimensions: Ints | None = None,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        layout: str = "nchw",
        output_shape_rounding: str = "floor",
        output_sizes: Ints | None = None,
        label: str = "",
    ) -> Operand:
        """The greatest element of each window, by default the whole image. Padding is left out."""
        options = _pooling(window_dimensions, layout, output_shape_rounding, output_sizes)
        return self._op(
            "maxPool2d", input, **options, **_sliding(strides, dilations, pads), label=label
        )

    def resample2d(
        self,
        input: Operand,
        *,
        mode: str = "nearest-neighbor",
        scales: Sequence[float] | None = None,
        sizes: Shape | None = None,
        axes: Ints | None = None,
        label: str = "",
    ) -> Operand:
        """Resizes two axes, by default the last. `mode` is "nearest-neighbor" or "linear"."""
        return self._op(
            "resample2d", input, mode=mode, scales=scales, sizes=sizes, axes=axes, label=label
        )
