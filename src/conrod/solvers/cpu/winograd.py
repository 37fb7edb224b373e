"""Winograd convolution, for a stride of 1 in one or two dimensions.

The output is cut into patches. A thread's tile takes a block of them through the input transform, one product for each
point of the transform, and the output transform, all within its scratch memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from conrod import ops
from conrod.codegen import formulas, lang
from conrod.codegen.lang import Expr, Index, Pointer
from conrod.hardware import Cpu
from conrod.ir import DType, Formula, Shape, Value, sizes
from conrod.ops.folding import LARGEST_GROWN_CONSTANT
from conrod.solvers.cpu.blocking import Problem, arithmetic_cycles, makespan, overlapped
from conrod.solvers.cpu.convolution import CHANNEL_VECTORS
from conrod.solvers.cpu.product import row_vectors
from conrod.solvers.cpu.registers import F32, Prefetcher, RegisterTile, Sums, packed_panels, register_tiles
from conrod.solvers.cpu.toom_cook import MOST_POINTS, Transform
from conrod.solvers.interface import Layer, Offer, Operand, Schedule, Target, require
from conrod.solvers.kernel import Destination, Kernel, Tensor
from conrod.solvers.layouts import ROW_MAJOR

_FEWEST_CHANNELS = 8
_MOST_POINTS_IN_2D = 6  # With more, the two transforms together lose over three decimal digits.
_TRANSFORM_CYCLES = 5.0  # For one vector at one point, in either transform.


def offers(layer: Layer, target: Target) -> Iterator[Offer]:
    if not isinstance(conv := layer.op, ops.Conv):
        return
    x, w = layer.inputs
    window = conv.window
    require(x.dtype == F32, "the tensors are not float32")
    require(conv.groups == 1 and window.rank <= 2, "it is grouped, or has over two dimensions")
    require(max(window.strides + window.dilations) == 1, "it is strided or dilated")
    most_points = MOST_POINTS if sum(size > 1 for size in window.size) == 1 else _MOST_POINTS_IN_2D
    require(1 < max(window.size) < most_points, "the filter is one pixel, or too large")
    require(min(sizes.static(w.shape[:2])) >= _FEWEST_CHANNELS, "there are too few channels to pay for the transforms")
    require(w.data is not None and bool(np.isfinite(w.data.sum())), "the filters are not finite constants")

    choices = [range(2, most_points - size + 2) if size > 1 else [1] for size in window.size]
    for outputs in itertools.product(*choices):
        transforms = tuple(map(Transform, outputs, window.size))
        work = _Work.of(layer, transforms, target)
        if work.weight_bytes <= LARGEST_GROWN_CONSTANT:
            yield _offer(layer, window, transforms, work, target)


def _offer(layer: Layer, window: ops.Window, transforms: tuple[Transform, ...], work: _Work, target: Target) -> Offer:
    x, w = layer.inputs
    cpu = target.cpu
    tile = min(register_tiles(cpu, work.filters), key=lambda tile: work.cycles(tile, 1, 1, cpu))
    blocks, runs = min(
        work.cuts(tile, target), key=lambda cut: makespan(work.cycles(tile, *cut, cpu), math.prod(cut), target.threads)
    )
    schedule = Winograd(transforms, window.before, tile, -(-work.patches // blocks), runs, layer.epilogue)

    def operands(builder: ops.Builder) -> list[Operand]:
        weights = _transformed_filters(builder, w, transforms, tile.width)
        padding = builder.constant(np.zeros(work.channels, np.float32))
        return [Operand(x, CHANNEL_VECTORS), Operand(weights, ROW_MAJOR), Operand(padding), *layer.extra_operands(1)]

    alone = replace(target, threads=1)
    return Offer(
        schedule, min(work.cycles(tile, *cut, cpu) for cut in work.cuts(tile, alone)), operands, CHANNEL_VECTORS
    )


def _transformed_filters(builder: ops.Builder, w: Value, transforms: Sequence[Transform], width: int) -> Value:
    """As (panel, point, channel, width). The transform is made in float64, and rounded once."""
    assert w.data is not None
    filters, channels = w.data.shape[:2]
    matrix = reduce(np.kron, (each.filter_matrix for each in transforms))
    taps = builder.constant(w.data.reshape(filters, channels, -1).transpose(2, 1, 0))
    panels = builder.transpose(packed_panels(builder, taps, width), (1, 0, 2, 3)).data
    assert panels is not None
    transformed = np.empty((len(panels), len(matrix), channels, width), np.float32)
    for panel, result in zip(panels, transformed, strict=True):  # A panel at a time stays in cache.
        result[...] = np.einsum("pt,tcw->pcw", matrix, panel.astype(np.float64), optimize=True)
    return builder.constant(transformed)


@dataclass(frozen=True)
class _Work:
    """The cost model, at typical sizes."""

    points: int
    patches: int
    channels: int
    filters: int
    pixels: int
    epilogue_instructions: int

    @staticmethod
    def of(layer: Layer, transforms: Sequence[Transform], target: Target) -> _Work:
        images, _, *image = map(target.estimate, layer.output.shape)
        filters, channels = sizes.static(layer.inputs[1].shape[:2])
        patches = images * math.prod(-(-size // each.outputs) for size, each in zip(image, transforms, strict=True))
        epilogue = formulas.instructions(layer.epilogue) if layer.epilogue else 0
        points = math.prod(each.points for each in transforms)
        return _Work(points, patches, channels, filters, images * math.prod(image), epilogue)

    @property
    def weight_bytes(self) -> int:
        return 4 * self.points * self.channels * self.filters

    def cuts(self, tile: RegisterTile, target: Target) -> Iterator[tuple[int, int]]:
        """Blocks of patches, and runs of panels. Each run transforms its block's inputs anew."""
        patch_bytes = 4 * self.points * (self.channels + tile.width)
        most = max(tile.rows, target.cpu.l2_bytes * 3 // 4 // patch_bytes, 16)
        lengths = {most, *range(tile.rows, most, tile.rows)}
        counts = {-(-self.patches // length) for length in lengths}
        counts |= {min(self.patches, -(-count // target.threads) * target.threads) for count in counts}
        return itertools.product(sorted(counts), sorted({1, min(target.threads, -(-self.filters // tile.width))}))

    def cycles(self, tile: RegisterTile, blocks: int, runs: int, cpu: Cpu) -> float:
        block = -(-self.patches // blocks)
        problem = Problem(self.points, block, self.channels, self.filters, 0, True, 0)
        products = arithmetic_cycles(problem, tile, cpu) * self.patches / block
        vectors = self.points * self.patches * (runs * -(-self.channels // cpu.lanes) + -(-self.filters // tile.lanes))
        epilogue = self.pixels * self.filters / tile.lanes * (2 + self.epilogue_instructions / 2)
        working_set = self.weight_bytes + 4 * self.points * block * (self.channels + tile.width)
        rereads = blocks - 1 if working_set > cpu.l2_bytes else 0
        fetching = self.weight_bytes / cpu.memory_bytes_per_cycle * (1 + rereads / 3)
        return overlapped(products, fetching) + vectors * _TRANSFORM_CYCLES / cpu.fma_pipes + epilogue


@dataclass(frozen=True)
class Winograd(Schedule):
    transforms: tuple[Transform, ...]
    before: Shape
    tile: RegisterTile
    block: int  # The most patches in a thread's tile.
    runs: int  # The parts into which the panels are cut.
    epilogue: Formula | None

    @property
    def points(self) -> int:
        return math.prod(each.points for each in self.transforms)

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        x, weights, padding, *extras = inputs
        panels, _, channels, width = sizes.static(weights.shape)
        along = (
            sizes.ceildiv(size, each.outputs) for size, each in zip(output.shape[2:], self.transforms, strict=True)
        )
        grid = (output.shape[0], *along)
        patches = sizes.product(grid)
        blocks = sizes.ceildiv(patches, self.block)
        block, run = kernel.grid(blocks, self.runs)
        first, end = kernel.share(block, blocks, patches)
        results = Destination.of(output, self.epilogue, extras).innermost(1)

        def each_patch() -> Iterator[tuple[Expr, Expr, list[Expr]]]:
            """Its number in the block, its image, and the position of its first output."""
            for patch in lang.loop(first, end, never_empty=True):
                image, *place = kernel.unravel(patch, grid)
                yield patch - first, image, [i * each.outputs for i, each in zip(place, self.transforms, strict=True)]

        sources, products = _Planes(kernel, self, channels), _Planes(kernel, self, width)
        for row, image, corner in each_patch():
            self._transform_inputs(x.innermost(1).at(image), corner, padding.base, sources, row)
        counts = {patches // blocks, -(-patches // blocks)} if isinstance(patches, int) else range(1, self.block + 1)
        for panel in lang.loop(*kernel.share(run, self.runs, panels), never_empty=True):
            self._multiply(sources, weights.at(panel).base, products, end - first, list(counts))
            for row, image, corner in each_patch():
                self._transform_products(products, row, results.at(image), corner, panel * width)

    def _transform_inputs(self, x: Tensor, corner: Sequence[Expr], padding: Pointer, to: _Planes, row: Expr) -> None:
        kernel, channels = x.kernel, to.columns
        # A pixel outside the image is read from a row of zeros, so the loop over the channels has no edge cases.
        addresses = lang.array(DType.int64, self.points)
        for point, offsets in enumerate(itertools.product(*(range(each.points) for each in self.transforms))):
            place = [i - kernel.size(before) + by for i, before, by in zip(corner, self.before, offsets, strict=True)]
            inside = (i.cast(DType.uint64) < x.size(axis).cast(DType.uint64) for axis, i in enumerate(place))
            (addresses + point).store(
                lang.select_pointer(reduce(Expr.__and__, inside), x.at(*place).base, padding).address
            )

        # The last vector overlaps the one before it rather than needing a mask.
        lanes = min(kernel.cpu.lanes, 1 << channels.bit_length() - 1)
        for start in lang.loop(0, channels, lanes):
            channel = lang.minimum(start, channels - lanes) if channels % lanes else start
            _separable(
                [(each.points, each.of_inputs) for each in self.transforms],
                lambda point, at=channel: ((addresses + point).load().as_pointer(F32) + at).load(lanes),
                lambda point, value, at=channel: (to.row(point, row) + at).store(value),
            )

    def _multiply(self, sources: _Planes, panel: Pointer, products: _Planes, rows: Expr, counts: Sequence[int]) -> None:
        """One product a point. `counts` has every value that `rows` can take."""
        tile, channels = self.tile, sources.columns
        row_tiles = lang.ceildiv(rows, tile.rows)
        heights = {
            rounded for n in counts for tiles in [-(-n // tile.rows)] for rounded in (n // tiles, -(-n // tiles))
        }
        unroll = tile.unroll(channels)
        ahead = Prefetcher(
            panel + channels * tile.width, 4 * tile.width * unroll, row_tiles, -(-self.block // tile.rows)
        )
        short, taller = rows // row_tiles, rows % row_tiles
        for point in lang.loop(self.points):
            for row_tile in lang.loop(row_tiles, never_empty=True):
                first = row_tile * short + lang.minimum(row_tile, taller)
                for height in lang.cases(short + (row_tile < taller).cast(DType.int64), sorted(heights, reverse=True)):
                    sums = Sums(replace(tile, rows=height))
                    starts = [sources.row(point, first) + i * sources.row_stride for i in range(height)]
                    sums.multiply(starts, panel + point * channels * tile.width, channels, unroll, ahead)
                    sums.store(products.row(point, first), products.row_stride)

    def _transform_products(
        self, products: _Planes, row: Expr, results: Destination, corner: Sequence[Expr], column: Expr
    ) -> None:
        output, width, lanes = results.output, self.tile.width, self.tile.lanes
        (filters,) = sizes.static(output.shape[-1:])
        outputs = [each.outputs for each in self.transforms]
        patch = lang.array(F32, math.prod(outputs) * width)
        for offset in lang.loop(0, width, lanes):
            _separable(
                [(each.points, each.of_products) for each in self.transforms],
                lambda point, at=offset: (products.row(point, row) + at).load(lanes),
                lambda pixel, value, at=offset: (patch + at + pixel * width).store(value),
            )
        for vectors in row_vectors(self.tile, lang.as_expr(filters), column):
            for pixel, place in _pixels_inside(output, corner, outputs):
                for offset, count in vectors():
                    results.at(*place).store(column + offset, (patch + pixel * width + offset).load(lanes), count)


class _Planes:
    """A matrix in scratch memory for each point, with strides that spread rows and points over the cache's sets."""

    def __init__(self, kernel: Kernel, schedule: Winograd, columns: int) -> None:
        line = kernel.cpu.cache_line_bytes // 4
        lines = -(-columns // line)
        self.columns = columns
        self.row_stride = line * (lines + (lines % 16 == 0))
        self._point_stride = line * (schedule.block * self.row_stride // line | 1)
        self._base = kernel.scratch(F32, schedule.points * self._point_stride)

    def row(self, point: Index, row: Index) -> Pointer:
        return self._base + row * self.row_stride + point * self._point_stride


def _separable(
    axes: Sequence[tuple[int, Callable[[Sequence[Expr]], list[Expr]]]],
    load: Callable[[int], Expr],
    store: Callable[[int, Expr], None],
) -> None:
    """Transforms a grid along each of its one or two axes. Elements are numbered in row-major order."""
    (height, down), (width, across) = [(1, list), *axes][-2:]
    columns = [down([load(y * width + x) for y in range(height)]) for x in range(width)]
    for y, row in enumerate(zip(*columns, strict=True)):
        results = across(row)
        for x, value in enumerate(results):
            store(y * len(results) + x, value)


def _pixels_inside(output: Tensor, corner: Sequence[Expr], patch: Sequence[int]) -> Iterator[tuple[Index, list[Expr]]]:
    """Loops over the part of a patch that lies in the output, giving each pixel's number and position."""
    if not patch:
        yield 0, []
        return
    axis = len(patch) - 1
    fits = sizes.exact_quotient(output.shape[axis], patch[axis]) is not None
    extent = patch[axis] if fits else lang.minimum(patch[axis], output.size(axis) - corner[axis])
    for outer, place in _pixels_inside(output, corner, patch[:axis]):
        for i in lang.loop(extent, never_empty=True):
            yield outer * patch[axis] + i, [*place, corner[axis] + i]
