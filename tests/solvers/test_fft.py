"""Every block size and arrangement of lanes that the FFT solver offers, and when it is chosen."""

import numpy as np
import pytest

from conrod import ops
from conrod.hardware import host_cpu
from conrod.planning.fusion import fuse
from conrod.planning.selection import Selector
from conrod.solvers.cpu import SOLVERS, fft
from conrod.solvers.cpu.fft.overlap_save import AcrossBlocks, AcrossChannels, AcrossGroups
from conrod.solvers.interface import Refusal, Target
from tests.codegen.harness import RUNNABLE
from tests.solvers.case import Input, row, sample
from tests.solvers.harness import Candidate, Values, assert_agrees
from tests.solvers.table import window


def conv(name, x, filters, shape, groups=1, *, weights=None, **options):
    w = Input((filters, x[1] // groups, *shape.size), **{"constant": True} | (weights or {}))
    return row(name, ops.Conv(shape, groups), x, w, **options)[0]


def only_layer(case):
    graph, drawn = case.graph()
    (layer,) = fuse(graph)
    return layer, drawn


FREE = {"b": [2, 1, 3], "h": [40, 9, 23], "w": [300, 35, 131]}
CASES = [
    conv("mono", (1, 1, 5000), 1, window((301,), 1, 300)),
    conv("bank", ("b", 2, "w"), 35, window((40,), 1, 7, 30), over=FREE, epilogue="channels"),
    conv("dense", (2, 19, 500), 50, window((65,), 1, 32), epilogue="residual"),
    conv("grouped", (1, 12, 200), 15, window((33,), 1, 0, 50), 3, epilogue="bias"),
    conv("dilated", (1, 20, 333), 20, window((32,), 1, 93, 0, 3), 20, epilogue="rows"),
    conv("wide-padding", (1, 3, 5), 2, window((32,), 1, 70)),
    conv("depthwise-2d", (2, 19, 14, 21), 19, window((13, 15), 1, (6, 7)), 19, epilogue="residual"),
    conv("dense-2d", ("b", 3, "h", "w"), 5, window((7, 6), 1, (5, 0), (1, 4)), over=FREE, epilogue="channels"),
    conv("row-filter", (1, 2, 5, 90), 3, window((1, 32), 1, (0, 9))),
    conv("column-filter", (1, 2, 90, 5), 2, window((32, 1), 1, (9, 0)), 2),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_schedule_is_accurate_and_stays_inside_its_tensors(case):
    layer, drawn = only_layer(case)
    runs = [Values(*each) for each in case.feeds(drawn)]
    for cpu in sample(RUNNABLE, 1, case.name):
        target = Target(cpu, 2, case.bindings[0], thorough=True)
        offers = list(fft.offers(layer, target))
        kinds = [[each for each in offers if type(each.schedule) is kind] for kind in _kinds(offers)]
        for offer in (each for kind in kinds for each in sample(kind, 1, case.name)):
            candidate = Candidate("fft", offer, layer, target, "plain")
            for values in runs:
                actual, expected = candidate.run(values, "end"), values[layer.output]
                assert_agrees(actual, expected, may_spread_nan=True, what=str(candidate))
                assert candidate.run(values, "start").tobytes() == actual.tobytes()
                if np.isfinite(values[layer.inputs[0]]).all():
                    assert np.linalg.norm(actual - expected) <= 1e-6 * np.linalg.norm(expected), str(candidate)


def _kinds(offers):
    return dict.fromkeys(type(offer.schedule) for offer in offers)


def test_the_cases_reach_every_arrangement_of_lanes():
    offers = [
        offer
        for case in CASES
        for offer in fft.offers(only_layer(case)[0], Target(host_cpu(), 2, case.bindings[0], thorough=True))
    ]
    assert set(_kinds(offers)) == {AcrossBlocks, AcrossChannels, AcrossGroups}


@pytest.mark.parametrize(
    ("case", "is_chosen"),
    [
        (conv("long", (1, 1, 48000), 1, window((1024,))), True),
        (conv("dense", (1, 32, 4000), 32, window((128,))), True),
        (conv("wide", (1, 64, 56, 56), 64, window((31, 31), 1, 15), 64), True),
        (conv("narrow", (1, 96, 56, 56), 96, window((7, 7), 1, 3), 96), False),
        (conv("one-output", (1, 32, 128), 32, window((128,))), False),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_it_is_chosen_only_where_it_saves_work(case, is_chosen):
    actions = Selector(SOLVERS, Target(host_cpu(), 2)).select([only_layer(case)[0]])
    assert (actions[-1].solver == "fft") == is_chosen


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (conv("strided", (1, 1, 500), 1, window((64,), 2)), "strided"),
        (conv("short", (1, 1, 500), 1, window((5,))), "too small"),
        (conv("fed", (1, 1, 500), 1, window((64,)), weights={"constant": False}), "not finite constants"),
        (
            conv("infinite", (1, 1, 500), 1, window((64,)), weights={"values": lambda _, n: np.full(n, np.inf)}),
            "not finite constants",
        ),
        (conv("vast", (1, 1, 10**8), 1, window((64,), dilation=10**6)), "too much memory"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_it_says_why_it_does_not_apply(case, reason):
    with pytest.raises(Refusal, match=reason):
        list(fft.offers(only_layer(case)[0], Target(host_cpu())))
