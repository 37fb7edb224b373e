"""The S-shaped functions, and the gates made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.codegen.maths import avx512, coefficients
from conrod.codegen.maths.exponentials import exp_nonpositive, expm1_moderate
from conrod.codegen.maths.floats import flip_sign, polynomial, sign_bit
from conrod.codegen.maths.pieces import Pieces
from conrod.ir import DType


def _normal_tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _tanh_tail(x: float) -> float:
    return 1 / (1 + math.exp(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# The widths are the least that put the last piece where the tail is too small to matter.
_GELU = Pieces(_normal_tail, width=0.176)
_GELU_TANH = Pieces(_tanh_tail, width=0.168)


def sigmoid(x: Expr) -> Expr:
    small = exp_nonpositive(-lang.fabs(x))
    return lang.select(x < 0, small, 1) / (1 + small)


def tanh(x: Expr) -> Expr:
    grown = expm1_moderate(2 * lang.minimum(10, lang.fabs(x)))
    return flip_sign(grown / (grown + 2), sign_bit(x))


def erf(x: Expr) -> Expr:
    size = lang.minimum(4, lang.fabs(x))
    near = size * polynomial(size * size, coefficients.ERF_NEAR)
    far = _less_fourth_power(lang.as_expr(1, x.type), polynomial(size - 1, coefficients.ERF_FAR))
    return flip_sign(lang.select(size < 1, near, far), sign_bit(x))


def gelu(x: Expr) -> Expr:
    return _gate(x, _GELU, coefficients.GELU)


def gelu_tanh(x: Expr) -> Expr:
    return _gate(x, _GELU_TANH, coefficients.GELU_TANH)


def _gate(x: Expr, tail: Pieces, fourth_root: Sequence[float]) -> Expr:
    """`x * tail(-x)` for a negative `x`, and otherwise `x * (1 - tail(x))`.

    A tail falls too steeply for one short polynomial, but its fourth root does not. That polynomial stays negative
    after its first zero, so one `maximum` ends the tail.
    """
    if avx512.is_target():
        share = tail.at(avx512.magnitude_up_to(x, tail.end))
        return x * lang.select(x > 0, 1 - share, share)
    size = lang.fabs(x)
    step = lang.select(x.bitcast(DType.int32) < 0, lang.as_expr(-0.0, x.type), 1)
    return size * _less_fourth_power(step, lang.maximum(polynomial(size, fourth_root), 0))


def _less_fourth_power(start: Expr, root: Expr) -> Expr:
    square = root * root
    return lang.fma(-square, square, start)
