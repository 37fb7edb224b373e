"""What all GPU cost models share. Estimates are in cycles of the whole device."""

from __future__ import annotations

import math

from conrod.hardware import Gpu
from conrod.solvers.gpu.kernel import Schedule, device_of
from conrod.solvers.interface import Layer, Offer, Operand, Target
from conrod.solvers.layouts import ANY, Need

LAUNCH_CYCLES = 3000


def streaming_cycles(gpu: Gpu, nbytes: int) -> float:
    return LAUNCH_CYCLES + nbytes / gpu.memory_bytes_per_cycle / gpu.compute_units


def streaming_offer(schedule: Schedule, layer: Layer, target: Target, need: Need = ANY) -> Offer:
    """For a kernel that takes the layer's own operands, and is bound by moving them."""
    values = (*layer.inputs, *layer.extras)
    moved = schedule.bytes_moved(
        [math.prod(map(target.estimate, x.shape)) * x.dtype.itemsize for x in (*values, layer.output)]
    )
    return Offer(
        schedule, streaming_cycles(device_of(target), target.estimate(moved)), lambda _: [*map(Operand, values)], need
    )
