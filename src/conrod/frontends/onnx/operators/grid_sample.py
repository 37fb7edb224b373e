"""Sampling an image at positions that are data."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial, reduce

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.operators.common import component, positions, widened, with_axis
from conrod.frontends.onnx.operators.interpolation import Kernel, clamped, is_inside
from conrod.frontends.onnx.registry import lowers
from conrod.ir import DType, Size, Value, sizes
from conrod.ops import Gather
from conrod.ops.scalars import call

_MOST_SPATIAL_AXES = 4
_FARTHEST = float(1 << 40)  # Beyond any image, yet safe to count with.


@dataclass(frozen=True)
class _Tap:
    index: Value
    weight: Value | None
    inside: Value | None


@lowers("GridSample")
def grid_sample(node: Call, x: Value, grid: Value) -> Value:
    build, rank = node.build, x.rank - 2
    if rank < 1 or grid.rank != x.rank or grid.shape[-1] != rank:
        raise ModelError(f"{grid.type} is not a grid for {x.type}")
    if rank > _MOST_SPATIAL_AXES:
        raise UnsupportedError(f"sampling along {rank} axes is not supported")
    node.guards.equal(x.shape[0], grid.shape[0], "{} images cannot be sampled by {} grids")
    grid = with_axis(build, widened(build, grid), 1)
    taps = [_taps(node, component(build, grid, rank - 1 - axis), x.shape[2 + axis]) for axis in range(rank)]
    planes = [positions(build, x.shape[axis], axis, x.rank) for axis in range(2)]

    def term(corner: tuple[_Tap, ...]) -> Value:
        sample = build.apply(Gather(0), x, *planes, *(tap.index for tap in corner))
        if inside := [tap.inside for tap in corner if tap.inside]:
            sample = build.call("select", reduce(partial(build.call, "and"), inside), sample, 0)
        if weights := [tap.weight for tap in corner if tap.weight]:
            sample = widened(build, sample)
            sample = build.call("mul", sample, build.cast(reduce(partial(build.call, "mul"), weights), sample.dtype))
        return sample

    return build.cast(reduce(partial(build.call, "add"), map(term, itertools.product(*taps))), x.dtype)


def _taps(node: Call, coordinate: Value, size: Size) -> list[_Tap]:
    """What to read along one axis, for coordinates that run from -1 to 1 across it."""
    build, aligned = node.build, node.flag("align_corners")
    mode = node.choice("mode", ("linear", "bilinear", "cubic", "bicubic", "nearest"), "linear")
    padding = node.choice("padding_mode", ("zeros", "border", "reflection"), "zeros")
    extent, last = size - int(aligned), build.size_tensor(size - 1)
    position = build.pointwise(
        lambda x, extent: call("mul", call("sub", call("mul", call("add", x, 1), extent), int(not aligned)), 0.5),
        coordinate,
        build.cast(build.size_tensor(extent), coordinate.dtype),
    )
    position = build.call("min", build.call("max", position, -_FARTHEST), _FARTHEST)
    whole = build.call("round" if mode == "nearest" else "floor", position)
    base = build.cast(whole, DType.int64)

    def tap(index: Value, weight: Value | None) -> _Tap:
        if padding == "reflection":
            period = sizes.maximum(2 * extent, 1)
            index = build.call("mod", index, build.size_tensor(period))
            index = build.call("min", index, build.call("sub", build.size_tensor(period - int(not aligned)), index))
        return _Tap(clamped(build, index, last), weight, is_inside(build, index, last) if padding == "zeros" else None)

    if mode == "nearest":
        return [tap(base, None)]
    kernel, fraction = Kernel(mode.endswith("cubic")), build.call("sub", position, whole)
    return [tap(build.call("add", base, offset), kernel.weight(build, offset, fraction)) for offset in kernel.taps]
