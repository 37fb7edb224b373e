"""Simplifies padding and pooling."""

from __future__ import annotations

import operator
from dataclasses import replace

from conrod.ir import Value
from conrod.ops import Conv, Pad, Pool, Reduce
from conrod.passes.driver import Rewriter


def remove_empty_pad(rewriter: Rewriter, y: Value) -> Value | None:
    is_empty = isinstance(y.op, Pad) and all(margin == 0 for margin in y.op.before + y.op.after)
    return y.operands[0] if is_empty else None


def absorb_pad(rewriter: Rewriter, y: Value) -> Value | None:
    """Zeros around the image become the window's own padding, where that counts as zeros."""
    op = y.op
    if not isinstance(op, Conv | Pool):
        return None
    x, *filters = y.operands
    pad, window = x.op, op.window
    if not isinstance(pad, Pad) or pad.mode != "constant" or pad.value != 0:
        return None
    if any(margin != 0 for margin in pad.before[:2] + pad.after[:2]):
        return None
    if isinstance(op, Pool):
        if op.kind != "mean" or op.ceil or (window.is_padded and not op.count_padding):
            return None
        op = replace(op, count_padding=True)
    before = tuple(map(operator.add, window.before, pad.before[2:]))
    after = tuple(map(operator.add, window.after, pad.after[2:]))
    return rewriter.apply(replace(op, window=replace(window, before=before, after=after)), x.operands[0], *filters)


def pool_whole_image(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, Pool) or y.op.kind != "mean":
        return None
    (x,), window = y.operands, y.op.window
    if window.is_padded or not window.size == window.spans == x.shape[2:]:
        return None
    return rewriter.apply(Reduce("mean", tuple(range(2, x.rank))), x)


RULES = (remove_empty_pad, absorb_pad, pool_whole_image)
