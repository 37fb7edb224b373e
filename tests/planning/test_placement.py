"""Where values lie: no copy that can be avoided, and every one that cannot."""

import sys

import numpy as np
import pytest

from conrod import ops
from conrod.ir import sizes
from tests.passes.support import window
from tests.planning.support import Planned

N = sizes.symbol("n")


def copies(plan):
    """For graphs whose own pointwise nodes are all epilogues."""
    return sum(step.solver == "pointwise" for step in plan.steps)


def relu(case, x):
    return case.call("max", x, 0)


@pytest.mark.parametrize("batch", [1, N])
def test_a_network_turns_its_image_once_and_keeps_channels_last(batch):
    case = Planned(n=2)
    x = relu(case, case.conv(case.tensor(batch, 16, 12, 12), 32, size=1))
    x = case.apply(ops.Pool("max", window(2, stride=2)), x)
    x = case.call("add", case.conv(relu(case, case.conv(x, 32, padding=1, groups=32)), 32, padding=1), x)
    y = case.linear(case.reshape(case.reduce("mean", x, 2, 3), (batch, 32)), 10)
    assert copies(case.checked(y, also_at=[{"n": 0}, {"n": 3}])) == 1


def test_a_kernel_writes_straight_into_an_output_through_views():
    case = Planned(n=3)
    y = case.call("tanh", case.tensor(N, 4, 256))
    plan = case.checked(case.reshape(case.transpose(y, (1, 0, 2)), (4 * N, 256)), also_at=[{"n": 9}])
    assert (len(plan.steps), plan.buffers) == (1, ())


def test_an_output_is_read_where_it_lies():
    case = Planned()
    hidden = case.linear(case.tensor(5, 8), 16)
    plan = case.checked(hidden, case.linear(hidden, 3))
    assert (len(plan.steps), plan.buffers) == (2, ())


@pytest.mark.parametrize("axis", [0, 1])
def test_kernels_write_straight_into_a_concatenation(axis):
    case = Planned(n=3)
    x = case.tensor(N, 8)
    plan = case.checked(case.apply(ops.Concat(axis), *(case.linear(x, 19) for _ in range(3))), also_at=[{"n": 20}])
    assert (len(plan.steps), plan.buffers) == (3, ())


@pytest.mark.parametrize("optimised", [False, True])
def test_a_dense_block_grows_in_one_buffer(optimised):
    case = Planned()
    x = case.conv(case.tensor(1, 3, 6, 6), 16, size=1)
    for _ in range(4):
        x = case.apply(ops.Concat(1), x, relu(case, case.conv(x, 16, size=1)))
    plan = case.checked(case.reduce("mean", x, 2, 3), optimised=optimised)
    assert (copies(plan), len(plan.buffers)) == (0, 1)


def test_a_part_that_cannot_be_written_in_place_is_copied():
    case = Planned()
    x = case.tensor(4, 6)
    y = case.linear(x, 6)
    parts = y, x, y, case.weights(4, 2), case.narrow(y, 1, 5, 3, -2), case.tensor(4, 0)
    assert copies(case.checked(case.apply(ops.Concat(1), *parts))) == 4


def test_a_value_in_two_concatenations_reaches_both():
    case = Planned()
    a, b = (case.linear(case.tensor(4, 6), 6) for _ in range(2))
    inner = case.apply(ops.Concat(0), a, b)
    case.checked(inner, case.apply(ops.Concat(1), b, a), case.apply(ops.Concat(1), inner, inner), a)


def test_the_parts_of_a_split_are_read_in_place():
    case = Planned()
    x = case.linear(case.tensor(7, 8), 48)
    assert copies(case.checked(*(case.linear(case.narrow(x, 1, start, 16), 5) for start in (0, 16, 32)))) == 0


def test_merged_projections_reach_attention_and_leave_it_without_a_copy():
    case = Planned(n=9)
    x = case.tensor(2, N, 32)
    q, k, v = (case.transpose(case.reshape(case.linear(x, 32), (2, N, 4, 8)), (0, 2, 1, 3)) for _ in range(3))
    mixed = case.transpose(case.apply(ops.Attention(0.3), q, k, v), (0, 2, 1, 3))
    plan = case.checked(case.linear(case.reshape(mixed, (2, N, 32)), 32), optimised=True, also_at=[{"n": 0}, {"n": 70}])
    assert [step.solver for step in plan.steps] == ["matmul", "attention", "matmul"]


def test_outputs_may_be_inputs_constants_views_and_each_other():
    case = Planned(n=3)
    x, w = case.tensor(N, 4), case.weights(2, 4)
    y = case.call("tanh", x)
    views = case.transpose(x, (1, 0)), case.narrow(y, 1, 3, 2, -2), case.reshape(y, (4 * N,))
    spread = case.broadcast(w, (N, 2, 4)), case.reshape(case.transpose(y, (1, 0)), (4 * N,))
    case.checked(x, x, w, w, y, y, *views, *spread, also_at=[{"n": 0}, {"n": 1}, {"n": 40}])


def test_scalars():
    case = Planned()
    x = case.tensor()
    total = case.reshape(case.reduce("sum", case.call("mul", case.tensor(5), x), 0), ())
    case.checked(x, total, case.call("exp", total), case.constant(np.float32(2)), case.broadcast(total, (2, 3)))


@pytest.mark.parametrize("size", [0, N])
@pytest.mark.parametrize("optimised", [False, True])
def test_empty_tensors(size, optimised):
    case = Planned(n=0)
    rows, image = case.tensor(size, 8), case.tensor(size, 8, 5, 5)
    columns = case.transpose(case.linear(rows, 8), (1, 0))
    case.checked(
        case.reshape(columns, (8 * size,)),
        case.call("add", case.matmul(columns, rows), 1),
        case.apply(ops.Concat(0), case.call("tanh", rows), case.tensor(2, 8)),
        case.reduce("sum", columns, 1),
        case.conv(case.conv(image, 8, padding=1), 8, groups=8),
        also_at=[{"n": 3}],
        optimised=optimised,
    )


LINKS = {
    "views": lambda case, x: case.transpose(x, (1, 0)),
    "kernels": lambda case, x: case.call("neg", x),
    "concatenations": lambda case, x: case.apply(ops.Concat(0), x, case.call("neg", case.graph.inputs[0])),
}


def calls_to_plan(link, length):
    """Counting calls, unlike timing them, gives the same figure on a busy machine."""
    case = Planned()
    x = case.call("tanh", case.tensor(2, 3))
    for _ in range(length):
        x = link(case, x)
    count = 0

    def counter(*_):
        nonlocal count
        count += 1

    tracer = sys.gettrace()
    sys.settrace(counter)
    try:
        case.compiled(x)
    finally:
        sys.settrace(tracer)
    return count


@pytest.mark.parametrize("link", LINKS)
def test_a_long_chain_needs_neither_a_deep_stack_nor_quadratic_work(link):
    assert calls_to_plan(LINKS[link], 1100) < 5 * calls_to_plan(LINKS[link], 275)
