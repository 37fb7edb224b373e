"""Logarithms and powers. Each splits its argument into `2 ** n * (1 + f)`, with `1 + f` as near to 1 as can be."""

from __future__ import annotations

import math

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.codegen.maths import coefficients
from conrod.codegen.maths.exponentials import LOG2_HIGH, LOG2_LOW, exp_wide
from conrod.codegen.maths.floats import BIAS, FRACTION_BITS, flip_sign, polynomial, power_of_two, sign_bit
from conrod.codegen.values import unify
from conrod.ir import DType

_ROOT_OF_HALF = 0x3F35_04F3  # The bits of the least `1 + f`.


def log(x: Expr) -> Expr:
    return _with_special_cases(x, _log_of_parts(*_split(x)))


def log1p(x: Expr) -> Expr:
    whole = 1 + x
    n, f = _split(whole)
    lost = x - (whole - 1)
    result = _log_of_parts(n, lang.fma(lost, power_of_two(lang.maximum(BIAS - n, 0)), f))
    return lang.select(x.eq(0), x, _with_special_cases(whole, result))


def power(base: Expr, exponent: Expr) -> Expr:
    """C's `pow`. It works in float64, because the exponent magnifies the logarithm's error."""
    x, y = unify(base, exponent)
    size = exp_wide(y.cast(DType.float64) * _log_wide(lang.fabs(x))).cast(DType.float32)

    capped = lang.minimum(lang.fabs(y), 2**24)  # From there on, all floats are even.
    whole = capped.cast(DType.int32)
    is_whole = whole.cast(DType.float32).eq(capped)
    fractional = lang.select((x < 0) & (x > -math.inf), math.nan, size)
    result = lang.select(is_whole, flip_sign(size, sign_bit(x) & whole << 31), fractional)
    return lang.select(y.eq(0) | x.eq(1) | (x.eq(-1) & lang.fabs(y).eq(math.inf)), 1, result)


def _split(x: Expr) -> tuple[Expr, Expr]:
    bits = x.bitcast(DType.int32)
    n = bits - _ROOT_OF_HALF >> FRACTION_BITS
    return n, (bits - (n << FRACTION_BITS)).bitcast(DType.float32) - 1


def _log_of_parts(n: Expr, f: Expr) -> Expr:
    count = n.cast(DType.float32)
    small = lang.fma(f * f, polynomial(f, coefficients.LOG1P), count * LOG2_LOW)
    return lang.fma(count, LOG2_HIGH, f + small)


def _log_wide(x: Expr) -> Expr:
    """A float32's logarithm as a float64, by the series of `2 * atanh(s)`."""
    n, f = (part.cast(DType.float64) for part in _split(x))
    s = f / (f + 2)
    result = lang.fma(n, math.log(2), s * polynomial(s * s, [2 / odd for odd in range(1, 15, 2)]))
    return _with_special_cases(x.cast(DType.float64), result)


def _with_special_cases(x: Expr, logarithm: Expr) -> Expr:
    otherwise = lang.select(x.eq(0), lang.as_expr(-math.inf, x.type), math.nan)
    return lang.select(x > 0, lang.select(x < math.inf, logarithm, x), otherwise)
