"""Tensors that are made from sizes alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conrod.codegen import formulas, lang
from conrod.ir import DType
from conrod.ops import Iota, Sizes
from conrod.solvers.cpu import tiling
from conrod.solvers.interface import Layer, Offer, Schedule, Target
from conrod.solvers.kernel import Kernel, Tensor


def offers(layer: Layer, target: Target) -> Iterator[Offer]:
    if isinstance(layer.op, Iota | Sizes):
        schedule = WriteSizes(layer.op) if isinstance(layer.op, Sizes) else Count()
        yield Offer(schedule, target.estimate(layer.result.elements), lambda _: [])


@dataclass(frozen=True)
class Count(Schedule):
    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        lanes = tiling.lanes_for(kernel.cpu, [output.dtype], output.shape[0])
        for _, spans in tiling.rows(kernel, output.shape, lanes, lanes // 2 + 1):
            for span in spans:
                output.store(span.start, lang.constant(range(lanes), DType.int64) + span.start, span.inside)


@dataclass(frozen=True)
class WriteSizes(Schedule):
    op: Sizes

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        for index, size in zip(np.ndindex(self.op.shape), self.op.elements, strict=True):
            output.at(*index).store(0, kernel.size(size).cast(formulas.working_type(output.dtype)))
