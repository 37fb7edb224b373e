"""Seeded whole graphs, from the passes to machine code."""

from dataclasses import replace

import numpy as np
import pytest

from conrod import ops
from conrod.api.direct import run_compilation
from conrod.ir import sizes
from conrod.planning import plan_graph
from conrod.solvers.interface import Target
from tests.codegen.harness import FULL, RUNNABLE
from tests.passes import test_random_graphs as steps
from tests.passes.support import LOWEST
from tests.planning.support import Planned, assert_right, assert_same_bits, run_both_ways

SEEDS = range(1000 if FULL else 8)
WIDTHS = (1, 3, 8, 16, 19, 40)


class RandomGraph(Planned, steps.RandomCase):
    """Odd seeds have free sizes."""

    def __init__(self, seed, kinds):
        super().__init__(seed, kinds)
        self.seed = seed

    def size(self, name, choices):
        self.bindings[name] = self.pick(choices)
        return sizes.symbol(name, 1) if self.seed % 2 and self.random.random() < 0.5 else self.bindings[name]

    def count(self, x):
        return super().count(x) // 20

    def check(self, x):
        self.values.append(x)
        outputs = self.grow(x)
        cpu = self.pick(RUNNABLE)
        cpu = self.pick([cpu, replace(cpu, l2_bytes=32 << 10, l3_bytes=64 << 10)])  # Then bands pay.
        self.graph.outputs = {f"y{position}": value for position, value in enumerate(outputs)}
        other = self.feeds_at({"n": 5, "h": 6, "w": 13, "one": 1})
        wanted = [(feeds, ops.interpret(self.graph, feeds)) for feeds in (self.feeds, other)[: 1 + self.seed % 2]]

        first = self.compiled(*outputs, cpu=cpu, threads=2, optimised=self.seed % 3 > 0)
        threads = self.pick([1, 3])
        second = plan_graph(self.graph, Target(cpu, threads, self.bindings))
        for feeds, expected in wanted:
            results = run_both_ways(first, feeds)
            assert_right(results, expected)
            assert_same_bits(run_compilation(second, list(feeds.values()), threads=threads), results)


def free_broadcast(case, x):
    """With an input whose size is that of `x` in one run, and 1 in the other."""
    if case.seed % 2 == 0 or "one" in case.bindings or x.rank == 0 or not isinstance(x.shape[0], int):
        return None
    if x.shape[0] < 2 or not sizes.is_static(x.shape):
        return None
    case.bindings["one"] = x.shape[0]
    return case.call("mul", x, case.tensor(sizes.symbol("one"), *x.shape[1:]))


def product(case, x):
    if x.rank < 2:
        return None
    if isinstance(x.shape[-1], int) and case.random.random() < 0.8:
        return case.linear(x, case.pick(WIDTHS))
    return case.matmul(x, case.transpose(case.call("tanh", x), (*range(x.rank - 2), x.rank - 1, x.rank - 2)))


def _window(case, x, sides):
    """It is padded so that it fits at any size."""
    rank = x.rank - 2
    size, strides, dilations = (
        tuple(case.pick([each, each, each, case.pick(choices)]) for _ in range(rank))
        for choices in (sides, (1, 1, 2), (1, 1, 1, 1, 2))
        for each in [case.pick(choices)]
    )
    reach = [(n - 1) * dilation for n, dilation in zip(size, dilations, strict=True)]
    return ops.Window(size, strides, dilations, tuple(n // 2 for n in reach), tuple(n - n // 2 for n in reach))


def _is_image(x):
    return x.rank in (3, 4) and isinstance(x.shape[1], int) and 0 not in x.shape


def convolution(case, x):
    if not _is_image(x):
        return None
    channels = x.shape[1]
    groups = case.pick([1, 1, 1, channels, 2 - channels % 2])
    filters = channels if groups == channels > 1 else groups * case.pick(WIDTHS)
    window = _window(case, x, (1, 1, 1, 3, 3, 2, 5))
    y = case.apply(ops.Conv(window, groups), x, case.weights(filters, channels // groups, *window.size))
    return case.pick([y, case.call("max", case.call("add", y, case.weights(filters, *[1] * window.rank)), -0.5)])


def pooling(case, x):
    if not _is_image(x):
        return None
    window = replace(_window(case, x, (2, 3)), dilations=(1,) * (x.rank - 2))
    if any(after >= size for after, size in zip(window.after, window.size, strict=True)):
        return None
    return case.apply(ops.Pool(case.pick(["max", "mean"]), window, count_padding=case.pick([False, True])), x)


def attention(case, x):
    if x.rank != 4 or 0 in x.shape:
        return None
    q, keys = case.call("tanh", x), x.shape[2]
    masks = [case.constant(np.triu(np.full((keys, keys), LOWEST, np.float32), 1))] if isinstance(keys, int) else []
    return case.apply(ops.Attention(0.3), q, q, x, *masks[: case.pick([0, 1])])


COMMON = [steps.arithmetic, steps.arithmetic, steps.unary, steps.along_an_axis, steps.concat, free_broadcast]


@pytest.mark.parametrize("seed", SEEDS)
def test_views_and_arithmetic(seed):
    case = RandomGraph(seed, [*steps.VIEWS, *steps.VIEWS, *COMMON])
    case.check(case.tensor(case.first, case.pick([1, 4, 6]), case.size("w", [2, 6, 256])))


@pytest.mark.parametrize("seed", SEEDS)
def test_image_networks(seed):
    case = RandomGraph(seed, [*[convolution] * 8, pooling, pooling, steps.pick_part, steps.transpose, *COMMON])
    case.check(case.tensor(case.first, case.pick(WIDTHS), case.size("h", [1, 7, 24]), case.size("w", [1, 8, 17])))


@pytest.mark.parametrize("seed", SEEDS)
def test_sequence_networks(seed):
    case = RandomGraph(seed, [*[product] * 5, attention, attention, *steps.VIEWS, *COMMON])
    case.check(case.tensor(case.first, case.pick([1, 2]), case.size("h", [1, 13, 150]), case.pick(WIDTHS)))
