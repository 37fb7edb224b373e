"""Convolution and its transpose, one pixel at a time.

Vectors run along the output channels of a group or, where each group has only one, along the groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.ir import Formula, Size, sizes
from conrod.ops import Conv, ConvTranspose
from conrod.solvers.cpu import tiling
from conrod.solvers.cpu.general import sums
from conrod.solvers.cpu.taps import reaches
from conrod.solvers.interface import Layer, Offer, Operand, Schedule, Target
from conrod.solvers.kernel import Destination, Kernel, Tensor
from conrod.solvers.layouts import CHANNELS_LAST, Layout, Need


def offer(op: Conv | ConvTranspose, layer: Layer, target: Target) -> Offer:
    x, w = layer.inputs
    schedule = PlainConv(op, layer.epilogue)
    outputs = layer.output.shape[1] // op.groups
    terms = schedule.terms(x.shape[1] // op.groups)
    filters = Need("vectors", 0 if isinstance(op, Conv) or outputs == 1 else 1)
    return Offer(
        schedule,
        sums.cycles(layer, target, op.groups if outputs == 1 else outputs, terms),
        lambda _: [Operand(x), Operand(w, filters), *layer.extra_operands()],
        CHANNELS_LAST,
    )


@dataclass(frozen=True)
class PlainConv(Schedule):
    op: Conv | ConvTranspose
    epilogue: Formula | None

    def terms(self, channels: Size) -> Size:
        """About how many products a result has, with finding a tap counted as one more."""
        window = self.op.window
        skipped = 1 if isinstance(self.op, Conv) else sizes.product(window.strides)
        return sizes.ceildiv(channels * window.taps, skipped) + window.taps

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        x, w, *extras = inputs
        spatial = range(3, 3 + self.op.window.rank)
        w = self._split(w, 0)
        inner, outer = (2, 1) if isinstance(self.op, Conv) else (1, 2)
        channels, by_group = w.shape[inner], w.shape[outer] == 1
        # Every tensor ends with the same two axes, of which the last is the vectors'.
        last = (2, 1) if by_group else (1, 2)
        destination = Destination.of(output, self.epilogue, extras)
        destination = destination.each(lambda each: self._split(each, 1).transposed([0, *spatial, *last]))
        w = w.transposed([*spatial, inner, *((outer, 0) if by_group else (0, outer))])
        x = self._split(x, 1).transposed([0, *spatial, 2, 1])

        shape = destination.output.shape
        lanes = sums.lanes_for(kernel.target, x.dtype, shape[-1])
        cycles = sums.vector_cycles(kernel.cpu, x.dtype, lanes, self.terms(channels))
        for index, spans in tiling.rows(kernel, shape, lanes, cycles):
            batch, *position, group = index
            for span in spans:
                total = sums.zeros(x.dtype, lanes)
                for pixel, filters in self._taps(x.at(batch), w, position):
                    part = sums.zeros(x.dtype, lanes)
                    for channel in lang.loop(kernel.size(channels)):
                        seen = pixel.at(channel).load(*span) if by_group else pixel.at(channel).load(group)
                        weights = filters.at(channel, group).load(*span)
                        part.value = lang.fma(seen, weights, part.value)
                    total.value += part.value
                destination.at(*index).store(span.start, total.value, span.inside)

    def _split(self, tensor: Tensor, axis: int) -> Tensor:
        """With an axis of channels as two: the group, and the channel within it."""
        shape, strides, groups = tensor.shape, tensor.layout.strides, self.op.groups
        size = shape[axis] // groups
        shape = (*shape[:axis], groups, size, *shape[axis + 1 :])
        return tensor.viewed(Layout(tensor.dtype, shape, (*strides[:axis], strides[axis] * size, *strides[axis:])))

    def _taps(self, image: Tensor, w: Tensor, position: list[Expr], axis: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Each pixel of the image that reaches this output, with the weights that it meets."""
        window = self.op.window
        if axis == window.rank:
            yield image, w
        elif isinstance(self.op, Conv):
            reach = reaches(image.kernel, window, position)[axis]
            for tap in lang.loop(*reach.taps_within(0, image.size(0))):
                yield from self._taps(image.at(reach.place(tap)), w.at(tap), position, axis + 1)
        else:
            stride = window.strides[axis]
            for tap in lang.loop(window.size[axis]):
                scaled = position[axis] + image.kernel.size(window.before[axis]) - tap * window.dilations[axis]
                with lang.when((scaled >= 0) & (scaled < image.size(0) * stride) & (scaled % stride).eq(0)):
                    yield from self._taps(image.at(scaled // stride), w.at(tap), position, axis + 1)
