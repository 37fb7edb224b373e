"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from functools import partial, reduce

from conrod.errors import ModelError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.operators.common import along, joined, onto, positions, repeated, swapped, with_axis
from conrod.frontends.onnx.operators.known import fixed
from conrod.frontends.onnx.registry import Results, lowers
from conrod.ir import Size, Value, sizes
from conrod.ops import Attention, Builder, Gather, MatMul, Pad, Softmax
from conrod.ops.checks import require_rank, with_size
from conrod.ops.scalars import call


@lowers("Attention")
def attention(
    node: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    key_counts: Value | None = None,
) -> Results:
    build, packed = node.build, q.rank == 3
    q, k, v = _by_head(node, q, "q_num_heads"), _by_head(node, k, "kv_num_heads"), _by_head(node, v, "kv_num_heads")
    new_keys = k.shape[2]
    if past_k is not None and past_v is not None:
        k, v = joined(build, [past_k, k], 2), joined(build, [past_v, v], 2)
    elif past_k is not past_v:
        raise ModelError("past keys and past values must be given together")
    bias = _bias(node, q, k.shape[2], k.shape[2] - new_keys, mask, key_counts)
    heads, shared_heads = fixed((q.shape[1], k.shape[1]), "the number of heads")
    if shared_heads == 0 or heads % shared_heads:
        raise ModelError(f"{heads} heads of queries cannot share {shared_heads} heads of keys")
    keys, values = (x if shared_heads == 1 else repeated(build, x, 1, heads // shared_heads) for x in (k, v))
    scale = node.real("scale") if node.has("scale") else fixed(q.shape[3:], "the size of a head")[0] ** -0.5
    scores = None
    if node.wants(3) or node.real("softcap", 0.0) > 0 or v.dtype != q.dtype:
        y, scores = _step_by_step(node, q, keys, values, bias, scale)
    else:
        # Causality alone leaves every query a key.
        can_exclude_all = mask is not None or key_counts is not None or node.integer("left_window_size", -1) >= 0
        y = build.apply(Attention(scale, can_exclude_all), q, keys, values, *([] if bias is None else [bias]))
    return _packed(build, y) if packed else y, k, v, scores


def _by_head(node: Call, x: Value, count_attribute: str) -> Value:
    """`x` as (batch, head, position, feature)."""
    if x.rank != 3:
        require_rank(x.type, 4, "a tensor of heads")
        return x
    heads = node.integer(count_attribute)
    return swapped(node.build, node.build.reshape(x, (*x.shape[:2], heads, sizes.floordiv(x.shape[2], heads))), 1, 2)


def _packed(build: Builder, x: Value) -> Value:
    batch, heads, length, features = x.shape
    return build.reshape(swapped(build, x, 1, 2), (batch, length, heads * features))


def _bias(node: Call, q: Value, keys: Size, past: Size, mask: Value | None, key_counts: Value | None) -> Value | None:
    """Every kind of masking, as one tensor to add to the scores."""
    build, queries = node.build, q.shape[2]
    key, query = positions(build, keys, 3, 4), positions(build, queries, 2, 4)
    allowed = []
    if key_counts is None:
        query = query if past == 0 else build.call("add", query, build.size_tensor(past))
    else:
        count = along(build, key_counts, 0, 4)
        allowed.append(build.call("lt", key, count))
        query = build.call("add", query, build.call("sub", count, build.size_tensor(queries)))
    if node.flag("is_causal"):
        allowed.append(build.call("le", key, query))
    for side, later, earlier in (("left", query, key), ("right", key, query)):
        if (reach := node.integer(f"{side}_window_size", -1)) >= 0:
            allowed.append(build.call("le", build.call("sub", later, earlier), reach))
    bias = None
    if mask is not None:
        is_boolean = mask.dtype.kind == "b"
        mask = mask if is_boolean else build.cast(mask, q.dtype)
        # From opset 24 on, a mask that is too short excludes the remaining keys.
        if node.opset >= 24 and mask.rank and (shortfall := keys - mask.shape[-1]) != 0:
            none = (0,) * mask.rank
            after = with_size(none, mask.rank - 1, shortfall)
            mask = build.apply(Pad(none, after, value=0 if is_boolean else -math.inf), mask)
        if is_boolean:
            allowed.append(mask)
        else:
            bias = mask
    if not allowed:
        return bias
    kept = build.constant(0, q.dtype) if bias is None else bias
    return build.call("select", reduce(partial(build.call, "and"), allowed), kept, -math.inf)


def _step_by_step(node: Call, q: Value, k: Value, v: Value, bias: Value | None, scale: float) -> tuple[Value, Value]:
    """The result, and the scores at the stage that the node asks for."""
    build, cap = node.build, node.real("softcap", 0.0)
    scores = build.call("mul", build.apply(MatMul(), q, swapped(build, k, 2, 3)), scale)
    capped = (
        build.pointwise(lambda x: call("mul", call("tanh", call("div", x, cap)), cap), scores) if cap > 0 else scores
    )
    masked = onto(build, "add", capped, bias)
    weights = build.apply(Softmax(3), masked)
    if bias is not None:
        weights = build.pointwise(lambda w, bias: call("select", call("eq", bias, -math.inf), 0, w), weights, bias)
    stages = (scores, capped, masked, weights)
    if (stage := node.integer("qk_matmul_output_mode", 0)) not in range(len(stages)):
        raise ModelError(f"qk_matmul_output_mode cannot be {stage}")
    return build.apply(MatMul(), weights, build.cast(v, q.dtype)), stages[stage]


@lowers("RotaryEmbedding")
def rotary_embedding(node: Call, x: Value, cos: Value, sin: Value, position_ids: Value | None = None) -> Value:
    build, heads = node.build, _by_head(node, x, "num_heads")
    width = node.integer("rotary_embedding_dim", 0) or heads.shape[3]
    half, rest = width // 2, heads.shape[3] - width
    node.guards.require(sizes.minimum(rest, 2 * half - width), "{} features cannot be rotated in pairs", width)
    if position_ids is not None:
        cos, sin = (build.apply(Gather(0), table, position_ids) for table in (cos, sin))
    for table in (cos, sin):
        require_rank(table.type, 3, "the angles for each position")
    cos, sin = (with_axis(build, table, 1) for table in (cos, sin))
    interleaved = node.flag("interleaved")
    real = build.narrow(heads, 3, 0, half, 1 + interleaved)
    imaginary = build.narrow(heads, 3, 1 if interleaved else half, half, 1 + interleaved)
    parts = [
        build.call("sub", onto(build, "mul", real, cos), onto(build, "mul", imaginary, sin)),
        build.call("add", onto(build, "mul", real, sin), onto(build, "mul", imaginary, cos)),
    ]
    if interleaved:
        pairs = joined(build, [with_axis(build, part, 4) for part in parts], 4)
        parts = [build.reshape(pairs, (*heads.shape[:3], width))]
    if rest != 0:
        parts.append(build.narrow(heads, 3, width, rest))
    rotated = joined(build, parts, 3)
    return _packed(build, rotated) if x.rank == 3 else rotated
