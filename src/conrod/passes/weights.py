"""Folds constant scales and shifts that follow a product into its weights and its one bias."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from conrod.ir import Array, DType, Number, Value
from conrod.ops import Conv, ConvTranspose, MatMul
from conrod.passes.driver import Rewriter
from conrod.passes.matching import Call, call_of, with_rank

# In narrower types, rounding the weights once more would show in the results.
_FOLDED_TYPES = (DType.float32, DType.float64)


def fold_scale(rewriter: Rewriter, y: Value) -> Value | None:
    """`(x @ w + bias) * scale`, with one scale for each output channel."""
    match call_of(y):
        case Call("mul" | "div" as primitive, (Value() as x, operand)) if x.shape == y.shape:
            scale, biased = _constant(operand, y.dtype), _biased_product(rewriter, x)
        case _:
            return None
    if scale is None or biased is None or not np.isfinite(scale).all():
        return None
    product, bias = biased
    source, weights = product.operands
    # Weights that another node reads too would have to be stored twice.
    if weights.data is None or not rewriter.is_private(weights) or not product.op:
        return None
    if (spread := _spread_over_weights(scale, product)) is None:
        return None
    operation = np.multiply if primitive == "mul" else np.divide
    if bias is not None and (bias := _unless_overflow(operation, bias, scale)) is None:
        return None
    if (scaled := _unless_overflow(operation, weights.data, spread)) is None:
        return None
    result = rewriter.apply(product.op, source, rewriter.constant(scaled, name=weights.name))
    return result if bias is None else rewriter.call("add", result, rewriter.constant(bias))


def combine_biases(rewriter: Rewriter, y: Value) -> Value | None:
    """Only after a product, whose order of summation is free anyway: elsewhere `x + c - c` may be meant to round."""
    match call_of(y):
        case Call("add" | "sub" as primitive, (Value() as x, operand)) if x.shape == y.shape:
            shift, biased = _constant(operand, y.dtype), _biased_product(rewriter, x)
        case _:
            return None
    if shift is None or biased is None:
        return None
    product, bias = biased
    if bias is None:
        if primitive == "sub":
            return rewriter.call("add", product, rewriter.constant(-shift))
        return product if shift.size == 1 and shift.item() == 0 else None
    # A row and a column would add up to a constant as large as the result.
    if np.broadcast(bias, shift).size > max(bias.size, shift.size):
        return None
    total = _unless_overflow(np.add if primitive == "add" else np.subtract, bias, shift)
    return None if total is None else rewriter.call("add", product, rewriter.constant(total))


RULES = (fold_scale, combine_biases)


def _constant(operand: Value | Number, dtype: DType) -> Array | None:
    return operand.data if isinstance(operand, Value) else np.asarray(operand, dtype.numpy)


def _biased_product(rewriter: Rewriter, x: Value) -> tuple[Value, Array | None] | None:
    """`x` as a product and the constant added to it, if nothing else reads either."""
    if x.dtype not in _FOLDED_TYPES or not rewriter.is_private(x):
        return None
    bias = None
    match call_of(x):
        case Call("add", (Value() as product, operand)) if product.shape == x.shape and rewriter.is_private(product):
            x, bias = product, _constant(operand, x.dtype)
            if bias is None:
                return None
    return (x, bias) if isinstance(x.op, Conv | ConvTranspose | MatMul) else None


def _spread_over_weights(scale: Array, product: Value) -> Array | None:
    """A scale that broadcasts to the product as one that broadcasts to its weights, if it varies by channel only."""
    channel = product.rank - 1 if isinstance(product.op, MatMul) else 1
    if with_rank(scale.shape, product.rank)[channel] != scale.size:
        return None
    taps = (1,) * (product.rank - 2)
    if isinstance(product.op, Conv):
        return scale.reshape(scale.size, 1, *taps)
    if isinstance(product.op, ConvTranspose) and scale.size > 1:
        groups, inputs = product.op.groups, product.operands[1].shape[0]
        assert isinstance(inputs, int)
        return scale.reshape(groups, scale.size // groups, *taps).repeat(inputs // groups, 0)
    return scale.reshape(scale.size)


def _unless_overflow(operation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array | None:
    """Asks the processor's flags whether all stayed finite, which saves a second pass over the weights."""
    try:
        with np.errstate(all="raise", under="ignore"):
            return operation(a, b)
    except FloatingPointError:
        return None
