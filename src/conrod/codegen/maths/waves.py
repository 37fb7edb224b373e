"""Sine and cosine, worked in float64."""

from __future__ import annotations

import math
import operator

from conrod.codegen import lang, libm
from conrod.codegen.lang import Expr
from conrod.codegen.maths.floats import ROUNDER64, flip_sign, polynomial
from conrod.ir import DType

_LARGEST = 2**22  # Up to here, the count of half turns times `_PI_HIGH` is exact.
_PI_HIGH = math.floor(math.pi * 2**28) / 2**28
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # The sine is what `math.pi` lacks.
_SERIES = [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)]


def sin(x: Expr) -> Expr:
    return _with_large_arguments("sin", x, _shifted_sine(x, 0))


def cos(x: Expr) -> Expr:
    return _with_large_arguments("cos", x, _shifted_sine(x, 0.5))


def _shifted_sine(x: Expr, shift: float) -> Expr:
    """`sin(x + shift * pi)`."""
    wide = x.cast(DType.float64)
    rounded = lang.fma(wide, 1 / math.pi, shift) + ROUNDER64
    half_turns = rounded - ROUNDER64 - shift
    rest = lang.fma(half_turns, -_PI_LOW, lang.fma(half_turns, -_PI_HIGH, wide))
    sine = (rest * polynomial(rest * rest, _SERIES)).cast(DType.float32)
    return flip_sign(sine, rounded.bitcast(DType.int64).cast(DType.int32) << 31)


def _with_large_arguments(name: str, x: Expr, usual: Expr) -> Expr:
    is_large, result = lang.fabs(x) > _LARGEST, lang.Variable(usual)
    with lang.when(lang.across(operator.or_, is_large.cast(DType.int32)).ne(0)):
        result.value = lang.select(is_large, libm.call(name, x), usual)
    return result.value
