import numpy as np
import pytest

from conrod import ops
from conrod.ir import DType, sizes
from tests.passes.support import AWKWARD, Case


@pytest.mark.parametrize(
    ("primitive", "number", "formulas"),
    [
        ("mul", 1, []),
        ("div", 1, []),
        ("pow", 1, []),
        ("add", -0.0, []),
        ("sub", 0.0, []),
        ("max", -np.inf, []),
        ("min", np.inf, []),
        ("pow", 2, ["mul($0, $0)"]),
        ("pow", -1, ["div(1, $0)"]),
        ("div", -8, ["mul($0, -0.125)"]),
        ("add", 0.0, ["add($0, 0)"]),
        ("sub", -0.0, ["sub($0, -0)"]),
        ("mul", 0, ["mul($0, 0)"]),
        ("max", np.inf, ["max($0, inf)"]),
        ("div", 3, ["div($0, 3)"]),
        ("div", 0, ["div($0, 0)"]),
        ("div", 2.0**127, ["div($0, 1.70141183e+38)"]),
        ("pow", 0.5, ["pow($0, 0.5)"]),
    ],
)
def test_only_exact_identities_apply(primitive, number, formulas):
    case = Case()
    case.optimised(case.call(primitive, case.given(AWKWARD), number), exact=True)
    assert case.formulas == formulas


@pytest.mark.parametrize(("primitive", "number"), [("div", 1), ("sub", 0), ("pow", 2)])
def test_the_order_of_arguments_counts(primitive, number):
    case = Case()
    case.optimised(case.call(primitive, number, case.given(AWKWARD)), exact=True)
    assert case.formulas == [f"{primitive}({number}, $0)"]


@pytest.mark.parametrize(("primitive", "number"), [("div", 4), ("pow", -1)])
def test_integers_are_not_treated_as_floats(primitive, number):
    case = Case()
    case.optimised(case.call(primitive, case.given(np.arange(-9, 9)), number))
    assert case.formulas == [f"{primitive}($0, {number})"]


@pytest.mark.parametrize(
    ("exponent", "formula"),
    [(0.5, "sqrt(abs($0))"), (-0.5, "div(1, sqrt(abs($0)))"), (3, "t0 = abs($0); mul(mul(t0, t0), t0)")],
)
def test_powers_of_what_cannot_be_negative(exponent, formula):
    case = Case()
    case.optimised(case.call("pow", case.call("abs", case.given(AWKWARD)), exponent))
    assert case.formulas == [formula]


@pytest.mark.parametrize(
    ("dtype", "through", "is_lossless"),
    [
        ("float32", "float64", True),
        ("float16", "float32", True),
        ("int16", "float32", True),
        ("int8", "uint8", True),
        ("bool", "int64", True),
        ("float32", "float16", False),
        ("float16", "bfloat16", False),
        ("float32", "int64", False),
        ("int32", "float32", False),
        ("int64", "float64", False),
        ("int32", "int16", False),
        ("int8", "bool", False),
    ],
)
def test_only_lossless_pairs_of_casts_vanish(dtype, through, is_lossless):
    case = Case()
    x = case.given(np.array([-128, 0, 1, 127, 0.3]).astype(dtype))
    assert case.optimised(case.cast(case.cast(x, DType[through]), x.dtype)) == ([] if is_lossless else ["Pointwise"])


@pytest.mark.parametrize("truth", [False, True])
def test_a_constant_condition_selects_but_keeps_the_shape(truth):
    case = Case()
    small, large = case.tensor(3), case.tensor(2, 3)
    y = case.call("select", case.constant(np.full((2, 3), truth)), small, large)
    assert case.optimised(y) == (["Broadcast"] if truth else [])


@pytest.mark.parametrize("primitive", ["and", "or"])
@pytest.mark.parametrize("truth", [False, True])
def test_logic_with_a_constant_is_decided(primitive, truth):
    case = Case()
    assert case.optimised(case.call(primitive, case.flags(8), case.constant(truth))) == []


def test_a_negated_condition_swaps_the_choices():
    case = Case()
    case.optimised(case.call("select", case.call("not", case.flags(8)), case.tensor(8), 2))
    assert case.formulas == ["select($0, 2, $1)"]


@pytest.mark.parametrize(("offset", "operators"), [(0, ["Broadcast"]), (-2, ["Iota", "Pointwise"])])
def test_a_range_is_never_negative(offset, operators):
    case = Case(n=5)
    positions = case.call("add", case.apply(ops.Iota(case.tensor(sizes.symbol("n")).shape[0])), offset)
    assert case.optimised(case.call("le", 0, positions)) == operators
