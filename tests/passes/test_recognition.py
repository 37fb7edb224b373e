import itertools
import math
from functools import reduce

import pytest

from conrod import ops
from conrod.ir import sizes
from tests.passes.support import AWKWARD, Case


def product(case, *factors):
    if not any(hasattr(each, "shape") for each in factors[:2]):
        factors = factors[::-1]
    return reduce(lambda a, b: case.call("mul", a, b), factors)


def cubic(case, x, coefficient=0.044715):
    inner = case.call("add", x, case.call("mul", case.call("pow", x, 3), coefficient))
    return case.call("tanh", case.call("mul", inner, math.sqrt(2 / math.pi)))


def factored_cubic(case, x):
    return case.call("tanh", product(case, x, 0.7978845608, case.call("add", 1, product(case, 0.044715, x, x))))


CURVES = [
    ("gelu", lambda case, x: case.call("erf", case.call("div", x, math.sqrt(2)))),
    ("gelu", lambda case, x: case.call("erf", case.call("mul", 0.70710678, x))),
    ("gelu_tanh", cubic),
    ("gelu_tanh", factored_cubic),
]


@pytest.mark.parametrize(("primitive", "curve"), CURVES)
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_gelu_in_any_order(primitive, curve, order):
    case = Case()
    x = case.call("mul", case.tensor(40), case.tensor(40))
    factors = [x, 0.5, case.call("add", curve(case, x), 1)]
    case.optimised(product(case, *(factors[each] for each in order)))
    assert case.formulas == [f"{primitive}(mul($0, $1))"]


@pytest.mark.parametrize(("primitive", "curve"), CURVES)
def test_gelu_with_the_half_inside_keeps_nan_and_infinities(primitive, curve):
    case = Case()
    x = case.given(AWKWARD)
    case.optimised(case.call("mul", x, case.call("add", 0.5, case.call("mul", curve(case, x), 0.5))))
    assert case.formulas == [f"{primitive}($0)"]


def test_gelu_among_other_factors():
    case = Case()
    x = case.tensor(9)
    case.optimised(product(case, x, case.tensor(9), case.call("add", cubic(case, x), 1), 0.5))
    assert case.formulas == ["mul(gelu_tanh($0), $1)"]


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda case, x: product(case, x, 0.5, case.call("add", cubic(case, x, 0.0447), 1)),
        lambda case, x: product(case, x, 0.5, case.call("add", cubic(case, x), 2)),
        lambda case, x: product(case, x, 0.25, case.call("add", cubic(case, x), 2)),
        lambda case, x: product(case, x, 0.5, case.call("add", cubic(case, case.tensor(9)), 1)),
        lambda case, x: product(case, x, 0.5, case.call("add", case.call("erf", x), 1)),
        lambda case, x: product(case, x, 0.5, case.call("add", case.call("tanh", case.call("mul", x, 0.5**0.5)), 1)),
    ],
)
def test_what_only_resembles_gelu(near_miss):
    case = Case()
    case.optimised(near_miss(case, case.tensor(9)))
    assert "gelu" not in "".join(case.formulas)


def mean_by_sum(case, x, axis):
    return case.call("div", case.reduce("sum", x, axis), x.shape[axis])


def mean_by_dropping_the_axis(case, x, axis):
    kept = case.reduce("sum", x, axis)
    scaled = case.call("mul", case.reshape(kept, x.shape[:axis] + x.shape[axis + 1 :]), 1 / x.shape[axis])
    return case.reshape(scaled, kept.shape)


