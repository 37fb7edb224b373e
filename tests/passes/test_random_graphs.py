"""Seeded graphs made of the operators that the rewrites look for, in arrangements that nobody planned."""

import os

import numpy as np
import pytest

from conrod import ops
from conrod.ir import DType, sizes
from tests.passes.support import AWKWARD, LOWEST, Case, window

SEEDS = range(5000 if os.environ.get("CONROD_TEST_FULL") == "1" else 150)


class RandomCase(Case):
    def __init__(self, seed, steps):
        super().__init__(seed, n=1 + seed % 3)
        self.steps = steps
        self.first = sizes.symbol("n", 1) if seed % 2 else self.pick([1, 2, 3])
        self.values = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def grow(self, x):
        self.values.append(x)
        for _ in range(self.random.integers(4, 16)):
            x = self.values[-1] if self.random.random() < 0.8 else self.pick(self.values)
            if (y := self.pick(self.steps)(self, x)) is not None and y.rank <= 5 and self.count(y) <= 2000:
                self.values.append(y)
        return self.values[-1], self.pick(self.values)

    def count(self, x):
        return sizes.evaluate(x.type.elements, self.bindings)

    def static_axis(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size > 0]
        return self.pick(axes) if axes else None

    def partner(self, x):
        """Something that broadcasts to `x`."""
        shape = [self.pick([size, 1]) for size in x.shape][self.random.integers(x.rank + 1) :]
        static = [size if isinstance(size, int) else 1 for size in shape]
        return self.pick(
            [
                lambda: self.pick([each for each in self.values if each.shape == x.shape] or [x]),
                lambda: self.weights(*static),
                lambda: self.broadcast(self.weights(*static), x.shape),
                lambda: self.constant(np.full(static, self.pick([0.0, -0.0, 1, 2, -1, 0.5]), np.float32)),
            ]
        )()


def arithmetic(case, x):
    return case.call(case.pick(["add", "sub", "mul", "max"]), *[x, case.partner(x)][:: case.pick([1, -1])])


def rough_arithmetic(case, x):
    return case.pick(
        [
            lambda: case.call("div", x, case.partner(x)),
            lambda: case.call("pow", x, case.pick([1, 2])),
            lambda: case.call("select", case.call("not", case.call("lt", x, case.partner(x))), x, case.partner(x)),
            lambda: case.cast(
                case.cast(x, case.pick([DType.float64, DType.float16, DType.int32, DType.bool])), x.dtype
            ),
        ]
    )()


def unary(case, x):
    return case.call(case.pick(["neg", "abs", "tanh", "sigmoid"]), x)


def reshape(case, x):
    shape = list(x.shape)
    axis = case.random.integers(x.rank + 1)
    if axis + 1 < x.rank and case.random.random() < 0.5:
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
    elif axis < x.rank and (half := sizes.exact_quotient(shape[axis], 2)) is not None:
        shape[axis : axis + 1] = case.pick([[2, half], [half, 2]])
    else:
        shape.insert(axis, 1)
    return case.apply(ops.Reshape(tuple(shape)), x)


def transpose(case, x):
    return case.apply(ops.Transpose(tuple(case.random.permutation(x.rank).tolist())), x)


def broadcast(case, x):
    return case.apply(ops.Broadcast(tuple(case.pick([1, 2, case.first]) if n == 1 else n for n in x.shape)), x)


def pick_part(case, x):
    if (axis := case.static_axis(x)) is None:
        return None
    size, step = x.shape[axis], case.pick([1, 1, 2, -1])
    taken = range(size)[int(case.random.integers(size)) :: step][: case.pick([0, 1, 1, 2, 2, 9, 9, 9])]
    if not taken or case.random.random() < 0.6:
        return case.narrow(x, axis, taken.start, len(taken), step)
    indices = case.pick([taken[0], list(taken), [each - size for each in taken], [list(taken)] * 2, [-1, 0]])
    return case.apply(ops.Gather(axis), x, case.constant(indices))


def concat(case, x):
    if x.rank == 0:
        return None
    alike = [each for each in case.values if each.shape == x.shape]
    others = [case.pick(alike) for _ in range(case.random.integers(3))]
    return case.apply(ops.Concat(int(case.random.integers(x.rank))), x, *others)


def product(case, x):
    if x.rank < 2 or not isinstance(x.shape[-1], int):
        return None
    width = case.pick([1, 2, 4])
    return case.pick([lambda: case.linear(x, width), lambda: case.matmul(x, case.weights(x.shape[-1], width))])()


def convolution(case, x):
    if x.rank != 4 or not sizes.is_static(x.shape[1:]) or 0 in x.shape:
        return None
    padded = case.apply(ops.Pad((0, 0, 1, 0), (0, 0, 0, 1), value=case.pick([0, 0, 1])), x)
    if case.random.random() < 0.3:
        return case.apply(ops.Pool(case.pick(["max", "mean"]), window(2)), padded)
    statistics = [case.weights(2) for _ in range(3)] + [case.constant(np.array([1, 2], np.float32))]
    return case.apply(ops.BatchNorm(1e-3), case.conv(padded, 2, size=2), *statistics)


def along_an_axis(case, x):
    if (axis := case.static_axis(x)) is None:
        return None
    return case.apply(case.pick([ops.Softmax(axis), ops.Normalize((axis,), 1.0), ops.Reduce("mean", (axis,))]), x)


def attention(case, x):
    if x.rank < 2:
        return None
    q = case.call("tanh", x)
    scores = case.matmul(q, case.transpose(q, (*range(x.rank - 2), x.rank - 1, x.rank - 2)))
    for _ in range(case.random.integers(3)):
        if case.random.random() < 0.5:
            scores = case.call("mul", scores, 0.7)
        else:
            scores = case.call("select", case.call("lt", case.partner(scores), 0.5), scores, LOWEST)
    return case.matmul(case.apply(ops.Softmax(x.rank - 1), scores), x)


VIEWS = [reshape, reshape, transpose, broadcast, pick_part, concat]


@pytest.mark.parametrize("seed", SEEDS)
def test_views_and_arithmetic_keep_every_bit(seed):
    case = RandomCase(seed, [*VIEWS, arithmetic, arithmetic, rough_arithmetic, rough_arithmetic, unary])
    shape = (case.first, 4, 6)
    data = case.normal(shape)
    data.flat[: len(AWKWARD)] = AWKWARD
    case.optimised(*case.grow(case.given(case.random.permuted(data), shape)), exact=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_networks_keep_their_results(seed):
    case = RandomCase(seed, [*VIEWS, *[arithmetic] * 3, unary, product, product, convolution, along_an_axis, attention])
    case.optimised(*case.grow(case.tensor(case.first, 2, 4, 4)), noise=np.finfo(np.float32).eps)
