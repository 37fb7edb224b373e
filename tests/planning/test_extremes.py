"""Sizes far from those of ordinary layers, and far from those that a plan was made for."""

import numpy as np
import pytest

from conrod import ops
from conrod.hardware import host_cpu
from conrod.ir import sizes
from conrod.solvers.cpu import bands
from tests.passes.support import LOWEST
from tests.planning.support import Planned, assert_right, run_both_ways

N, K, M = map(sizes.symbol, "nkm")
MOST_SCRATCH_BYTES = 4 * host_cpu().l2_bytes + (1 << 20)
MOST_KERNEL_TEXT = 1 << 20  # Compilation takes time in proportion.


def check(case, y, also_at=()):
    compilation = case.compiled(y)
    assert compilation.plan.scratch_bytes <= MOST_SCRATCH_BYTES
    assert max(map(len, compilation.kernels.values())) <= MOST_KERNEL_TEXT
    for feeds in (case.feeds, *map(case.feeds_at, also_at)):
        assert_right(run_both_ways(compilation, feeds), ops.interpret(case.graph, feeds))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 100_003, 5), (2, 3, 100_003), (200_003, 2, 3), (1, 1, 1)])
def test_lopsided_products(rows, depth, columns):
    case = Planned()
    check(case, case.linear(case.tensor(rows, depth), columns))


@pytest.mark.parametrize("typical", [(1, 1, 1), (1000, 1, 2048), (2, 5000, 2)])
def test_a_product_of_free_sizes(typical):
    case = Planned(**dict(zip("nkm", typical, strict=True)))
    others = [dict(zip("nkm", each, strict=True)) for each in ((70, 3000, 70), (5, 0, 5), (1, 2, 9000), (3000, 3, 1))]
    check(case, case.matmul(case.tensor(N, K), case.tensor(K, M)), others)


def test_very_many_rows_are_not_listed_one_by_one(monkeypatch):
    listed, span = [], bands._Span
    monkeypatch.setattr(bands, "_Span", lambda *fields: listed.append(None) or span(*fields))
    case = Planned()
    x = case.input("x", case.weights(1).dtype, (300_000, 16))
    case.compiled(case.linear(case.linear(x, 64), 16))
    assert 0 < len(listed) < 100_000


# The input, the filters, the groups, and the window's size, stride, dilation and padding.
CONVOLUTIONS = {
    "huge-filter": ((1, 4, 45, 45), 9, 1, 41, 1, 1, 0),
    "huge-depthwise-filter": ((1, 9, 33, 33), 9, 9, 31, 1, 1, 15),
    "long-filter": ((1, 2, 4200), 3, 1, 4099, 1, 1, 0),
    "long-strided-depthwise-filter": ((1, 5, 3000), 5, 5, 1009, 500, 1, 0),
    "huge-dilation": ((1, 8, 9, 9), 8, 1, 3, 1, 150, 150),
    "huge-depthwise-dilation": ((1, 8, 9, 9), 8, 8, 3, 1, 150, 150),
    "huge-padding": ((1, 8, 2, 2), 8, 1, 3, 1, 1, 120),
    "huge-stride": ((1, 8, 9, 9), 8, 1, 3, 1000, 1, 1),
    "huge-depthwise-stride": ((1, 8, 9, 9), 8, 8, 3, 1000, 1, 1),
    "many-groups": ((1, 6000, 3, 3), 9000, 3000, 3, 1, 1, 1),
    "many-depthwise-channels": ((1, 20_001, 2, 2), 20_001, 20_001, 3, 1, 1, 1),
    "many-channels": ((1, 20_001, 4, 4), 8, 1, 3, 1, 1, 1),
    "one-pixel": ((1, 32, 1, 1), 32, 1, 5, 2, 1, 2),
    "only-padding": ((1, 16, 0, 3), 16, 1, 3, 1, 1, 2),
    "only-depthwise-padding": ((1, 16, 0, 3), 16, 16, 3, 1, 1, 2),
    "no-channels": ((1, 0, 4, 4), 5, 1, 3, 1, 1, 1),
    "volume": ((2, 9, 7, 6, 5), 17, 1, 3, 2, 2, 2),
    "five-axes": ((1, 3, 9, 9, 9, 9, 9), 3, 3, 2, 1, 1, 0),
}


def convolved(case, x, filters, groups, size, stride, dilation, padding):
    window = ops.Window(*((each,) * (x.rank - 2) for each in (size, stride, dilation, padding, padding)))
    return case.apply(ops.Conv(window, groups), x, case.weights(filters, x.shape[1] // groups, *window.size))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_odd_convolutions(name):
    case, (shape, *rest) = Planned(), CONVOLUTIONS[name]
    check(case, convolved(case, case.tensor(*shape), *rest))


@pytest.mark.parametrize("side", [1, 100])
def test_images_far_from_the_typical_size(side):
    case = Planned(n=1, k=side, m=side)
    x = case.conv(case.conv(case.tensor(N, 3, K, M), 16, padding=1), 16, padding=1)
    x = case.conv(case.conv(x, 24, size=1), 24, padding=1, groups=24)
    check(case, x, [{"k": 1, "m": 1}, {"k": 700, "m": 1}, {"k": 2, "m": 700}, {"n": 3, "k": 60, "m": 61}, {"n": 0}])


def test_long_attention():
    case = Planned(n=1, k=1)
    y = case.apply(ops.Attention(0.3), case.tensor(1, 1, N, 8), *(case.tensor(1, 1, K, 8) for _ in range(2)))
    check(case, y, [{"n": 3, "k": 50_001}, {"n": 20_001, "k": 3}, {"n": 1100, "k": 1100}])


@pytest.mark.parametrize("nan_rows_to_zero", [False, True])
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e31, -1e25])
def test_masks_that_hide_whole_blocks_of_keys(hidden, nan_rows_to_zero):
    case, keys = Planned(), 1200
    seen = [slice(0), slice(1), slice(-1, None), slice(600, 601), slice(500), slice(520, None), slice(0, None, 599)]
    mask = np.full((24 + len(seen) + 2, keys), hidden, np.float32)
    for number in range(24):  # Runs of rows that agree, which a register tile may skip together.
        mask[number, seen[2 + number // 8]] = 0
    for row, part in zip(mask[24:], seen, strict=False):
        row[part] = 0
    mask[-2, :600], mask[-1, 600:] = -np.inf, -np.inf
    q, k, v = (case.tensor(1, 1, length, 16) for length in (len(mask), keys, keys))
    check(case, case.apply(ops.Attention(0.3, nan_rows_to_zero), q, k, v, case.given(mask)))


@pytest.mark.parametrize("spoilt", ["keys", "values", "mask"])
def test_a_nan_reaches_the_queries_that_see_it(spoilt):
    """What it does to a query whose mask hides it is left open, but that is NaN or right."""
    case, length, position = Planned(), 600, 550
    q, k, v = (case.tensor(1, 1, length, 16) for _ in range(3))
    mask = case.given(np.triu(np.full((length, length), -np.inf, np.float32), 1))
    compilation = case.compiled(case.apply(ops.Attention(0.3), q, k, v, mask))
    clean = ops.interpret(case.graph, case.feeds)["y0"][0, 0, :position]
    if spoilt == "mask":
        case.feeds[mask.name][position:, position] = np.nan
    else:
        case.feeds[(k if spoilt == "keys" else v).name][0, 0, position] = np.nan
    result = run_both_ways(compilation, case.feeds)[0][0, 0]
    assert np.isnan(result[position:]).all()
    assert_right([np.where(np.isnan(result[:position]), clean, result[:position])], {"hidden": clean})
