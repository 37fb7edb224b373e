"""Follows sizes through floats, as in `int(floor(float(height) * 0.5))`, where no rounding can occur."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from conrod.ir import Array, DType, Formula, Size, Value, sizes
from conrod.ops import Builder, Concat, Pointwise, Reshape, Slice, Transpose
from conrod.ops.folding import LARGEST_SIZE_TENSOR, size_array

_LARGEST_EXACT_INTEGER = {DType.float32: 1 << 24, DType.float64: 1 << 53}
_FINEST_CONSTANT = 256
_LONGEST_TRAIL = 64


@dataclass(frozen=True)
class _Ratio:
    """Unless the denominator is a power of two, the float was rounded, though never across an integer."""

    numerator: Size
    denominator: Size = 1

    def exact(self) -> tuple[Size, int]:
        if not isinstance(self.denominator, int) or self.denominator.bit_count() != 1:
            raise _Lost
        return self.numerator, self.denominator


class _Lost(Exception):
    """The float depends on data, or on how it was rounded."""


def truncated_sizes(build: Builder, x: Value, dtype: DType, *, only_whole: bool = False) -> Value | None:
    """The float tensor `x` cast to integers, if these are expressions of the inputs' sizes."""
    if x.data is not None or not x.dtype.is_float or dtype not in (DType.int32, DType.int64):
        return None
    tracer = _Tracer()
    try:
        ratios = list(tracer.trace(x).flat)
    except _Lost:
        return None
    if only_whole and any(ratio.denominator != 1 for ratio in ratios):
        return None
    for size, limit in tracer.limits:
        build.graph.guards.require(limit - sizes.maximum(size, -size), "{} is too large to be exact as a float", size)
    elements = [sizes.truncdiv(ratio.numerator, ratio.denominator) for ratio in ratios]
    return build.size_tensor(np.array(elements, object).reshape(sizes.static(x.shape)), dtype)


class _Tracer:
    def __init__(self) -> None:
        self.limits: list[tuple[Size, int]] = []
        self._visits = 0

    def trace(self, x: Value) -> Array:
        """The elements of `x`, as an object array of ratios."""
        self._visits += 1
        count = x.type.elements
        if self._visits > _LONGEST_TRAIL or not isinstance(count, int) or count > LARGEST_SIZE_TENSOR:
            raise _Lost
        if (known := size_array(x)) is not None:
            return np.asarray(np.frompyfunc(_Ratio, 1, 1)(known), object)
        if x.data is not None:
            return np.asarray(np.frompyfunc(_constant, 1, 1)(x.data.astype(np.float64)), object)
        match op := x.op:
            case Pointwise(formula):
                each = np.frompyfunc(lambda *ratios: self._evaluate(formula, ratios), len(x.operands), 1)
                return np.asarray(each(*map(self.trace, x.operands)), object)
            case Slice(starts) if not sizes.is_static(starts):
                raise _Lost
            case Reshape() | Transpose() | Slice() | Concat():
                return op.reference([self.trace(operand) for operand in x.operands])
        raise _Lost

    def _evaluate(self, formula: Formula, operands: Sequence[_Ratio]) -> _Ratio:
        def step(node: Formula, args: Sequence[_Ratio]) -> _Ratio:
            if node.primitive == "operand":
                return operands[int(node.value)]
            if node.dtype not in _LARGEST_EXACT_INTEGER:
                raise _Lost
            ratio = _constant(node.value) if node.primitive == "literal" else _apply(node.primitive, args)
            for size in (ratio.numerator, ratio.denominator):
                if sizes.bounds(sizes.maximum(size, -size))[0] > _LARGEST_EXACT_INTEGER[node.dtype]:
                    raise _Lost
                self.limits.append((size, _LARGEST_EXACT_INTEGER[node.dtype]))
            return ratio

        return formula.fold(step)


def _constant(number: float) -> _Ratio:
    if not np.isfinite(number) or (ratio := Fraction(number)).denominator > _FINEST_CONSTANT:
        raise _Lost
    return _Ratio(ratio.numerator, ratio.denominator)


def _apply(primitive: str, args: Sequence[_Ratio]) -> _Ratio:
    match primitive, args:
        case "floor", [x]:
            return _Ratio(x.numerator // x.denominator)
        case "ceil", [x]:
            return _Ratio(sizes.ceildiv(x.numerator, x.denominator))
        case "cast", [x]:
            return _Ratio(*x.exact())
        case "add" | "sub" | "mul" | "div", [x, y]:
            (a, b), (c, d) = x.exact(), y.exact()
            if primitive == "div" and sizes.bounds(c)[0] > 0:
                return _Ratio(a * d, b * c)
            if primitive != "div":
                return _Ratio({"add": a * d + c * b, "sub": a * d - c * b, "mul": a * c}[primitive], b * d)
    raise _Lost
