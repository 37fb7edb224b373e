"""Measures Conrod beside other engines, each in a process of its own."""

from conrod.inspect.bench.figures import Latency, Ratio, relative_error
from conrod.inspect.bench.process import EngineProcess, Sampling, Workload
from conrod.inspect.bench.racing import MIN_PAIRS, Comparison, EngineResult, Progress, Race, race
from conrod.inspect.bench.worker import ENGINES

__all__ = [
    "ENGINES",
    "MIN_PAIRS",
    "Comparison",
    "EngineProcess",
    "EngineResult",
    "Latency",
    "Progress",
    "Race",
    "Ratio",
    "Sampling",
    "Workload",
    "race",
    "relative_error",
]
