"""Identities of single primitives. They hold for NaN, the infinities and both zeros too."""

from __future__ import annotations

import math

from conrod.ir import DType, Number, Value
from conrod.ops import Iota, Reduce, View
from conrod.passes.driver import Rewriter
from conrod.passes.matching import Call, as_value, call_of

_SIGNIFICANT_BITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}
_SMALLEST_NORMAL_EXPONENT = {DType.bfloat16: -126, DType.float16: -14, DType.float32: -126, DType.float64: -1022}
_DEEPEST_PROOF = 6


def remove_identity(rewriter: Rewriter, y: Value) -> Value | None:
    """A primitive whose result is one of its arguments, or a literal."""
    result = _known_result(y)
    return None if result is None else rewriter.broadcast(as_value(rewriter, result, y.dtype), y.shape)


def reduce_strength(rewriter: Rewriter, y: Value) -> Value | None:
    call = rewriter.call
    match call_of(y):
        case Call("pow", (Value() as x, 2)):
            return call("mul", x, x)
        case Call("pow", (Value() as x, 3)) if y.dtype.bits >= 32:
            return call("mul", call("mul", x, x), x)
        case Call("pow", (Value() as x, -1)) if y.dtype.is_float:
            return call("div", 1, x)
        # A power and a square root disagree on -0 and on minus infinity.
        case Call("pow", (Value() as x, 0.5)) if _is_never_negative(x):
            return call("sqrt", x)
        case Call("pow", (Value() as x, -0.5)) if _is_never_negative(x):
            return call("div", 1, call("sqrt", x))
        case Call("div", (Value() as x, float(divisor))) if _has_exact_reciprocal(divisor, y.dtype):
            return call("mul", x, 1 / divisor)
        case Call("select", (condition, a, b)) if (inner := call_of(condition)).primitive == "not":
            return call("select", inner.args[0], as_value(rewriter, b, y.dtype), as_value(rewriter, a, y.dtype))
    return None


RULES = (remove_identity, reduce_strength)


def _known_result(y: Value) -> Value | Number | None:
    match call_of(y):
        case Call("mul" | "div" | "pow", (x, 1)):
            return x
        case Call("add" | "sub" as primitive, (x, int(zero) | float(zero))) if zero == 0:
            # Adding +0 would turn -0 into +0.
            return x if not y.dtype.is_float or (math.copysign(1, zero) < 0) == (primitive == "add") else None
        case Call("max", (x, float(bound))) if bound == -math.inf:
            return x
        case Call("min", (x, float(bound))) if bound == math.inf:
            return x
        case Call("and" | "or" as primitive, (x, int(truth))) if y.dtype == DType.bool:
            return x if truth == (primitive == "and") else truth
        case Call("select", (int(truth), a, b)):
            return a if truth else b
        case Call("select", (_, Value() as a, b)) if a is b:
            return a
        case Call("le", (0, Value() as x)) if x.dtype.is_integer and _is_never_negative(x):
            return 1
        case Call("neg" | "not" as primitive, (x,)) if (inner := call_of(x)).primitive == primitive:
            return inner.args[0]
        case Call("cast", (Value() as wide,)) if (inner := call_of(wide)).primitive == "cast":
            (x,) = inner.args
            return x if isinstance(x, Value) and x.dtype == y.dtype and _holds_all_of(wide.dtype, x.dtype) else None
    return None


def _holds_all_of(wide: DType, narrow: DType) -> bool:
    if narrow == DType.bool:
        return True
    if narrow.is_float:
        return wide in (DType.float32, DType.float64) and wide.bits > narrow.bits
    if wide.is_float:
        return narrow.bits - narrow.is_signed <= _SIGNIFICANT_BITS.get(wide, 0)
    return wide.is_integer and wide.bits >= narrow.bits  # A change of sign wraps, and wraps back.


def _has_exact_reciprocal(divisor: float, dtype: DType) -> bool:
    """Whether it is a power of two, and neither it nor its reciprocal would be flushed to zero."""
    fraction, exponent = math.frexp(divisor)
    return abs(fraction) == 0.5 and abs(exponent - 1) <= -_SMALLEST_NORMAL_EXPONENT.get(dtype, 0)


def _is_never_negative(x: Value | Number, depth: int = _DEEPEST_PROOF) -> bool:
    """Whether no element is below zero, or is -0."""
    if not isinstance(x, Value):
        return math.copysign(1, x) > 0
    if isinstance(x.op, Iota):
        return True
    if depth == 0:
        return False
    if isinstance(x.op, View) or (isinstance(x.op, Reduce) and x.op.kind in ("sum", "mean") and x.dtype.is_float):
        return _is_never_negative(x.operands[0], depth - 1)
    match call_of(x) if x.dtype.is_float else None:  # Integers wrap.
        case Call("abs" | "exp" | "sigmoid", _):
            return True
        case Call("mul", (a, b)) if a is b:
            return True
        case Call("add" | "mul" | "div", args):
            return all(_is_never_negative(arg, depth - 1) for arg in args)
    return False
