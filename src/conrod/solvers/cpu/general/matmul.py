"""A matrix product, one piece of one row at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from conrod.codegen import lang
from conrod.ir import Formula
from conrod.solvers.cpu import tiling
from conrod.solvers.cpu.general import sums
from conrod.solvers.interface import Layer, Offer, Operand, Schedule, Target
from conrod.solvers.kernel import Destination, Kernel, Tensor
from conrod.solvers.layouts import Need


def offer(layer: Layer, target: Target) -> Offer:
    a, b = layer.inputs
    return Offer(
        PlainMatMul(layer.epilogue),
        sums.cycles(layer, target, b.shape[-1], a.shape[-1]),
        lambda _: [Operand(a), Operand(b, Need("vectors")), *layer.extra_operands()],
    )


@dataclass(frozen=True)
class PlainMatMul(Schedule):
    epilogue: Formula | None

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        a, b = (each.broadcast_to(output.shape[:-2] + each.shape[-2:]) for each in inputs[:2])
        destination = Destination.of(output, self.epilogue, inputs[2:])
        lanes = sums.lanes_for(kernel.target, a.dtype, output.shape[-1])
        cycles = sums.vector_cycles(kernel.cpu, a.dtype, lanes, a.shape[-1])
        for index, spans in tiling.rows(kernel, output.shape, lanes, cycles):
            row, matrix = a.at(*index), b.at(*index[:-1])
            for span in spans:
                total = sums.zeros(a.dtype, lanes)
                for k in lang.loop(a.size(-1)):
                    total.value = lang.fma(row.load(k), matrix.at(k).load(*span), total.value)
                destination.at(*index).store(span.start, total.value, span.inside)
