"""The operators that rearrange, select and extend elements."""

from __future__ import annotations

from collections.abc import Sequence

from milane._base import Base, Ints, Shape
from milane._operand import Operand


class Movement(Base):
    """A negative index counts from the end, and any other out of range is clamped."""

    def shape(self, input: Operand, *, label: str = "") -> Operand:
        """The length of each axis, as int64."""
        return self._op("shape", input, label=label)

    def reshape(self, input: Operand, new_shape: Shape, *, label: str = "") -> Operand:
        """The same elements under another shape."""
        return self._op("reshape", input, newShape=new_shape, label=label)

    def expand(self, input: Operand, new_shape: Shape, *, label: str = "") -> Operand:
        """Broadcasts to `new_shape`."""
        return self._op("expand", input, newShape=new_shape, label=label)

    def transpose(
        self, input: Operand, permutation: Ints | None = None, *, label: str = ""
    ) -> Operand:
        """Result axis `i` is input axis `permutation[i]`; by default the axes are reversed."""
        return self._op("transpose", input, permutation=permutation, label=label)

    def concat(self, inputs: Sequence[Operand], axis: int, *, label: str = "") -> Operand:
        """Joins `inputs` along `axis`."""
        handles = [self._handle(operand) for operand in inputs]
        return self._op("concat", inputs=handles, axis=axis, label=label)

    def split(
        self, input: Operand, splits: int | Shape, axis: int = 0, *, label: str = ""
    ) -> list[Operand]:
        """Cuts `axis` into that many equal pieces, or into pieces of those sizes."""
        return self._call("split", [input], splits=splits, axis=axis, label=label)

    def slice(
        self,
        input: Operand,
        starts: Shape,
        sizes: Shape,
        strides: Ints | None = None,
        *,
        label: str = "",
    ) -> Operand:
        """Along each axis, every `stride`th of `size` elements from `start`."""
        return self._op("slice", input, starts=starts, sizes=sizes, strides=strides, label=label)

    def tile(self, input: Operand, repetitions: Ints, *, label: str = "") -> Operand:
        """Repeats the whole tensor along each axis."""
        return self._op("tile", input, repetitions=repetitions, label=label)

    def reverse(self, input: Operand, axes: Ints | None = None, *, label: str = "") -> Operand:
        """Reverses the order along `axes`; by default along all."""
        return self._op("reverse", input, axes=axes, label=label)

    def pad(
        self,
        input: Operand,
        beginning_padding: Shape,
        ending_padding: Shape,
        mode: str = "constant",
        value: float = 0,
        *,
        label: str = "",
    ) -> Operand:
        """Adds a border along each axis. `mode` is "constant", "edge" or "reflection"."""
        widths = {"beginningPadding": beginning_padding, "endingPadding": ending_padding}
        return self._op("pad", input, **widths, mode=mode, value=value, label=label)

    def triangular(
        self, input: Operand, upper: bool = True, diagonal: int = 0, *, label: str = ""
    ) -> Operand:
        """Keeps one triangle of each matrix, and zeroes the rest."""
        return self._op("triangular", input, upper=upper, diagonal=diagonal, label=label)

    def gather(
        self, input: Operand, indices: Operand, axis: int = 0, *, label: str = ""
    ) -> Operand:
        """Takes slices along `axis`."""
        return self._op("gather", input, indices, axis=axis, label=label)

    def gather_elements(
        self, input: Operand, indices: Operand, axis: int = 0, *, label: str = ""
    ) -> Operand:
        """Takes one element for each index, along `axis`."""
        return self._op("gatherElements", input, indices, axis=axis, label=label)

    def gather_nd(self, input: Operand, indices: Operand, *, label: str = "") -> Operand:
        """Takes the block at each tuple along the last axis of `indices`."""
        return self._op("gatherND", input, indices, label=label)

    def scatter_elements(
        self, input: Operand, indices: Operand, updates: Operand, axis: int = 0, *, label: str = ""
    ) -> Operand:
        """A copy with `updates` where `gather_elements` would read."""
        return self._op("scatterElements", input, indices, updates, axis=axis, label=label)

    def scatter_nd(
        self, input: Operand, indices: Operand, updates: Operand, *, label: str = ""
    ) -> Operand:
        """A copy with `updates` where `gather_nd` would read."""
        return self._op("scatterND", input, indices, updates, label=label)

    def update(
        self,
        state: Operand,
        value: Operand,
        how: str = "set",
        rows: Operand | None = None,
        *,
        label: str = "",
    ) -> Operand:
        """Changes a `state` in place, and gives its new value.

        `how` is "set" or "add"; or, with int32 `rows`, "set_rows" or "add_rows".
        """
        return self._call("update", [state, value], {"rows": rows}, how=how, label=label)[0]
