"""What the table cannot say: errors, and how the streaming kernels cut their work."""

import numpy as np
import pytest

from conrod import ops
from conrod.errors import InputError
from conrod.hardware import host_cpu
from conrod.ir import DType, sizes
from conrod.solvers.interface import Target
from tests.solvers.case import Input, row
from tests.solvers.harness import Values, candidates


def only_candidate(op, *inputs, threads=1, **options):
    case = row("case", op, *inputs, **options)[0]
    graph, drawn = case.graph()
    (candidate,) = candidates(case, graph, Target(host_cpu(), threads, case.bindings[0]))
    return candidate, next(case.feeds(drawn))[1]


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "elements"])
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(DType.int64, 9), (DType.int64, -10), (DType.int64, -(2**63)), (DType.int32, 2**31 - 1), (DType.uint8, 255)],
)
def test_gather_reports_an_index_out_of_range(axis, dtype, bad):
    indices = Input((4,), dtype, values=lambda rng, shape: [0, 8, bad, 1])
    candidate, feeds = only_candidate(ops.Gather(axis), (9, 9), indices)
    with pytest.raises(InputError, match=f"the index {bad} is out of range for an axis of size 9"):
        candidate.run(Values({}, feeds), "end")


def test_gather_does_not_take_a_vast_unsigned_index_for_a_negative_one():
    indices = Input((1,), DType.uint64, values=lambda rng, shape: np.array([2**64 - 1], np.uint64))
    candidate, feeds = only_candidate(ops.Gather(0), (9, 9), indices)
    with pytest.raises(InputError, match="out of range"):
        candidate.run(Values({}, feeds))


def test_gather_checks_each_index_against_its_own_axis():
    five = Input((1,), DType.int64, values=lambda rng, shape: [5])
    candidate, feeds = only_candidate(ops.Gather(0), (9, 4), five, five)
    with pytest.raises(InputError, match="the index 5 is out of range for an axis of size 4"):
        candidate.run(Values({}, feeds))


def test_gather_refuses_every_index_into_an_empty_axis():
    zero = Input((1,), DType.int64, values=lambda rng, shape: [0])
    candidate, feeds = only_candidate(ops.Gather(0), ("n", 4), zero, over={"n": [0]})
    with pytest.raises(InputError, match="of size 0"):
        candidate.run(Values({"n": 0}, feeds), "end")


@pytest.mark.parametrize(
    "op", [ops.Dropout(0), ops.Softmax(1), ops.Reduce("sum", (1,)), ops.Pad((1, 1), (1, 1))], ids=str
)
def test_tiny_steps_are_one_tile_and_large_ones_give_each_thread_as_many(op):
    candidate, _ = only_candidate(op, ("m", 256), threads=3, over={"m": [4]})
    tiny, large = (sizes.evaluate(candidate.written.tiles, {"m": rows}) for rows in (4, 4000))
    assert tiny == 1
    assert large >= 9
    assert large % 3 == 0
