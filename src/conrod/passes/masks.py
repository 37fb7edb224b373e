"""Has attention work out a mask such as the causal one as it goes, so that memory stays linear in the length."""

from __future__ import annotations

from dataclasses import replace

from conrod.ir import Formula, Value, sizes
from conrod.ops import Attention, Pointwise
from conrod.passes.driver import Rewriter
from conrod.passes.matching import unbroadcast, with_rank
from conrod.passes.pointwise import MOST_OPERANDS

_LARGEST_STORED_MASK = 512 * 512  # Up to here it stays in cache, and every head and layer reads it for less.
_MOST_OPERATIONS = 8


def inline(rewriter: Rewriter, y: Value) -> Value | None:
    """Applies if the mask is a short formula of tensors that each vary by query or by key, but not by both."""
    if not isinstance(y.op, Attention) or y.op.mask or len(y.operands) < 4:
        return None
    *tensors, mask = y.operands
    if sizes.bounds(sizes.product(mask.shape[-2:]))[1] <= _LARGEST_STORED_MASK or not _is_square(mask):
        return None
    leaves: dict[Value, Formula] = {}

    def formula_of(value: Value, depth: int) -> Formula:
        value = unbroadcast(value)
        if depth and _is_square(value) and isinstance(value.op, Pointwise):
            return value.op.formula.substitute([formula_of(each, depth - 1) for each in value.operands])
        return leaves.setdefault(value, Formula.operand(len(leaves), value.dtype))

    formula = formula_of(mask, depth=3)
    if any(map(_is_square, leaves)) or len(leaves) > MOST_OPERANDS or formula.operations > _MOST_OPERATIONS:
        return None
    return rewriter.apply(replace(y.op, mask=formula), *tensors, *leaves)


def _is_square(value: Value) -> bool:
    return 1 not in with_rank(value.shape, 4)[2:]
