"""Turns gathers into views where the indices are regular, and tidies concatenations."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from conrod.ir import Guards, Size, Value, sizes
from conrod.ops import Concat, Gather, Iota, Slice
from conrod.passes.constants import compact
from conrod.passes.driver import Rewriter
from conrod.passes.matching import unbroadcast, unreshaped, with_rank

_MOST_PARTS = 256  # Looking through longer concatenations again and again would take quadratic time.
_DEEPEST_INDEX = 4


def flatten_concat(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Concat):
        return None
    parts: list[Value] = []
    for x in y.operands:
        if x.op == y.op and rewriter.is_private(x) and len(parts) + len(x.operands) < _MOST_PARTS:
            parts += x.operands
        elif x.shape[y.op.axis] != 0:
            parts.append(x)
    if len(parts) == 1:
        return parts[0]
    return rewriter.apply(y.op, *parts) if parts and tuple(parts) != y.operands else None


def slice_part_of_concat(rewriter: Rewriter, y: Value) -> Value | None:
    """A slice that lies within one part of a concatenation reads that part."""
    if not isinstance(y.op, Slice) or not isinstance(concat := y.operands[0].op, Concat):
        return None
    axis, start = concat.axis, y.op.starts[concat.axis]
    reach = (y.shape[axis] - 1) * y.op.steps[axis]
    for part in y.operands[0].operands[:_MOST_PARTS]:
        if all(_is_surely_index(end, part.shape[axis]) for end in (start, start + reach)):
            starts = (*y.op.starts[:axis], start, *y.op.starts[axis + 1 :])
            return rewriter.apply(Slice(starts, y.shape, y.op.steps), part)
        start -= part.shape[axis]
    return None


def gather_as_slice(rewriter: Rewriter, y: Value) -> Value | None:
    """Every index counts in even steps, along axes of the result that come after those of the index before."""
    if not isinstance(y.op, Gather):
        return None
    x, *indices = y.operands
    first, end = y.op.axis, y.op.axis + len(indices)
    indices = [compact(rewriter, unbroadcast(index)) for index in indices]
    shapes = [with_rank(index.shape, y.rank - x.rank + len(indices)) for index in indices]
    varying = [axis for shape in shapes for axis, size in enumerate(shape) if size != 1]
    if varying != sorted(set(varying)):
        return None
    picked = Guards().broadcast(shapes)
    result, ranges = x, []
    for axis, index in enumerate(indices, first):
        if (progression := _progression(index)) is None:
            return None
        (start, step), count, size = progression, index.type.elements, x.shape[axis]
        if (needed := _least_axis_size(progression, count)) is None or sizes.bounds(size - needed)[1] < 0:
            return None
        result = rewriter.narrow(result, axis, start if start >= 0 else size + start, count, step)
        if not sizes.surely_at_most(needed, size):
            ranges.append((needed, size))
    # An index that is broadcast to no elements at all is never out of range.
    full = y.shape[first : first + len(picked)]
    if ranges and picked != full and not sizes.surely_at_most(1, sizes.product(full)):
        return None
    for needed, size in ranges:
        rewriter.require(size - needed, "the indices need an axis of size {}, but it has size {}", needed, size)
    return rewriter.broadcast(rewriter.reshape(result, x.shape[:first] + picked + x.shape[end:]), y.shape)


RULES = (flatten_concat, slice_part_of_concat, gather_as_slice)


class _Progression(NamedTuple):
    """Element `i` of a tensor, in row-major order, is `start + i * step`."""

    start: int
    step: int


def _progression(index: Value, depth: int = _DEEPEST_INDEX) -> _Progression | None:
    index = unreshaped(index)
    if index.data is not None:
        flat = index.data.reshape(-1)
        if flat.size == 0:
            return None
        start, step = int(flat[0]), int(flat[1]) - int(flat[0]) if flat.size > 1 else 1
        is_small = max(abs(start), abs(step)) <= sizes.LARGEST_FREE_SIZE
        is_even = is_small and step != 0 and np.array_equal(flat, start + step * np.arange(flat.size))
        return _Progression(start, step) if is_even else None
    if isinstance(index.op, Iota):
        return _Progression(0, 1)
    if isinstance(index.op, Slice) and depth:
        # Such as the first positions from a stored row of them.
        (whole,) = index.operands
        is_prefix = index.op.starts[-1] == 0 and index.op.steps[-1] == 1
        if is_prefix and all(size == 1 for size in whole.shape[:-1]):
            return _progression(whole, depth - 1)
    return None


def _least_axis_size(progression: _Progression, count: Size) -> Size | None:
    """The shortest axis that holds every index, unless they count from both its ends."""
    start, step = progression
    if not isinstance(count, int):
        return count if progression == (0, 1) else None
    low, high = sorted((start, start + (count - 1) * step))
    return high + 1 if low >= 0 else -low if high < 0 else None


def _is_surely_index(index: Size, size: Size) -> bool:
    return sizes.surely_at_most(0, index) and sizes.surely_at_most(index + 1, size)
