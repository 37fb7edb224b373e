"""Operators whose every element depends on the matching elements of their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conrod.errors import ModelError
from conrod.ir import Array, Formula, Guards, Op, Size, TensorType
from conrod.ops import scalars


@dataclass(frozen=True)
class Pointwise(Op):
    """`formula` on inputs that broadcast as NumPy's do. Input `i` is the formula's operand `i`."""

    formula: Formula

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        for node in self.formula.walk():
            if node.primitive == "operand" and inputs[int(node.value)].dtype != node.dtype:
                raise ModelError(f"operand {node.value} must be {node.dtype}, not {inputs[int(node.value)].dtype}")
        return TensorType(self.formula.dtype, guards.broadcast([each.shape for each in inputs]))

    def reference(self, inputs: Sequence[Array]) -> Array:
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return np.broadcast_to(scalars.evaluate(self.formula, inputs), shape)

    def flops(self, inputs: Sequence[TensorType], result: TensorType) -> Size:
        return result.elements * self.formula.operations


@dataclass(frozen=True)
class Dropout(Op):
    """The identity at inference. It is kept on import so that the model can be trained."""

    ratio: float

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        return inputs[0]

    def reference(self, inputs: Sequence[Array]) -> Array:
        return inputs[0]
