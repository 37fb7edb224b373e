"""Which schedules Winograd offers to the tuner."""

import numpy as np

from conrod import ops
from conrod.hardware import named_cpu
from conrod.ir import DType
from conrod.planning.fusion import fuse
from conrod.solvers.cpu import winograd
from conrod.solvers.interface import Target
from tests.passes.support import window


def splits_the_patches(channels, side):
    builder = ops.Builder()
    x = builder.input("x", DType.float32, (1, channels, side, side))
    filters = builder.constant(np.ones((channels, channels, 3, 3), np.float32))
    builder.graph.outputs["y"] = builder.apply(ops.Conv(window(3, padding=1)), x, filters)
    offers = winograd.offers(fuse(builder.graph)[0], Target(named_cpu("avx512"), 2, thorough=True))
    patches = lambda schedule: np.prod([-(-side // each.outputs) for each in schedule.transforms])  # noqa: E731
    return {bool(offer.schedule.block < patches(offer.schedule)) for offer in offers}


def test_threads_never_both_stream_filters_that_outweigh_their_arithmetic():
    assert splits_the_patches(512, 7) == {False}
    assert True in splits_the_patches(64, 56)
