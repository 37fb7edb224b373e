"""Primitives and reductions on kernel values of any working type."""

from __future__ import annotations

from conrod.codegen import formulas, lang, maths
from conrod.codegen.lang import Expr
from conrod.ir import DType, Formula
from conrod.ops import scalars
from conrod.ops.reductions import ReduceKind, neutral_element

_PRIMITIVES = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


def primitive(name: str, *args: Expr) -> Expr:
    operands = (Formula.operand(position, arg.dtype) for position, arg in enumerate(args))
    return formulas.evaluate(scalars.call(name, *operands), args)


def exp_nonpositive(x: Expr) -> Expr:
    return maths.exp_nonpositive(x) if x.dtype == DType.float32 else primitive("exp", x)


def combine(kind: ReduceKind, a: Expr, b: Expr) -> Expr:
    return primitive(_PRIMITIVES[kind], a, b)


def neutral(kind: ReduceKind, dtype: DType, lanes: int = 1) -> Expr:
    """What a reduction of a tensor of this type starts from."""
    return lang.constant(neutral_element(kind, dtype), formulas.working_type(dtype), lanes)
