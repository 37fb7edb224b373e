"""Matches the statistics of a tensor: values with one element for each of its rows.

Exporters drop and restore the reduced axes at will, so reshapes are looked through. What makes that safe is
`lines_up`: if both the reduction and the value that is finally read have one element a row, so has all between.
"""

from __future__ import annotations

from conrod.ir import Number, Value, sizes
from conrod.ops import Reduce
from conrod.passes.matching import Call, call_of, stands_for, unreshaped, with_rank


def lines_up(statistic: Value, x: Value, axes: tuple[int, ...]) -> bool:
    """Whether broadcasting `statistic` against `x` gives each row along `axes` its own element."""
    return with_rank(statistic.shape, x.rank) == tuple(1 if a in axes else size for a, size in enumerate(x.shape))


def step_of(statistic: Value | Number) -> Call:
    return call_of(unreshaped(statistic) if isinstance(statistic, Value) else statistic)


def reduction_of(statistic: Value, y: Value) -> tuple[Reduce, Value] | None:
    """The reduction behind `statistic` and its input, which has the shape of `y`, if it lines up with that."""
    reduced = unreshaped(statistic)
    if isinstance(reduced.op, Reduce) and reduced.operands[0].shape == y.shape:
        return (reduced.op, reduced.operands[0]) if lines_up(statistic, y, reduced.op.axes) else None
    return None


def mean_of(statistic: Value | Number) -> tuple[Value, tuple[int, ...]] | None:
    """The tensor and the axes of which `statistic` is the mean."""
    if not isinstance(statistic, Value):
        return None
    reduced = unreshaped(statistic)
    if isinstance(reduced.op, Reduce) and reduced.op.kind == "mean":
        return reduced.operands[0], reduced.op.axes
    match call_of(reduced):
        case Call("mul" | "div" as primitive, (Value() as total, float(factor))) if factor:
            reduced, divisor = unreshaped(total), factor if primitive == "div" else 1 / factor
            if isinstance(reduced.op, Reduce) and reduced.op.kind == "sum":
                (x,) = reduced.operands
                count = sizes.product(x.shape[axis] for axis in reduced.op.axes)
                if isinstance(count, int) and stands_for(divisor, count, x.dtype):
                    return x, reduced.op.axes
    return None