MEANS = [lambda case, x, axis: case.reduce("mean", x, axis), mean_by_sum, mean_by_dropping_the_axis]
DIVISIONS = [
    lambda case, x, square: case.call("div", x, case.call("sqrt", square)),
    lambda case, x, square: case.call("mul", case.call("div", 1, case.call("sqrt", square)), x),
    lambda case, x, square: case.call("mul", x, case.call("pow", square, -0.5)),
]


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("axis", [1, 2])
def test_layer_and_rms_norm(mean, divide, centered, axis):
    case = Case(n=2)
    x = case.tensor(sizes.symbol("n"), 6, 6)

    def deviation():
        return case.call("sub", x, mean(case, x, axis)) if centered else x

    square = case.call("add", mean(case, case.call("pow", deviation(), 2), axis), 0.25)
    y = case.call("mul", divide(case, deviation(), square), case.weights(6))
    assert case.optimised(y) == ["Normalize", "Pointwise"]
    assert case.graph.nodes[0].op == ops.Normalize((axis,), 0.25, centered)


@pytest.mark.parametrize("is_scale_and_shift", [False, True])
@pytest.mark.parametrize("from_moments", [False, True])
def test_layer_norm_with_the_gain_in_its_scale(is_scale_and_shift, from_moments):
    case = Case()
    x, gain, offset = case.tensor(3, 8), case.weights(8), case.weights(8)
    mean = case.reduce("mean", x, 1)
    deviation = case.call("sub", x, mean)
    if from_moments:
        squares = case.reduce("mean", case.call("mul", x, x), 1)
        variance = case.call("max", 0, case.call("sub", squares, case.call("mul", mean, mean)))
    else:
        variance = case.reduce("mean", case.call("mul", deviation, deviation), 1)
    scale = case.call("mul", case.call("div", 1, case.call("sqrt", case.call("add", variance, 1e-3))), gain)
    if is_scale_and_shift:
        y = case.call("add", case.call("mul", x, scale), case.call("sub", offset, case.call("mul", mean, scale)))
    else:
        y = case.call("add", case.call("mul", deviation, scale), offset)
    assert case.optimised(y) == ["Normalize", "Pointwise"]
    assert case.formulas == ["add(mul($0, $1), $2)"]


@pytest.mark.parametrize(
    "fault", ["cubes", "unbiased", "other tensor", "turned statistic", "epsilon outside", "uncentred result"]
)
def test_what_only_resembles_a_norm(fault):
    case = Case()
    x = case.tensor(5, 5)
    deviation = case.call("sub", x, case.reduce("mean", x, 1))
    powers = case.call("pow", case.call("abs", deviation), 3) if fault == "cubes" else case.call("pow", deviation, 2)
    variance = case.call("div", case.reduce("sum", powers, 1), 4 if fault == "unbiased" else 5)
    root = case.call("sqrt", variance)
    root = case.call("add", root, 0.1) if fault == "epsilon outside" else root
    root = case.reshape(root, (5,)) if fault == "turned statistic" else root
    dividend = {"other tensor": case.tensor(5, 5), "uncentred result": x}.get(fault, deviation)
    assert "Normalize" not in case.optimised(case.call("div", dividend, root))


@pytest.mark.parametrize("turned", [False, True])
def test_a_mean_along_another_axis_is_no_part_of_the_norm(turned):
    case = Case()
    x = case.tensor(5, 5)
    mean = case.reshape(case.reduce("mean", x, 1), (5,)) if turned else case.reduce("mean", x, 0)
    deviation = case.call("sub", x, mean)
    root = case.call("sqrt", case.reduce("mean", case.call("pow", deviation, 2), 1))
    case.optimised(case.call("div", deviation, root))
    assert [node.op.centered for node in case.nodes(ops.Normalize)] == [False]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("peak_axis", "is_softmax"), [(1, True), (0, False), (None, False)])
def test_softmax_from_its_definition(log, peak_axis, is_softmax):
    case = Case()
    x = case.tensor(4, 4)
    shifted = x if peak_axis is None else case.call("sub", x, case.reduce("max", x, peak_axis))
    powers = case.call("exp", shifted)
    total = case.reduce("sum", powers, 1)
    case.optimised(case.call("sub", shifted, case.call("log", total)) if log else case.call("div", powers, total))
    assert ([node.op for node in case.graph.nodes] == [ops.Softmax(1, log)]) == is_softmax
