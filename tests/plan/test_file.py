import random

import pytest

from conrod import ModelError
from conrod.ir import DType, Guard, sizes
from conrod.plan import file
from conrod.plan.plan import Buffer
from tests.runtime import plans


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_comes_back_as_it_was(seed):
    rng, symbols = random.Random(seed), [sizes.symbol("a", 1, 77), sizes.symbol('"\\ {é} \udc80')]

    def size():
        return plans.random_size(rng, symbols, 4)

    plan = plans.plan(
        [plans.port("x\0\n", *symbols, 3, dtype=DType.bfloat16)],
        [plans.port("y", size(), size()), plans.port("scalar")],
        [plans.step(plans.record, size(), [("buffer", 1, size()), ("output", 0)], [size(), 2**70]) for _ in range(5)],
        guards=[Guard(size(), "{} is wrong", (size(),), "node")],
        buffers=[Buffer(size(), ()), Buffer(64, (0,))],
        constant_bytes=[0, 12],
    )
    document, (code,) = file.unpack(file.pack(file.describe_plan(plan), [plan.image.code]))
    assert file.read_plan(document, code) == plan


def test_a_file_cut_anywhere_is_refused():
    whole = file.pack({"a": 1}, [b"abc", b"", b"de"])
    assert file.unpack(whole) == ({"a": 1}, [b"abc", b"", b"de"])
    for damaged in [*(whole[:length] for length in range(len(whole))), whole + b"f", b"X" + whole[1:]]:
        with pytest.raises(ModelError):
            file.unpack(damaged)
