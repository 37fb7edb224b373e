"""Index maps. They move no data: the planner folds them into a neighbour's loads and stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conrod.errors import ModelError
from conrod.ir import Array, Guards, Op, Shape, TensorType, sizes
from conrod.ops.checks import require_rank


@dataclass(frozen=True)
class View(Op):
    """An operator whose result is its one input, indexed differently."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        result = _shaped(inputs[0], self.shape, guards)
        guards.equal(inputs[0].elements, result.elements, "a tensor of {} elements cannot be reshaped to hold {}")
        return result

    def reference(self, inputs: Sequence[Array]) -> Array:
        return inputs[0].reshape(sizes.static(self.shape))


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the result is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        (x,) = inputs
        if sorted(self.order) != list(range(x.rank)):
            raise ModelError(f"{list(self.order)} is not a permutation of the axes of {x}")
        return x.with_shape(tuple(x.shape[axis] for axis in self.order))

    def reference(self, inputs: Sequence[Array]) -> Array:
        return inputs[0].transpose(self.order)


@dataclass(frozen=True)
class Slice(View):
    """Element `i` along each axis is the input's `start + i * step`. Its maker keeps it in range."""

    starts: Shape
    shape: Shape
    steps: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        require_rank(inputs[0], len(self.shape), "the sliced tensor")
        return _shaped(inputs[0], self.shape, guards)

    def reference(self, inputs: Sequence[Array]) -> Array:
        starts, shape = sizes.static(self.starts), sizes.static(self.shape)
        onwards = tuple(slice(start, None, step) for start, step in zip(starts, self.steps, strict=True))
        return np.asarray(inputs[0][onwards][tuple(map(slice, shape))])


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        guards.broadcasts_to(inputs[0].shape, self.shape)
        return _shaped(inputs[0], self.shape, guards)

    def reference(self, inputs: Sequence[Array]) -> Array:
        return np.broadcast_to(inputs[0], sizes.static(self.shape))


def _shaped(x: TensorType, shape: Shape, guards: Guards) -> TensorType:
    for size in shape:
        guards.require(size, "an axis cannot have the size {}", size)
    return x.with_shape(shape)
