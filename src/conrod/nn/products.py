"""Matrix products and attention."""

from __future__ import annotations

import math
from dataclasses import replace

from numpy.typing import ArrayLike

from conrod.errors import InputError
from conrod.ir import Array, DType, Value, sizes
from conrod.nn import arguments
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call
from conrod.ops import Attention, Builder, Iota, MatMul
from conrod.runtime.arguments import format_shape


@primitive
def matmul(
    x: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """`x @ w + bias`, where the axes before the last two broadcast, and `bias` has one number for each column."""
    tensors = {"x": arguments.array("x", x, 2), "w": arguments.array("w", w, 2), "bias": bias}
    return Call(_matmul, (), tensors, solver, threads, constants=arguments.constants(constant_weights, "w"))


@primitive
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """`softmax(scale * q @ k.T + mask) @ v`, on tensors laid out as (batch, head, position, feature).

    With fewer heads of keys, each serves a run of consecutive heads of queries. A boolean mask is True for the keys
    that take part. If `causal`, query `i` sees the keys up to `i`. A query that sees no key gives zeros.
    """
    q, k, v = arguments.array("q", q, 4), arguments.array("k", k, 4), arguments.array("v", v, 4)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else arguments.real("scale", scale)
    settings, tensors = (scale, arguments.flag("causal", causal)), {"q": q, "k": k, "v": v, "mask": mask}
    return Call(_attention, settings, tensors, solver, threads, other_kinds={"mask": "b"})


def _matmul(builder: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
    product = builder.apply(MatMul(), x, w)
    if bias is None:
        return product
    arguments.require_shape("bias", bias, w.shape[-1:])
    return builder.call("add", product, bias)


def _attention(
    builder: Builder, scale: float, causal: bool, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    if q.rank != 4:
        raise InputError(f"q must have rank 4, but has shape {format_shape(q.shape)}")
    (batch, heads, queries, features), (groups, keys) = sizes.static(q.shape), sizes.static(k.shape[1:3])
    arguments.require_shape("k", k, (batch, groups, keys, features))
    arguments.require_shape("v", v, (batch, groups, keys, v.shape[-1]))
    if heads != groups and (groups == 0 or heads % groups):
        raise InputError(f"{heads} heads of queries cannot share {groups} heads of keys")
    op = Attention(scale, nan_rows_to_zero=mask is not None)
    if mask is not None:
        scores = (batch, heads, queries, keys)
        if mask.rank > 4 or any(a not in (1, b) for a, b in zip(mask.shape[::-1], scores[::-1], strict=False)):
            raise InputError(f"mask must broadcast to {format_shape(scores)}, but has shape {format_shape(mask.shape)}")
        mask = builder.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
        if mask.dtype == DType.bool:
            mask = builder.call("select", mask, builder.constant(0, q.dtype), -math.inf)
    if causal:
        query, key = builder.reshape(builder.apply(Iota(queries)), (1, 1, queries, 1)), builder.apply(Iota(keys))
        mask = builder.call("select", builder.call("le", key, query), mask or builder.constant(0, q.dtype), -math.inf)
    return builder.apply(
        replace(op, shared_by=heads // groups if groups > 1 else 1), q, k, v, *([mask] if mask else [])
    )
