"""What the functions are built from: polynomials, and work on a float's bits."""

from __future__ import annotations

from collections.abc import Sequence

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Operand
from conrod.ir import DType

FRACTION_BITS, BIAS = 23, 127  # Of float32.

# Added to a smaller float32, this rounds it to an integer, which the last bits of the sum then hold.
ROUNDER = 1.5 * 2**FRACTION_BITS
ROUNDER64 = 1.5 * 2**52

_SIGN = -(1 << 31)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """The constant term comes first."""
    result = lang.as_expr(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = lang.fma(result, x, coefficient)
    return result


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN."""
    return lang.minimum(high, lang.maximum(low, x))


def power_of_two(biased: Expr) -> Expr:
    """The float32 whose exponent field is the last bits of `biased`: zero, if they are."""
    return (biased.bitcast(DType.int32) << FRACTION_BITS).bitcast(DType.float32)


def sign_bit(x: Expr) -> Expr:
    return x.bitcast(DType.int32) & _SIGN


def flip_sign(x: Expr, sign: Expr) -> Expr:
    return (x.bitcast(DType.int32) ^ sign).bitcast(DType.float32)
