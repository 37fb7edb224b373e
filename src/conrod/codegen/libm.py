"""The C library's functions, for what is too rare to deserve vector code."""

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Type
from conrod.codegen.values import unify
from conrod.ir import DType


def call(name: str, *operands: Expr) -> Expr:
    """Calls the function once for each lane. It works in float64, so a float32 result is rounded only once."""
    wide = unify(*(each.cast(DType.float64) for each in operands))
    result = wide[0]
    for lane in range(result.lanes):
        result = result.with_lane(lane, lang.call(name, Type(DType.float64), *(each.lane(lane) for each in wide)))
    return result.cast(operands[0].dtype)
