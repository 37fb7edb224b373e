"""Removes the operators that differ only in training."""

from __future__ import annotations

import numpy as np

from conrod.ir import DType, Value
from conrod.ops import BatchNorm, Dropout
from conrod.passes.driver import Rewriter


def remove_dropout(rewriter: Rewriter, y: Value) -> Value | None:
    return y.operands[0] if isinstance(y.op, Dropout) else None


def freeze_batch_norm(rewriter: Rewriter, y: Value) -> Value | None:
    if not isinstance(y.op, BatchNorm):
        return None
    call = rewriter.call
    wide = DType.float64 if y.dtype == DType.float64 else DType.float32
    x, *statistics = (rewriter.cast(each, wide) for each in y.operands)
    gain, offset, mean, variance = (rewriter.reshape(each, each.shape + (1,) * (x.rank - 2)) for each in statistics)
    scale = call("div", gain, call("sqrt", call("add", variance, y.op.epsilon)))
    shift = call("sub", offset, call("mul", mean, scale))
    if shift.data is None or not np.isfinite(shift.data).all():
        # With an infinite scale, the shorter form would turn infinities into NaN.
        x, shift = call("sub", x, mean), offset
    # The statistics may have a symbolic length, which must not show in the result's shape.
    return rewriter.broadcast(rewriter.cast(call("add", call("mul", x, scale), shift), y.dtype), y.shape)
