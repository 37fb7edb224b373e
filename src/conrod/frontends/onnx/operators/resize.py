"""Resizing, an axis at a time, as weighted gathers.

Source positions are ratios of integers, so that an exact tie is never decided by rounding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.operators.common import along, widened
from conrod.frontends.onnx.operators.interpolation import Kernel, clamped, is_inside
from conrod.frontends.onnx.operators.known import axes_of, fixed, known_array, known_sizes
from conrod.frontends.onnx.registry import lowers
from conrod.ir import Shape, Size, Value, sizes
from conrod.ops import Builder, Gather, Iota
from conrod.ops.scalars import call

_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    _CROP,
)
_MOST_TAPS = 1024
_LARGEST_FACTOR = 1 << 24


@dataclass(frozen=True)
class _Stretch:
    """One axis goes to `length` elements, by the scale `up / down`."""

    length: Size
    up: Size
    down: Size


@dataclass(frozen=True)
class _Line:
    """Output `i` of `length` lies at `(slope * i + offset) / denominator` in the input."""

    length: Size
    slope: Size
    offset: Size
    denominator: Size

    def numerators(self, build: Builder) -> Value:
        terms = build.apply(Iota(self.length)), build.size_tensor(self.slope), build.size_tensor(self.offset)
        return build.pointwise(lambda i, slope, offset: call("add", call("mul", i, slope), offset), *terms)

    def split(self, build: Builder) -> tuple[Value, Value]:
        """Each position's whole part, and the numerator of what is left."""
        numerators, denominator = self.numerators(build), build.size_tensor(self.denominator)
        rest = build.call("mod", numerators, denominator)
        return build.call("div", build.call("sub", numerators, rest), denominator), rest


@lowers("Upsample")
def upsample(node: Call, x: Value, scales: Value | None = None) -> Value:
    return _resized(node, x, None, scales or node.build.constant(node.reals("scales")), None)


@lowers("Resize")
def resize(
    node: Call, x: Value, region: Value | None = None, scales: Value | None = None, lengths: Value | None = None
) -> Value:
    if node.opset < 11:
        region, scales = None, region
    return _resized(
        node, x, *(each if each and each.type.elements != 0 else None for each in (region, scales, lengths))
    )


def _resized(node: Call, x: Value, region: Value | None, scales: Value | None, lengths: Value | None) -> Value:
    build, dtype = node.build, x.dtype
    axes = axes_of(node.integers("axes", range(x.rank)), x.rank)
    stretches = _stretches(node, tuple(x.shape[axis] for axis in axes), scales, lengths)
    default = "half_pixel" if node.opset >= 11 else "asymmetric"
    transformation = node.choice("coordinate_transformation_mode", _TRANSFORMATIONS, default)
    mode = node.choice("mode", ("nearest", "linear", "bilinear", "cubic"), "nearest")
    corners = [Fraction(0)] * len(axes) + [Fraction(1)] * len(axes)
    if transformation == _CROP and region is not None:
        corners = _fractions(region, 2 * len(axes), "the region")
    for axis, stretch, start, end in zip(axes, stretches, corners, corners[len(axes) :], strict=False):
        size = x.shape[axis]
        if stretch.length == size and stretch.up == stretch.down and end - start == 1 and start == 0:
            continue
        node.guards.require(sizes.maximum(size - 1, -stretch.length), "an empty axis cannot be resized")
        line = _line(transformation, size, stretch, start, end)
        if mode == "nearest":
            x = _nearest(node, x, axis, line, stretch)
        else:
            x = _interpolated(node, widened(build, x), axis, line, _kernel(node, mode, stretch))
        if transformation == _CROP:
            inside = is_inside(build, line.numerators(build), build.size_tensor((size - 1) * line.denominator))
            x = build.call("select", along(build, inside, axis, x.rank), x, node.real("extrapolation_value", 0.0))
    return build.cast(build.call("round", x) if x.dtype != dtype and not dtype.is_float else x, dtype)


