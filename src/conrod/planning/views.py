"""Views as arithmetic on strides."""

from __future__ import annotations

from conrod import ops
from conrod.ir import Op, Shape, Size, sizes
from conrod.solvers.layouts import Layout


def view_layout(op: Op, layout: Layout) -> Layout | None:
    """None for a reshape that strides cannot express."""
    match op:
        case ops.Transpose(order):
            return layout.transposed(order)
        case ops.Broadcast(shape):
            return layout.broadcast_to(shape)
        case ops.Slice(_, shape, steps):
            return Layout(layout.dtype, shape, tuple(a * b for a, b in zip(layout.strides, steps, strict=True)))
        case ops.Reshape(shape):
            return _reshaped(layout, shape)
    raise AssertionError(f"{op} is not a view")


def view_offset(op: Op, layout: Layout) -> Size:
    """How many bytes after its input a view starts."""
    if not isinstance(op, ops.Slice):
        return 0
    return sizes.total(a * b for a, b in zip(op.starts, layout.strides, strict=True)) * layout.dtype.itemsize


def _reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """Each evenly strided run of the input must be split exactly by consecutive axes of the result."""
    if 0 in shape:
        return Layout(layout.dtype, shape, (0,) * len(shape))
    coalesced = layout.coalesced()
    runs = list(zip(coalesced.shape, coalesced.strides, strict=True)) or [(1, 0)]
    strides: list[Size] = []
    taken: Size = 1
    for size in reversed(shape):
        length, stride = runs[-1]
        strides.append(stride * taken)
        taken *= size
        if len(runs) > 1 and taken == length:
            runs.pop()
            taken = 1
    # The outermost run takes what is left: the reshape's guard says that this fits.
    return Layout(layout.dtype, shape, tuple(reversed(strides))) if len(runs) == 1 else None
