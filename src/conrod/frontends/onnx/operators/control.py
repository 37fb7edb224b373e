"""Operators that only pass values on."""

from __future__ import annotations

from collections.abc import Sequence

from conrod.errors import UnsupportedError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.operators.known import fixed, known_number, known_size
from conrod.frontends.onnx.registry import Results, lowers
from conrod.ir import Value
from conrod.ops import Dropout


@lowers("Identity")
def identity(node: Call, x: Value) -> Value:
    return x


@lowers("If")
def branch(node: Call, condition: Value) -> Sequence[Value]:
    (taken,) = fixed([known_size(condition, "the condition")], "the condition")
    return node.inline(node.body("then_branch" if taken else "else_branch"))


@lowers("Dropout")
def dropout(node: Call, x: Value, ratio: Value | None = None, training: Value | None = None) -> Results:
    is_training = training is not None and known_number(training, "the training mode")
    if ratio is not None and (ratio.data is not None or is_training):
        dropped = known_number(ratio, "the ratio")
    else:
        dropped = node.real("ratio", 0.5)
    if is_training and dropped:
        raise UnsupportedError("dropout in training mode is not supported; export the model in evaluation mode")
    kept = node.build.constant(True) if node.opset >= 10 else node.build.constant(1, x.dtype)
    return node.build.apply(Dropout(dropped), x), node.build.broadcast(kept, x.shape) if node.wants(1) else None