def _stretches(node: Call, shape: Shape, scales: Value | None, lengths: Value | None) -> list[_Stretch]:
    if scales is not None and lengths is None:
        factors = _fractions(scales, len(shape), "the scales")
        if min(factors, default=1) <= 0:
            raise ModelError("the scales must be positive")
        ratios = (factor.as_integer_ratio() for factor in factors)
        return [_Stretch(size * up // down, up, down) for size, (up, down) in zip(shape, ratios, strict=True)]
    if scales is not None or lengths is None:
        raise ModelError("either scales or sizes must be given, and not both")
    wanted = known_sizes(lengths, "the sizes")
    if len(wanted) != len(shape):
        raise ModelError(f"there are {len(wanted)} sizes for {len(shape)} axes")
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy == "stretch":
        return [_Stretch(length, length, size) for length, size in zip(wanted, shape, strict=True)]
    candidates = map(Fraction, fixed(wanted, "an aspect ratio"), fixed(shape, "an aspect ratio"))
    up, down = (min(candidates) if policy == "not_larger" else max(candidates)).as_integer_ratio()
    return [_Stretch((2 * size * up + down) // (2 * down), up, down) for size in shape]


def _fractions(floats: Value, count: int, what: str) -> list[Fraction]:
    array = known_array(floats, what)
    if array.size != count or not (np.abs(array.astype(np.float64)) < _LARGEST_FACTOR).all():
        raise ModelError(f"{what} must be {count} numbers of a moderate size")
    return [_simplest_fraction(float(each)) for each in array.flat]


def _simplest_fraction(number: float) -> Fraction:
    """What was meant before it became a float32: 1/3 of 9 is 3, and 0.7 of 10 is 7."""
    candidates = [Fraction(number).limit_denominator(1 << bits) for bits in range(0, 25, 4)]
    return next((each for each in candidates if np.float32(float(each)) == np.float32(number)), candidates[-1])


def _line(transformation: str, size: Size, stretch: _Stretch, start: Fraction, end: Fraction) -> _Line:
    length, up, down = stretch.length, stretch.up, stretch.down
    gaps, single = sizes.maximum(length - 1, 1), sizes.at_most(length, 1)
    match transformation:
        case "asymmetric":
            return _Line(length, down, 0, up)
        case "align_corners":
            return _Line(length, size - 1, 0, gaps)
        case "half_pixel":
            return _Line(length, 2 * down, down - up, 2 * up)
        case "pytorch_half_pixel":
            return _Line(length, 2 * down, (down - up) * (1 - single), 2 * up)
        case "half_pixel_symmetric":
            return _Line(length, 2 * down, (size - 1) * up - (length - 1) * down, 2 * up)
        case "tf_half_pixel_for_nn":
            return _Line(length, 2 * down, down, 2 * up)
    unit = min(math.lcm(start.denominator, end.denominator), _LARGEST_FACTOR)
    first, last = round(start * unit), round(end * unit)
    offset = 2 * first * (length - 1) + single * (first + last)
    return _Line(length, 2 * (last - first) * (size - 1), offset * (size - 1), 2 * unit * gaps)


def _nearest(node: Call, x: Value, axis: int, line: _Line, stretch: _Stretch) -> Value:
    build, whole = node.build, line.denominator
    # Each way of rounding is rounding down, after a shift by so many half steps of the numerator.
    shifts = {"floor": 0, "ceil": 2 * whole - 1, "round_prefer_ceil": whole, "round_prefer_floor": whole - 1}
    if node.opset >= 11:
        rounding = node.choice("nearest_mode", shifts, "round_prefer_floor")
    else:
        rounding = "floor" if sizes.surely_at_most(stretch.down, stretch.up) else "ceil"
    index, _ = _Line(line.length, 2 * line.slope, 2 * line.offset + shifts[rounding], 2 * whole).split(build)
    return build.apply(Gather(axis), x, clamped(build, index, build.size_tensor(x.shape[axis] - 1)))


def _kernel(node: Call, mode: str, stretch: _Stretch) -> Kernel:
    squeeze = 1.0
    if node.flag("antialias") and not sizes.surely_at_most(stretch.down, stretch.up):
        up, down = fixed((stretch.up, stretch.down), "the scale of an antialiased resize")
        squeeze = up / down or 1.0
    kernel = Kernel(mode == "cubic", node.real("cubic_coeff_a", -0.75), squeeze)
    if len(kernel.taps) > _MOST_TAPS:
        raise UnsupportedError(f"antialiasing over {len(kernel.taps)} samples is not supported")
    return kernel


def _interpolated(node: Call, x: Value, axis: int, line: _Line, kernel: Kernel) -> Value:
    build, last = node.build, node.build.size_tensor(x.shape[axis] - 1)
    base, rest = line.split(build)
    fraction = build.call("div", build.cast(rest, x.dtype), build.cast(build.size_tensor(line.denominator), x.dtype))
    indices = [build.call("add", base, tap) for tap in kernel.taps]
    weights = [kernel.weight(build, tap, fraction) for tap in kernel.taps]
    if node.flag("exclude_outside"):
        inside = (is_inside(build, index, last) for index in indices)
        weights = [build.call("select", keep, weight, 0) for keep, weight in zip(inside, weights, strict=True)]
    add = partial(build.call, "add")
    if node.flag("exclude_outside") or kernel.squeeze < 1:
        total = reduce(add, weights)
        weights = [build.call("div", weight, total) for weight in weights]
    samples = (build.apply(Gather(axis), x, clamped(build, index, last)) for index in indices)
    terms = zip(samples, weights, strict=True)
    return reduce(add, (build.call("mul", sample, along(build, weight, axis, x.rank)) for sample, weight in terms))
