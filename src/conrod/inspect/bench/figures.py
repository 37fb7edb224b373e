"""The statistics that a race reports."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from conrod.errors import InputError


@dataclass(frozen=True)
class Latency:
    """Percentiles of single runs, in seconds."""

    runs: int
    minimum: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        return cls(len(seconds), *map(float, np.percentile(seconds, [0, 50, 90, 99])))


@dataclass(frozen=True)
class Ratio:
    """The median ratio of paired measurements, with a 95% confidence interval for it."""

    median: float
    low: float
    high: float
    pairs: int

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> Self:
        ratios = sorted(above / below for above, below in zip(numerators, denominators, strict=True))
        rank = _interval_rank(len(ratios))
        return cls(statistics.median(ratios), ratios[rank - 1], ratios[-rank], len(ratios))


def _interval_rank(count: int) -> int:
    """The largest k for which the k-th least and k-th greatest values enclose the true median 95% of the time.

    The number of values below the true median is binomial, whatever their distribution, and timings are far from
    normal.
    """
    rank, outcomes_in_tail = 0, 1
    while outcomes_in_tail / 2**count <= 0.025:
        rank += 1
        outcomes_in_tail += math.comb(count, rank)
    if rank == 0:
        raise InputError(f"A 95% interval needs at least 6 pairs, not {count}.")
    return rank


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The L2 norm of the difference over that of `expected`.

    It is infinite, and never NaN, where shapes, strings, NaNs or infinities differ.
    """
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.kind in "OUST" or expected.dtype.kind in "OUST":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    wide = np.complex128 if np.iscomplexobj(actual) or np.iscomplexobj(expected) else np.float64
    actual, expected = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    if np.array_equal(actual, expected):
        return 0.0
    scale = max(np.abs(actual).max(), np.abs(expected).max())  # Keeps the squares within range.
    difference, size = _norm(actual / scale - expected / scale), _norm(expected / scale)
    return difference / size if size else math.inf


def _norm(values: NDArray[Any]) -> float:
    # Not `np.linalg.norm`: it wakes BLAS threads, which then spin beside the engine being timed.
    return math.sqrt(np.square(np.abs(values)).sum())
