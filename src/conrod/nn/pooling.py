"""Pooling over the axes after (batch, channel)."""

from __future__ import annotations

from typing import Literal

from numpy.typing import ArrayLike

from conrod.ir import Array
from conrod.nn import arguments
from conrod.nn.arguments import Padding, PerAxis
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call, apply_operator
from conrod.ops import Pool


@primitive
def max_pool(
    x: ArrayLike,
    *,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """The largest element of each window. `stride` defaults to `size`, and `ceil` keeps a last, partial window."""
    x = arguments.array("x", x, 3)
    return Call(
        apply_operator, (_op("max", x, size, stride, padding, dilation, ceil, False),), {"x": x}, solver, threads
    )


@primitive
def average_pool(
    x: ArrayLike,
    *,
    size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    count_padding: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """The mean of each window, as for `max_pool`. Padding takes part, as zeros, only with `count_padding`."""
    x = arguments.array("x", x, 3)
    op = _op("mean", x, size, stride, padding, dilation, ceil, count_padding)
    return Call(apply_operator, (op,), {"x": x}, solver, threads)


def _op(
    kind: Literal["max", "mean"],
    x: Array,
    size: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis,
    ceil: bool,
    count_padding: bool,
) -> Pool:
    size = arguments.per_axis("size", size, x.ndim - 2, 1)
    window = arguments.window(size, size if stride is None else stride, padding, dilation)
    return Pool(kind, window, arguments.flag("ceil", ceil), arguments.flag("count_padding", count_padding))
