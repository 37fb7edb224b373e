"""Shortens chains of views."""

from __future__ import annotations

from conrod.ir import Shape, Value, sizes
from conrod.ops import Broadcast, Reshape, Slice, Transpose
from conrod.passes.constants import compact
from conrod.passes.driver import Rewriter
from conrod.passes.matching import unbroadcast, unreshaped, with_rank


def merge_reshapes(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Reshape):
        return None
    (x,) = y.operands
    return rewriter.reshape(unreshaped(x), y.shape) if isinstance(x.op, Reshape) or x.shape == y.shape else None


def merge_transposes(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Transpose):
        return None
    (x,) = y.operands
    if isinstance(x.op, Transpose):
        return rewriter.transpose(x.operands[0], [x.op.order[axis] for axis in y.op.order])
    moved = [axis for axis in y.op.order if x.shape[axis] != 1]
    return rewriter.reshape(x, y.shape) if moved == sorted(moved) else None


def merge_slices(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Slice):
        return None
    (x,) = y.operands
    if y.shape == x.shape and all(step == 1 for step in y.op.steps):
        return x
    if not isinstance(x.op, Slice):
        return None
    starts = tuple(first + then * step for first, then, step in zip(x.op.starts, y.op.starts, x.op.steps, strict=True))
    steps = tuple(first * then for first, then in zip(x.op.steps, y.op.steps, strict=True))
    return rewriter.apply(Slice(starts, y.shape, steps), x.operands[0])


def merge_broadcasts(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Broadcast):
        return None
    (x,) = y.operands
    if with_rank(x.shape, y.rank) == y.shape:
        return rewriter.reshape(x, y.shape)
    return rewriter.broadcast(unbroadcast(x), y.shape) if isinstance(x.op, Broadcast) else None


def split_before_transposing(rewriter: Rewriter, y: Value) -> Value | None:
    """Reshape, transpose, and a reshape that only splits axes: the first reshape can split them as well."""
    if not isinstance(y.op, Reshape):
        return None
    (x,) = y.operands
    if not isinstance(x.op, Transpose) or not isinstance(x.operands[0].op, Reshape):
        return None
    if (parts := _split_axes(x.shape, y.shape)) is None:
        return None
    moved = (axis for source in range(x.rank) for axis in parts[x.op.order.index(source)])
    before = [axis if size == 1 else next(moved) for axis, size in enumerate(y.shape)]
    split = rewriter.reshape(unreshaped(x.operands[0]), (y.shape[axis] for axis in before))
    return rewriter.transpose(split, [before.index(axis) for axis in range(y.rank)])


def broadcast_last(rewriter: Rewriter, y: Value) -> Value | None:
    """Slices, or adds and drops axes of size 1, before broadcasting: a reader may not need the broadcast at all."""
    if not isinstance(y.op, Slice | Reshape):
        return None
    (wide,) = y.operands
    if (x := compact(rewriter, unbroadcast(wide))) is wide:
        return None
    shape = with_rank(x.shape, wide.rank)
    if isinstance(y.op, Reshape):
        if [size for size in wide.shape if size != 1] != [size for size in y.shape if size != 1]:
            return None
        kept = (size for size, full in zip(shape, wide.shape, strict=True) if full != 1)
        return rewriter.broadcast(rewriter.reshape(x, [1 if size == 1 else next(kept) for size in y.shape]), y.shape)
    x = rewriter.reshape(x, shape)
    for axis, (start, length, step) in enumerate(zip(y.op.starts, y.shape, y.op.steps, strict=True)):
        if shape[axis] == wide.shape[axis]:
            x = rewriter.narrow(x, axis, start, length, step)
        elif shape[axis] != 1 and (length, step) != (wide.shape[axis], 1):
            return None
    return rewriter.broadcast(x, y.shape)


RULES = (merge_reshapes, merge_transposes, merge_slices, merge_broadcasts, split_before_transposing, broadcast_last)


def _split_axes(coarse: Shape, fine: Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the axes of `fine` that it is split into, those of size 1 aside."""
    remaining = [axis for axis, size in enumerate(fine) if size != 1]
    parts: list[list[int]] = []
    for size in coarse:
        parts.append([])
        while sizes.product(fine[axis] for axis in parts[-1]) != size:
            if not remaining:
                return None
            parts[-1].append(remaining.pop(0))
    return None if remaining else parts
