"""Pointwise arithmetic, comparison, logic and conversion."""

from __future__ import annotations

import math
from functools import partial, reduce

from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.operators.ratios import truncated_sizes
from conrod.frontends.onnx.registry import lowers
from conrod.ir import DType, Formula, Value
from conrod.ops.scalars import call, cast

_UNARY = {
    name: name.lower()
    for names in (
        ("Abs", "Neg", "Floor", "Ceil", "Not", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid", "Round"),
        ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
    )
    for name in names
} | {"BitwiseNot": "not"}
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")} | {
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
_MIRRORED = {"Greater": "lt", "GreaterOrEqual": "le"}
_VARIADIC = {"Sum": "add", "Min": "min", "Max": "max"}
_LARGEST_FLOAT8 = {DType.float8_e4m3fn: 448.0, DType.float8_e5m2: 57344.0}


def _unary(primitive: str, node: Call, x: Value) -> Value:
    return node.build.call(primitive, x)


def _binary(primitive: str, node: Call, a: Value, b: Value) -> Value:
    return node.build.call(primitive, a, b)


def _mirrored(primitive: str, node: Call, a: Value, b: Value) -> Value:
    return node.build.call(primitive, b, a)


def _variadic(primitive: str, node: Call, first: Value, *rest: Value) -> Value:
    return reduce(partial(node.build.call, primitive), rest, first)


for _table, _lowering in ((_UNARY, _unary), (_BINARY, _binary), (_MIRRORED, _mirrored), (_VARIADIC, _variadic)):
    for _op_type, _primitive in _table.items():
        lowers(_op_type)(partial(_lowering, _primitive))


@lowers("Mean")
def mean(node: Call, first: Value, *rest: Value) -> Value:
    return node.build.call("div", _variadic("add", node, first, *rest), 1 + len(rest))


@lowers("Reciprocal")
def reciprocal(node: Call, x: Value) -> Value:
    return node.build.call("div", 1, x)


@lowers("Pow")
def power(node: Call, base: Value, exponent: Value) -> Value:
    working = DType.float64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype
    build = node.build
    return build.cast(build.call("pow", build.cast(base, working), build.cast(exponent, working)), base.dtype)


@lowers("Mod")
def modulo(node: Call, a: Value, b: Value) -> Value:
    def floored(a: Formula, b: Formula) -> Formula:
        rest = call("rem", a, b)
        crosses_zero = call("xor", call("lt", rest, 0), call("lt", b, 0))
        zero = call("select", call("lt", b, 0), Formula.literal(-0.0, a.dtype), 0)
        return call("select", call("eq", rest, 0), zero, call("select", crosses_zero, call("add", rest, b), rest))

    if node.flag("fmod"):
        return node.build.call("rem", a, b)
    return node.build.pointwise(floored, a, b) if a.dtype.is_float else node.build.call("mod", a, b)


@lowers("BitShift")
def bit_shift(node: Call, x: Value, count: Value) -> Value:
    return node.build.call("shl" if node.choice("direction", ("LEFT", "RIGHT")) == "LEFT" else "shr", x, count)


@lowers("Sign")
def sign(node: Call, x: Value) -> Value:
    def formula(x: Formula) -> Formula:
        not_positive = call("select", call("lt", x, 0), -1, x) if x.dtype.is_signed else x
        return call("select", call("lt", 0, x), 1, not_positive)

    return node.build.pointwise(formula, x)


@lowers("IsNaN")
def is_nan(node: Call, x: Value) -> Value:
    return node.build.call("ne", x, x)


@lowers("IsInf")
def is_inf(node: Call, x: Value) -> Value:
    positive, negative = node.flag("detect_positive", True), node.flag("detect_negative", True)

    def formula(x: Formula) -> Formula:
        x = cast(x, DType.float32) if x.dtype.bits == 8 else x  # Not every 8-bit type can hold the literal.
        if positive and negative:
            return call("eq", call("abs", x), math.inf)
        return call("eq", x, math.inf if positive else -math.inf) if positive or negative else call("lt", x, x)

    return node.build.pointwise(formula, x)


@lowers("Where")
def where(node: Call, condition: Value, a: Value, b: Value) -> Value:
    return node.build.call("select", condition, a, b)


@lowers("Clip")
def clip(node: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for name, primitive, limit in (("min", "max", low), ("max", "min", high)):
        if limit is not None:
            x = node.build.call(primitive, x, node.build.reshape(limit, ()))
        elif node.has(name):
            x = node.build.call(primitive, x, node.real(name))
    return x


@lowers("Cast")
def cast_to(node: Call, x: Value) -> Value:
    return converted(node, x, node.dtype("to"))


@lowers("CastLike")
def cast_like(node: Call, x: Value, like: Value) -> Value:
    return converted(node, x, like.dtype)


def converted(node: Call, x: Value, dtype: DType) -> Value:
    """`x` as another type. The 8-bit floats saturate, unless the node says otherwise."""
    if dtype in _LARGEST_FLOAT8 and x.dtype != dtype and node.flag("saturate", True):
        limit = _LARGEST_FLOAT8[dtype]
        x = node.build.pointwise(lambda x: call("min", call("max", cast(x, DType.float32), -limit), limit), x)
    return truncated_sizes(node.build, x, dtype) or node.build.cast(x, dtype)
