"""Formulas as kernel code."""

from __future__ import annotations

from collections.abc import Sequence

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.ir import DType, Formula


def storage_type(dtype: DType) -> DType:
    """What a pointer to a tensor of this type points to."""
    return DType.uint8 if dtype == DType.bool else dtype


def working_type(dtype: DType) -> DType:
    """What its elements are in registers."""
    return dtype


def from_storage(stored: Expr, dtype: DType) -> Expr:
    return stored.cast(dtype)


def to_storage(value: Expr, dtype: DType) -> Expr:
    return value.cast(storage_type(dtype))


def evaluate(formula: Formula, operands: Sequence[Expr]) -> Expr:
    """The formula on scalars or vectors in their working types. The result has the lanes of the widest."""
    lanes = max((each.lanes for each in operands), default=1)

    def step(node: Formula, args: Sequence[Expr]) -> Expr:
        match node.primitive:
            case "operand":
                return operands[int(node.value)]
            case "literal":
                return lang.constant(node.value, node.dtype)
            case "add":
                return args[0] + args[1]
            case "mul":
                return args[0] * args[1]
            case "max":
                return lang.maximum(args[1], args[0])
            case "min":
                return lang.minimum(args[1], args[0])
        raise NotImplementedError(node.primitive)

    return formula.fold(step).splat(lanes)


def instructions(formula: Formula) -> int:
    """About how many vector instructions the formula takes."""
    return formula.operations
