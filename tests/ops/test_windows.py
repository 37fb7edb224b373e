"""The sliding-window references, against loops over single elements."""

import itertools
import math

import numpy as np
import pytest

from conrod import ops
from conrod.ir import DType, Guards, TensorType

SEEDS = range(25)


def random_window(random):
    """A window of one to three axes, and an image that it fits."""
    rank = random.integers(1, 4)
    size, strides, dilations, before, after = (
        tuple(random.integers(low, high, rank).tolist()) for low, high in ((1, 4), (1, 4), (1, 3), (0, 2), (0, 2))
    )
    window = ops.Window(size, strides, dilations, before, after)
    return window, tuple(span + int(random.integers(3)) for span in window.spans)


def result_of(op, *arrays):
    result = op.reference(arrays)
    assert result.shape == op.infer([TensorType(DType.float64, each.shape) for each in arrays], Guards()).shape
    return result


def reads(window, position):
    """Each tap, with the place in the image that it reads for the output at `position`."""
    for tap in np.ndindex(window.size):
        axes = zip(position, window.strides, tap, window.dilations, window.before, strict=True)
        yield tap, tuple(at * stride + t * dilation - before for at, stride, t, dilation, before in axes)


def is_within(place, lows, highs):
    return all(low <= at < high for at, low, high in zip(place, lows, highs, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    random = np.random.default_rng(seed)
    (window, image), groups = random_window(random), 1 + seed % 2
    x, w = random.normal(size=(2, 3 * groups, *image)), random.normal(size=(2 * groups, 3, *window.size))
    result = result_of(ops.Conv(window, groups), x, w)
    expected = np.zeros_like(result)
    for n, channel, *position in np.ndindex(result.shape):
        for (tap, place), c in itertools.product(reads(window, position), range(3)):
            if is_within(place, [0] * window.rank, image):
                expected[n, channel, *position] += x[n, channel // 2 * 3 + c, *place] * w[channel, c, *tap]
    np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution_is_the_adjoint(seed):
    random = np.random.default_rng(seed)
    (window, image), groups = random_window(random), 1 + seed % 2
    x, w = random.normal(size=(2, 3 * groups, *image)), random.normal(size=(2 * groups, 3, *window.size))
    forward = ops.Conv(window, groups).reference([x, w])
    y = random.normal(size=forward.shape)
    # What the last window leaves unread comes back as negative padding.
    axes = zip(image, y.shape[2:], window.strides, window.spans, window.before, strict=True)
    after = tuple((count - 1) * stride + span - before - size for size, count, stride, span, before in axes)
    back = ops.ConvTranspose(ops.Window(window.size, window.strides, window.dilations, window.before, after), groups)
    assert np.vdot(result_of(back, y, w), x) == pytest.approx(np.vdot(forward, y), abs=1e-10)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "count_padding"), [("max", False), ("mean", False), ("mean", True)])
def test_pooling(seed, kind, count_padding):
    random = np.random.default_rng(seed)
    window, image = random_window(random)
    x = random.normal(size=(1, 1, *image)) - 2
    with np.errstate(invalid="ignore"):
        (result,) = result_of(ops.Pool(kind, window, seed % 2 == 1, count_padding), x)[0]
    for position in np.ndindex(result.shape):
        places = [place for _, place in reads(window, position)]
        seen = [x[0, 0, *place] for place in places if is_within(place, [0] * window.rank, image)]
        padded = [each for each in places if is_within(each, np.negative(window.before), np.add(image, window.after))]
        count = len(padded if count_padding else seen)
        expected = max(seen, default=-math.inf) if kind == "max" else sum(seen) / count if count else math.nan
        assert result[position] == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(("size", "after", "ceil", "count"), [(5, 0, False, 2), (5, 0, True, 3), (4, 1, True, 2)])
def test_a_last_window_may_overhang_but_not_start_in_the_padding(size, after, ceil, count):
    assert ops.Window((2,), (2,), (1,), (0,), (after,)).output_shape((size,), Guards(), ceil=ceil) == (count,)
