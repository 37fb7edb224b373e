"""Merges matrix products that read one input, such as those for queries, keys and values, into a wider one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from conrod.ir import Array, Node, Value
from conrod.ops import MatMul, Pointwise
from conrod.passes.driver import Rewriter
from conrod.passes.matching import Call, as_value, call_of


class _Projection(NamedTuple):
    result: Value
    weights: Array
    bias: Array | None


def merge_products(rewriter: Rewriter, y: Value) -> dict[Value, Value] | None:
    if not isinstance(y.op, MatMul) or not _projection(rewriter, y):
        return None
    x = y.operands[0]
    products = [user.output for user in x.users if user not in rewriter.visited and _multiplies(user, x)]
    projections = [projection for product in products if (projection := _projection(rewriter, product))]
    if len(projections) < 2:
        return None
    wide = rewriter.apply(MatMul(), x, rewriter.constant(np.concatenate([each.weights for each in projections], 1)))
    widths = [each.weights.shape[1] for each in projections]
    if any(each.bias is not None for each in projections):
        nothing = np.asarray(-0.0, y.dtype.numpy)
        biases = [nothing if each.bias is None else each.bias for each in projections]
        wide = rewriter.call("add", wide, rewriter.constant(np.concatenate([*map(np.broadcast_to, biases, widths)])))
    slices, start = {}, 0
    for projection, width in zip(projections, widths, strict=True):
        slices[projection.result] = rewriter.narrow(wide, wide.rank - 1, start, width)
        start += width
    return slices


def _multiplies(node: Node, x: Value) -> bool:
    return isinstance(node.op, MatMul) and node.inputs[0] is x


def _projection(rewriter: Rewriter, product: Value) -> _Projection | None:
    """The product with its bias, unless merging would store its weights twice or cost it an epilogue."""
    x, weights = product.operands
    if weights.data is None or weights.rank != 2 or not rewriter.is_private(weights):
        return None
    user = rewriter.sole_user(product)
    if user is None or not isinstance(user.op, Pointwise) or user.output.shape != product.shape:
        return _Projection(product, weights.data, None)
    match call_of(user.output):
        case Call("add", (_, operand)):
            bias = as_value(rewriter, operand, product.dtype).data
            if bias is not None and bias.shape[-1:] in ((), (bias.size,)):
                return _Projection(user.output, weights.data, bias.reshape(bias.size))
    is_gated = any(each is not product and each.producer and _multiplies(each.producer, x) for each in user.inputs)
    return _Projection(product, weights.data, None) if is_gated else None
