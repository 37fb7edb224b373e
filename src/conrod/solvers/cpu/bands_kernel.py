"""The kernel of a whole block: other kernels, run one after another on one band of their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Index
from conrod.ir import DType, Shape
from conrod.solvers.interface import Schedule
from conrod.solvers.kernel import Kernel, Tensor
from conrod.solvers.layouts import Layout


class Part(NamedTuple):
    """A box of one of the block's inputs or of its output. It starts at `start + band * step` on the banded axis."""

    tensor: int
    shape: Shape
    start: int = 0
    step: int = 0


class Passing(NamedTuple):
    """What one stage leaves for the next, in scratch memory."""

    layout: Layout
    length: int


class Stage(NamedTuple):
    schedule: Schedule
    inputs: tuple[Part | None, ...]  # None is the result of the stage before.
    output: Part | Passing


class Bands(NamedTuple):
    """Consecutive bands that are alike. Those at the ends differ in their padding or their length."""

    end: int
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Block(Schedule):
    outer_axes: tuple[int, ...]  # A tile has one index on each of these.
    banded_axis: int | None
    kinds: tuple[Bands, ...]
    whole: frozenset[int]  # The inputs that every tile reads whole, such as packed weights.

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        tensors = [*inputs, output]
        *outer, band = kernel.grid(*(output.shape[axis] for axis in self.outer_axes), self.kinds[-1].end)
        # Two places are enough, since a stage reads only the one before it.
        passing = [stage.output for kind in self.kinds for stage in kind.stages if isinstance(stage.output, Passing)]
        places = [kernel.scratch(DType.float32, max(each.length for each in passing)) for _ in passing[:2]]

        def box(part: Part) -> Tensor:
            tensor = tensors[part.tensor]
            if part.tensor % len(tensors) in self.whole:
                return tensor
            added = output.layout.rank - tensor.layout.rank
            origin: dict[int | None, Index] = dict(zip(self.outer_axes, outer, strict=True))
            origin[self.banded_axis] = part.start + band * part.step
            # A symbolic size may turn out to be 1, and then every tile reads index 0.
            is_free = (axis in origin and not isinstance(size, int) for axis, size in enumerate(tensor.shape, added))
            tensor = tensor.broadcast_to(tuple(2 if free else n for free, n in zip(is_free, tensor.shape, strict=True)))
            first = tensor.starting_at(*(origin.get(axis + added, 0) for axis in range(tensor.layout.rank)))
            return first.viewed(Layout(tensor.dtype, part.shape, tensor.layout.strides))

        for number in lang.cases(self._kind_of(band), range(len(self.kinds))):
            result = output
            for position, stage in enumerate(self.kinds[number].stages):
                operands = [box(part) if part else result for part in stage.inputs]
                if isinstance(stage.output, Passing):
                    result = Tensor(kernel, places[position % 2], stage.output.layout)
                else:
                    result = box(stage.output)
                kernel.nest(stage.schedule, operands, result)

    def _kind_of(self, band: Expr) -> Index:
        return sum((band >= kind.end).cast(DType.int64) for kind in self.kinds[:-1])
