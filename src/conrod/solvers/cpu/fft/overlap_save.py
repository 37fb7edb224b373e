"""The kernel. The output is cut into blocks, each of which is the unspoilt part of one cyclic correlation.

A thread's tile transforms a few blocks of every input channel into its scratch memory. Then, for a panel of filters at
a time, it sums products over the channels at each frequency, and transforms the sums back.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, NamedTuple

from conrod.codegen import lang
from conrod.codegen.lang import Expr, Index, Pointer
from conrod.ir import DType, Formula, Shape, sizes
from conrod.solvers.cpu.fft.fourier import Complex, Fourier
from conrod.solvers.cpu.registers import F32
from conrod.solvers.interface import Schedule
from conrod.solvers.kernel import Destination, Kernel, Tensor
from conrod.solvers.layouts import Need

_PREFETCHED_FLOATS = 512


class Filters(NamedTuple):
    """Each of `groups` independent sets of filters turns `channels` channels into `results`."""

    groups: int
    channels: int
    results: int


@dataclass(frozen=True)
class OverlapSave(Schedule):
    """A buffer holds one transform in each lane. Subclasses say what the lanes are."""

    need: ClassVar[Need]

    fourier: Fourier
    kept: tuple[int, ...]  # The outputs of a block, along each axis.
    before: Shape
    filters: Filters
    lanes: int
    rows: int  # A tile's buffers for each input. With `columns`, the sums that stay in registers.
    columns: int  # A panel's buffers in each row.
    runs: int  # The parts into which the panels are cut.
    epilogue: Formula | None

    @property
    @abstractmethod
    def channel_lanes(self) -> int:
        """The channels in a buffer. Its other lanes are blocks."""

    @property
    def block_lanes(self) -> int:
        return self.lanes // self.channel_lanes

    @property
    def groups(self) -> int:
        return self.filters.groups

    @property
    def sources(self) -> int:
        """The buffers that a group's input channels fill."""
        return -(-self.filters.channels // self.channel_lanes)

    @property
    def width(self) -> int:
        """The filters in a panel."""
        return self.columns * self.channel_lanes

    @property
    def panels(self) -> int:
        return -(-self.filters.results // self.width)

    @property
    def is_in_place(self) -> bool:
        return self.sources == self.columns == self.panels == 1

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        x, weights, twiddles, *extras = inputs
        results = Destination.of(output, self.epilogue, extras)
        grid = (output.shape[0], *map(sizes.ceildiv, output.shape[2:], self.kept))
        total = sizes.product(grid)
        batches = sizes.ceildiv(total, self.rows * self.block_lanes)
        group, batch, run = kernel.grid(self.groups, batches, self.runs)
        first, end = kernel.share(batch, batches, total)
        spectra = _Buffers(kernel, self, self.sources)
        products = spectra if self.is_in_place else _Buffers(kernel, self, self.columns)

        def each_row() -> Iterator[tuple[Expr, _Blocks]]:
            for row in lang.loop(1 if self.rows == 1 else lang.ceildiv(end - first, self.block_lanes)):
                start = first + row * self.block_lanes
                yield row, _Blocks(kernel, grid, self.kept, start, lang.minimum(end - start, self.block_lanes))

        for row, blocks in each_row():
            for source in lang.loop(self.sources):
                buffer = spectra.at(row, source)
                self._fill(buffer, x, blocks, *self._channels(group, self.filters.channels, source))
                self.fourier.forward(buffer, twiddles.base, self.lanes)
        for panel in lang.loop(*kernel.share(run, self.runs, self.panels), never_empty=True):
            self._multiply(spectra, weights.at(group, panel), products)
            left = -(-self.filters.results // self.channel_lanes) - panel * self.columns
            for row, blocks in each_row():
                for column in lang.loop(lang.minimum(left, self.columns) if self.columns > 1 else 1):
                    buffer = products.at(row, column)
                    self.fourier.inverse(buffer, twiddles.base, self.lanes)
                    channels = self._channels(group, self.filters.results, panel * self.columns + column)
                    self._drain(buffer, results, blocks, *channels)

    def _channels(self, group: Expr, per_group: int, buffer: Expr) -> tuple[Expr, Index | None]:
        """The first of a buffer's channels, and how many are left from there unless that is always enough."""
        within = buffer * self.channel_lanes
        return group * per_group + within, per_group - within if per_group % self.channel_lanes else None

    def _multiply(self, spectra: _Buffers, weights: Tensor, products: _Buffers) -> None:
        """The weights are (frequency, channel, part, filter). Rows beyond the tile's blocks are never read again."""
        places, zero = list(itertools.product(range(self.rows), range(self.columns))), lang.constant(0, F32, self.lanes)
        for frequency in lang.loop(self.fourier.frequencies):
            sums = {place: (lang.Variable(zero), lang.Variable(zero)) for place in places}
            for channel in lang.loop(weights.size(1)):
                panel_row = weights.at(frequency, channel).base
                for line in range(0, 2 * self.width, weights.kernel.cpu.cache_line_bytes // 4):
                    (panel_row + (_PREFETCHED_FLOATS + line)).prefetch()
                factors = [
                    Complex.load(panel_row + column * self.channel_lanes, self.channel_lanes, self.width)
                    for column in range(self.columns)
                ]
                for row in range(self.rows):
                    x = self._spectrum(spectra, row, channel, frequency * 2 * self.lanes)
                    for column, w in enumerate(factors):
                        real, imag = sums[row, column]
                        real.value = lang.fma(-x.imag, w.imag, lang.fma(x.real, w.real, real.value))
                        imag.value = lang.fma(x.imag, w.real, lang.fma(x.real, w.imag, imag.value))
            for place, (real, imag) in sums.items():
                Complex(real.value, imag.value).store(products.at(*place) + frequency * 2 * self.lanes)

    def _spectrum(self, spectra: _Buffers, row: int, channel: Expr, offset: Expr) -> Complex:
        return Complex.load(spectra.at(row, channel) + offset, self.lanes, self.lanes)

    def _source(self, kernel: Kernel, corner: Sequence[Expr], offsets: Sequence[Index]) -> list[Expr]:
        """Where a point of a block lies in the input, along the first axes."""
        return [i - kernel.size(before) + by for i, before, by in zip(corner, self.before, offsets, strict=False)]

    def _vector(self, buffer: Pointer, offsets: Sequence[Expr]) -> Pointer:
        point = lang.as_expr(0)
        for size, offset in zip(self.fourier.shape, offsets, strict=True):
            point = point * size + offset
        return buffer + self.fourier.position(point) * self.lanes

    @abstractmethod
    def _fill(self, buffer: Pointer, x: Tensor, blocks: _Blocks, channel: Expr, count: Index | None) -> None: ...

    @abstractmethod
    def _drain(
        self, buffer: Pointer, results: Destination, blocks: _Blocks, channel: Expr, count: Index | None
    ) -> None: ...


@dataclass(frozen=True)
class AcrossChannels(OverlapSave):
    need = Need("contiguous", 1)

    @property
    def channel_lanes(self) -> int:
        return self.lanes

    def _spectrum(self, spectra: _Buffers, row: int, channel: Expr, offset: Expr) -> Complex:
        place = spectra.at(0, channel // self.lanes) + channel % self.lanes + offset
        return Complex.load(place + row * spectra.row_stride, 1, self.lanes)

    def _fill(self, buffer: Pointer, x: Tensor, blocks: _Blocks, channel: Expr, count: Index | None) -> None:
        image, corner = blocks.at(0)
        pixels = x.innermost(1).at(image)
        for offsets in _loops(self.fourier.shape):
            place, vector = self._source(x.kernel, corner, offsets), self._vector(buffer, offsets)
            for is_inside in lang.either(_is_inside(pixels, place)):
                zeros = lang.constant(0, F32, self.lanes)
                vector.store((pixels.at(*place).base + channel).load(self.lanes, count) if is_inside else zeros)

    def _drain(
        self, buffer: Pointer, results: Destination, blocks: _Blocks, channel: Expr, count: Index | None
    ) -> None:
        image, corner = blocks.at(0)
        pixels = results.innermost(1).at(image)
        extents = [lang.minimum(n, pixels.output.size(axis) - corner[axis]) for axis, n in enumerate(self.kept)]
        for offsets in _loops(extents):
            place = map(Expr.__add__, corner, offsets)
            pixels.at(*place).store(channel, self._vector(buffer, offsets).load(self.lanes), count)


@dataclass(frozen=True)
class AcrossGroups(AcrossChannels):
    """For depthwise filters. A vector of groups counts as one group, whose channels never mix."""

    @property
    def groups(self) -> int:
        return -(-self.filters.groups // self.lanes)

    def _channels(self, group: Expr, per_group: int, buffer: Expr) -> tuple[Expr, Index | None]:
        return super()._channels(lang.as_expr(0), self.filters.groups, group)

    def _spectrum(self, spectra: _Buffers, row: int, channel: Expr, offset: Expr) -> Complex:
        return OverlapSave._spectrum(self, spectra, row, channel, offset)


@dataclass(frozen=True)
class AcrossBlocks(OverlapSave):
    """For few channels. Blocks pass through lines along the last axis, which are transposed a square at a time."""

    need = Need("contiguous")

    @property
    def channel_lanes(self) -> int:
        return 1

    def _fill(self, buffer: Pointer, x: Tensor, blocks: _Blocks, channel: Expr, count: Index | None) -> None:
        *outer, length = self.fourier.shape
        lanes, lines = self.lanes, self._lines(x.kernel)
        for offsets in _loops(outer):
            for lane in lang.loop(blocks.lanes, never_empty=True):
                image, corner = blocks.at(lane)
                plane, (*place, start) = x.at(image, channel), self._source(x.kernel, corner, [*offsets, 0])
                low, high = lang.maximum(-start, 0), lang.minimum(plane.size(-1) - start, length)
                is_inside = _is_inside(plane, place)
                with lang.when(~is_inside | (high - low < length)):
                    for i in lang.loop(0, length, lanes):
                        (lines[0] + lane * self._line_stride + i).store(lang.constant(0, F32, lanes))
                for i in lang.loop(low, lang.select(is_inside, high, 0), lanes):
                    loaded = (plane.at(*place).base + start + i).load(lanes, high - i)
                    (lines[0] + lane * self._line_stride + i).store(loaded)
            for i in lang.loop(0, length, lanes):
                square = self._vector(buffer, [*offsets, i])
                for n, vector in enumerate(lang.transpose([(line + i).load(lanes) for line in lines])):
                    (square + 2 * n * lanes).store(vector)

    def _drain(
        self, buffer: Pointer, results: Destination, blocks: _Blocks, channel: Expr, count: Index | None
    ) -> None:
        *outer, length = self.kept
        lanes, lines = self.lanes, self._lines(results.output.kernel)
        for offsets in _loops(outer):
            for i in lang.loop(0, length, lanes):
                square = self._vector(buffer, [*offsets, i])
                vectors = lang.transpose([(square + 2 * n * lanes).load(lanes) for n in range(lanes)])
                for line, vector in zip(lines, vectors, strict=True):
                    (line + i).store(vector)
            for lane in lang.loop(blocks.lanes, never_empty=True):
                image, (*corner, start) = blocks.at(lane)
                plane, place = results.at(image, channel), list(map(Expr.__add__, corner, offsets))
                high = lang.minimum(plane.output.size(-1) - start, length)
                for i in lang.loop(0, lang.select(_is_inside(plane.output, place), high, 0), lanes):
                    value = (lines[0] + lane * self._line_stride + i).load(lanes)
                    for is_whole in lang.either(high - i >= lanes):
                        plane.at(*place).store(start + i, value, None if is_whole else high - i)

    @property
    def _line_stride(self) -> int:
        """With room for a vector that starts at the line's last element."""
        return self.fourier.shape[-1] + self.lanes

    def _lines(self, kernel: Kernel) -> list[Pointer]:
        first = kernel.scratch(F32, self.lanes * self._line_stride)
        return [first + lane * self._line_stride for lane in range(self.lanes)]


class _Blocks(NamedTuple):
    """The consecutive blocks in one buffer."""

    kernel: Kernel
    grid: Shape
    kept: tuple[int, ...]
    first: Expr
    lanes: Expr

    def at(self, lane: Index) -> tuple[Expr, list[Expr]]:
        """A block's image, and the position of its first output."""
        image, *place = self.kernel.unravel(self.first + lane, self.grid)
        return image, [i * size for i, size in zip(place, self.kept, strict=True)]


class _Buffers:
    """Rows of buffers in scratch memory, spread over the cache's sets."""

    def __init__(self, kernel: Kernel, schedule: OverlapSave, columns: int) -> None:
        self._stride = schedule.fourier.points * schedule.lanes + kernel.cpu.cache_line_bytes // 2
        self.row_stride = columns * self._stride
        self._base = kernel.scratch(F32, schedule.rows * self.row_stride)

    def at(self, row: Index, column: Index) -> Pointer:
        return self._base + column * self._stride + row * self.row_stride


def _loops(extents: Sequence[Index]) -> Iterator[list[Expr]]:
    if not extents:
        yield []
        return
    for outer in _loops(extents[:-1]):
        for i in lang.loop(extents[-1], never_empty=True):
            yield [*outer, i]


def _is_inside(tensor: Tensor, place: Sequence[Expr]) -> Expr:
    tests = (i.cast(DType.uint64) < tensor.size(axis).cast(DType.uint64) for axis, i in enumerate(place))
    return reduce(Expr.__and__, tests, lang.constant(True, DType.bool))
