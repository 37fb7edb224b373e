import os
import random

import numpy as np
import pytest

from conrod import DeviceError, InputError
from conrod.ir import Guard, sizes
from conrod.plan.plan import ALIGNMENT, Buffer
from tests.runtime import plans

A, B, C = SYMBOLS = [sizes.symbol(name) for name in "abc"]
PORTS = [plans.port(str(symbol), 0, symbol) for symbol in SYMBOLS]  # Empty, so that a size can be vast.
SEEDS = range(500 if os.environ.get("CONROD_TEST_FULL") == "1" else 20)


def recorder(expressions, **parts):
    steps = [plans.step(plans.record, 1, [("output", 0, 8 * n)], [size]) for n, size in enumerate(expressions)]
    return plans.program(plans.plan(PORTS, [plans.port("sizes", len(steps))], steps, **parts))


def run(program, *values):
    return program.run([np.empty((0, value), np.int64) for value in values])[0].tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_size_program_agrees_with_python(seed):
    rng = random.Random(seed)
    expressions = [plans.random_size(rng, SYMBOLS, 4) for _ in range(20)]
    program = recorder(expressions)
    for _ in range(20):
        values = [rng.choice([0, 1, rng.randrange(12)]) for _ in SYMBOLS]
        assert run(program, *values) == list(sizes.evaluate_shape(expressions, dict(zip("abc", values, strict=True))))


@pytest.mark.parametrize(
    ("size", "largest_that_fits"),
    [
        (A * B * C, (2**31 - 1, 2**31 - 1, 2)),
        (A * B * C, (2**21, 2**21, 2**21 - 1)),
        (-4 * A * B * C, (2**20, 2**20, 2**21)),
        (C + (2**63 - 5), (0, 0, 4)),
        (-C - (2**63 - 5), (0, 0, 5)),
        (sizes.floordiv(-C - (2**63 - 5), A - 1), (0, 0, 4)),
    ],
)
def test_overflow_is_found_exactly(size, largest_that_fits):
    program, (a, b, c) = recorder([size]), largest_that_fits
    assert run(program, a, b, c) == [sizes.evaluate(size, {"a": a, "b": b, "c": c})]
    with pytest.raises(DeviceError, match="too large"):
        run(program, a, b, c + 1)


def test_the_first_guard_that_fails_is_named_before_any_size_overflows():
    guards = [Guard(9 - A, "a is {}", (A,), "first"), Guard(9 - B, "b is {}", (B,))]
    program = recorder([A * B * C * C], guards=guards)
    with pytest.raises(InputError, match=r"'a' \[0, 2147483647\].* a is 2147483647 \(at node 'first'\)"):
        run(program, *[2**31 - 1] * 3)
    with pytest.raises(InputError, match="b is 10"):
        run(program, 9, 10, 1)
    assert run(program, 9, 9, 1) == [81]


def test_a_shape_that_failed_fails_again_and_spoils_nothing():
    program = recorder([A * 2], guards=[Guard(9 - A, "too long", ())])
    for _ in range(2):
        assert run(program, 3, 0, 0) == [6]
        for _ in range(2):
            with pytest.raises(InputError):
                run(program, 10, 0, 0)


def test_a_buffer_starts_where_the_last_below_it_ends():
    lengths = [A * ALIGNMENT, 2 * ALIGNMENT, B * ALIGNMENT, ALIGNMENT]
    buffers = list(map(Buffer, lengths, [(), (), (0, 1), (1, 2)]))
    # `record` stores its second argument, which here is an address.
    steps = [plans.step(plans.record, 1, [("output", 0, 8 * n), ("buffer", n, C)]) for n in range(4)]
    program = plans.program(plans.plan(PORTS, [plans.port("addresses", 4)], steps, buffers=buffers))
    for values, starts in [((1, 5, 0), [0, 0, 2, 7]), ((4, 0, 8), [0, 0, 4, 4])]:
        addresses = np.array(run(program, *values)) - values[2]
        assert addresses[0] % ALIGNMENT == 0
        assert ((addresses - addresses[0]) / ALIGNMENT).tolist() == starts


@pytest.mark.parametrize(
    "plan",
    [
        lambda: plans.plan(PORTS, [], [], buffers=[Buffer(A * B * ALIGNMENT, ())]),
        lambda: plans.plan(PORTS, [], [], buffers=[Buffer(2**70, ())]),
        lambda: plans.plan(PORTS, [plans.port("y", A, B)], []),
        lambda: plans.plan(PORTS, [plans.port("y", 0, A, B, C)], []),
        lambda: plans.plan(PORTS, [], [plans.step(plans.record, A * B, [])]),
    ],
    ids=["arena", "constant size", "output", "empty output", "tiles"],
)
def test_what_no_memory_could_hold_is_refused(plan):
    with pytest.raises(DeviceError):
        run(plans.program(plan()), 2**24, 2**24, 2**24)
