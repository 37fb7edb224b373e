"""Functions of float32 scalars and vectors."""

from conrod.codegen import lang, libm
from conrod.codegen.lang import Expr


def exp(x: Expr) -> Expr:
    return libm.call("exp", x)


def exp_nonpositive(x: Expr) -> Expr:
    """`exp` for softmax: `x` is at most 0, or NaN. It is exactly 0 below -88."""
    return lang.select(x < -87.5, 0, exp(x))
