"""Recognises GELU and softmax where they were exported as their definitions."""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np

from conrod.ir import Number, Value
from conrod.ops import Reduce, Softmax
from conrod.passes.driver import Rewriter
from conrod.passes.matching import Call, Product, call_of, multiply, product_of, stands_for, without
from conrod.passes.statistics import reduction_of

# Each is `x * (1 + curve(p(x))) / 2`. By the curve: the primitive, and the coefficients of p, lowest first.
_GELUS = {
    "erf": ("gelu", (0, math.sqrt(0.5))),
    "tanh": ("gelu_tanh", (0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi))),
}
_DEEPEST_POLYNOMIAL = 6


def gelu(rewriter: Rewriter, y: Value) -> Value | None:
    if call_of(y).primitive not in ("mul", "div") or not y.dtype.is_float:
        return None
    coefficient, factors, divisors = product_of(rewriter, y)
    for gate in factors:
        match call_of(gate):
            case Call("add", (Value() as term, float(height))) if coefficient * height == 0.5:
                slope, curves, below = product_of(rewriter, term)
            case _:
                continue
        if slope != height or len(curves) != 1 or below or (curve := call_of(curves[0])).primitive not in _GELUS:
            continue
        primitive, wanted = _GELUS[curve.primitive]
        for x in without(factors, gate):
            found = _polynomial(curve.args[0], x)
            if found and all(stands_for(a, b, y.dtype) for a, b in zip_longest(found, wanted, fillvalue=0)):
                return multiply(rewriter, rewriter.call(primitive, x), Product(1, without(factors, gate, x), divisors))
    return None


def softmax(rewriter: Rewriter, y: Value) -> Value | None:
    """Only with the maximum taken off first: without that, the source overflows where `Softmax` does not."""
    shifted: Value | Number
    match call_of(y):
        case Call("div", (powers, Value() as total)) if (inner := call_of(powers)).primitive == "exp":
            shifted, log = inner.args[0], False
        case Call("sub", (shifted, logarithm)) if (inner := call_of(logarithm)).primitive == "log":
            assert isinstance(inner.args[0], Value)
            total, log = inner.args[0], True
        case _:
            return None
    match call_of(shifted), reduction_of(total, y):
        case Call("sub", (Value() as x, Value() as peak)), (Reduce("sum", (axis,)), summed):
            if call_of(summed) == Call("exp", (shifted,)) and reduction_of(peak, y) == (Reduce("max", (axis,)), x):
                return rewriter.apply(Softmax(axis, log), x)
    return None


def _polynomial(term: Value | Number, x: Value, depth: int = _DEEPEST_POLYNOMIAL) -> list[float] | None:
    """The coefficients of `term` as a polynomial in `x`, lowest first."""
    if not isinstance(term, Value):
        return [term]
    if term is x:
        return [0, 1]
    match call_of(term) if depth else None:
        case Call("div", (dividend, float(divisor))) if divisor:
            primitive, left, right = "mul", dividend, 1 / divisor
        case Call("pow", (base, 3)) if base is x:
            return [0, 0, 0, 1]
        case Call("add" | "mul" as primitive, (left, right)):
            pass
        case _:
            return None
    if not (a := _polynomial(left, x, depth - 1)) or not (b := _polynomial(right, x, depth - 1)):
        return None
    return list(map(float, np.convolve(a, b) if primitive == "mul" else map(sum, zip_longest(a, b, fillvalue=0))))
