"""Exponentials. Each takes a multiple `n` of `log(2)` from its argument, and scales `exp(rest)` by `2 ** n`."""

from __future__ import annotations

import math

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.codegen.maths import avx512, coefficients
from conrod.codegen.maths.floats import BIAS, ROUNDER, ROUNDER64, clamp, polynomial, power_of_two
from conrod.ir import DType

LOG2_HIGH = 355 / 512  # So short that its product with any exponent is exact, even without a fused multiply-add.
LOG2_LOW = math.log(2) - LOG2_HIGH

_LEAST_NORMAL = -87.33654  # Below it, `exp` is denormal.
_STEPS = [2 ** (step / avx512.TABLE_LENGTH) for step in range(avx512.TABLE_LENGTH)]


def exp(x: Expr) -> Expr:
    x = clamp(x, -104, 89)
    if avx512.is_target():
        return _exp_by_table(x)
    # No one float32 holds every scale, so it is applied in two halves.
    rounded, rest = _reduce(x, ROUNDER + 2 * BIAS)
    both = rounded.bitcast(DType.int32)
    return (1 + _expm1_near_zero(rest)) * power_of_two(both >> 1) * power_of_two(both - (both >> 1))


def exp_nonpositive(x: Expr) -> Expr:
    """A faster `exp` for an `x` that is at most 0, or NaN. It is exactly 1 at 0, and exactly 0 from -87.7 down."""
    if avx512.is_target():
        return lang.select(x < _LEAST_NORMAL, 0, _exp_by_table(x))
    rounded, rest = _reduce(lang.maximum(-88, x), ROUNDER + BIAS)  # At -88, the scale's exponent field is zero.
    return polynomial(rest, (1, *coefficients.EXP_SHORT)) * power_of_two(rounded)


def expm1(x: Expr) -> Expr:
    half = _scaled_expm1(clamp(x, -18, 89), -1)  # The whole scale could overflow where the result does not.
    return lang.select(lang.fabs(x) < 2**-25, x, half + half)


def expm1_moderate(x: Expr) -> Expr:
    """`expm1` for an `x` between -87 and 88, or NaN."""
    return _scaled_expm1(x, 0)


def exp_wide(x: Expr) -> Expr:
    """`exp` of a float64, good for rounding to float32."""
    x = clamp(x, -110, 110)
    rounder = ROUNDER64 + 1023
    rounded = lang.fma(x, 1 / math.log(2), rounder)
    rest = lang.fma(rounded - rounder, -math.log(2), x)
    scale = (rounded.bitcast(DType.int64) << 52).bitcast(DType.float64)
    return polynomial(rest, [1 / math.factorial(power) for power in range(9)]) * scale


def _reduce(x: Expr, rounder: float) -> tuple[Expr, Expr]:
    """`n + rounder` and the rest, where `n` is a multiple of the rounder's last place."""
    rounded = lang.fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    return rounded, lang.fma(n, -LOG2_LOW, lang.fma(n, -LOG2_HIGH, x))


def _exp_by_table(x: Expr) -> Expr:
    """With `n` in steps of 1/32, the rest is so small that a parabola will do."""
    rounder = ROUNDER / len(_STEPS)
    rounded, rest = _reduce(x, rounder)
    step = avx512.look_up(_STEPS, rounded)
    return avx512.scale(lang.fma(step, rest * polynomial(rest, coefficients.EXP_STEP), step), rounded - rounder)


def _expm1_near_zero(x: Expr) -> Expr:
    return lang.fma(x * x, polynomial(x, coefficients.EXPM1), x)


def _scaled_expm1(x: Expr, exponent: int) -> Expr:
    """`expm1(x) * 2 ** exponent`."""
    rounded, rest = _reduce(x, ROUNDER + BIAS + exponent)
    scale = power_of_two(rounded)
    return lang.fma(scale, _expm1_near_zero(rest), scale - 2.0**exponent)
