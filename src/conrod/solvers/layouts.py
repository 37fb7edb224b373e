"""How a tensor lies in memory, and what a kernel can ask of that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from conrod.hardware import Cpu
from conrod.ir import DType, Shape, Size, TensorType, sizes

# Rows that lie a multiple of this apart fall into so few sets of the first cache that they evict each other.
_ALIASING_BYTES = 1024
_FEWEST_ALIASING_ROWS = 8


@dataclass(frozen=True)
class Layout:
    """Strides count elements. An axis of size 1 has stride 0, so that equal layouts compare equal."""

    dtype: DType
    shape: Shape
    strides: Shape

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def packed(tensor: TensorType, order: Sequence[int] | None = None) -> Layout:
        """Without gaps, and with the axes in `order` from outermost to innermost."""
        strides: list[Size] = [0] * tensor.rank
        span: Size = 1
        for axis in reversed(range(tensor.rank) if order is None else order):
            strides[axis], span = span, span * tensor.shape[axis]
        return Layout(tensor.dtype, tensor.shape, tuple(strides))

    @staticmethod
    def spread(tensor: TensorType, order: Sequence[int], cpu: Cpu) -> tuple[Layout, Size]:
        """Packed, but for a cache line between rows that would evict each other. Also the elements that it spans."""
        strides: list[Size] = [0] * tensor.rank
        span: Size = 1
        gap = cpu.cache_line_bytes // tensor.dtype.itemsize
        for position in reversed(range(tensor.rank)):
            rows = sizes.product(tensor.shape[axis] for axis in order[: position + 1])
            aliases = isinstance(span, int) and span > 0 and span * tensor.dtype.itemsize % _ALIASING_BYTES == 0
            if aliases and sizes.bounds(rows)[1] >= _FEWEST_ALIASING_ROWS:
                span, gap = span + gap, 0
            strides[order[position]], span = span, span * tensor.shape[order[position]]
        return Layout(tensor.dtype, tensor.shape, tuple(strides)), span

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_row_major(self) -> bool:
        return self == Layout.packed(TensorType(self.dtype, self.shape))

    def repeats_or_runs(self, axis: int) -> bool:
        """Whether a vector along this axis is one load. A symbolic broadcast says which of the two only at run time."""
        least, most = sizes.bounds(self.strides[axis])
        return least >= 0 and most <= 1

    def transposed(self, order: Sequence[int]) -> Layout:
        """The axes in `order`. Any that it leaves out stay at index 0."""
        return Layout(self.dtype, tuple(self.shape[i] for i in order), tuple(self.strides[i] for i in order))

    def without(self, *axes: int) -> Layout:
        return self.transposed([axis for axis in range(self.rank) if axis not in axes])

    def broadcast_to(self, shape: Shape) -> Layout:
        added = len(shape) - self.rank
        # A symbolic size that differs from the target's is either equal to it, or 1.
        strides = (
            stride if size == wanted or sizes.bounds(size)[0] > 1 else stride * _is_several(size)
            for size, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True)
        )
        return Layout(self.dtype, shape, (0,) * added + tuple(strides))

    def coalesced(self) -> Layout:
        """The same elements in the same order, on as few axes as possible."""
        return coalesce([self])[0]

    def __str__(self) -> str:
        return f"{TensorType(self.dtype, self.shape)} by {list(self.strides)}"


def _is_several(size: Size) -> Size:
    """1 if the size is more than 1, and otherwise 0."""
    return sizes.minimum(sizes.maximum(size, 1), 2) - 1


def coalesce(layouts: Sequence[Layout]) -> list[Layout]:
    """Drops the axes of size 1 from layouts of one shape, and merges neighbours wherever all of them allow it."""
    shape: list[Size] = []
    strides: list[tuple[Size, ...]] = []
    for axis, size in enumerate(layouts[0].shape):
        if size == 1:
            continue
        inner = tuple(layout.strides[axis] for layout in layouts)
        if shape and all(outer == stride * size for outer, stride in zip(strides[-1], inner, strict=True)):
            shape[-1], strides[-1] = shape[-1] * size, inner
        else:
            shape.append(size)
            strides.append(inner)
    return [Layout(each.dtype, tuple(shape), tuple(axis[i] for axis in strides)) for i, each in enumerate(layouts)]


@dataclass(frozen=True)
class Need:
    """What a kernel asks of a tensor's layout. The planner copies a tensor that does not meet it.

    - any: nothing.
    - vectors: `axis` has stride 1, or else (for an input) repeats one element.
    - contiguous: `axis` has stride 1.
    - matrix: `axis` has stride 1, and the other axes, in their order, count rows that are evenly spaced.
    - row_major: as NumPy's C order.

    A negative `axis` counts from the end, as broadcasting does; an axis that the tensor lacks meets any need.
    """

    kind: Literal["any", "vectors", "contiguous", "matrix", "row_major"] = "any"
    axis: int = -1

    def is_met(self, layout: Layout) -> bool:
        if self.kind == "row_major":
            return layout.is_row_major
        if self.kind == "any" or -self.axis > layout.rank:
            return True
        axis = self.axis % layout.rank
        if layout.shape[axis] != 1 and layout.strides[axis] not in ((0, 1) if self.kind == "vectors" else (1,)):
            return False
        return self.kind != "matrix" or layout.without(axis).coalesced().rank <= 1

    def order(self, rank: int) -> tuple[int, ...]:
        """An order of axes, outermost first, in which a packed tensor meets this need."""
        if -self.axis > rank:
            return tuple(range(rank))
        return (*(axis for axis in range(rank) if axis != self.axis % rank), self.axis % rank)


ANY = Need()
ROW_MAJOR = Need("row_major")
CHANNELS_LAST = Need("matrix", 1)
