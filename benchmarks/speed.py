"""Latency, agreement and peak memory on each model, against the peers."""

import statistics
from dataclasses import dataclass

from rich.console import Group, RenderableType

from benchmarks import tables
from benchmarks.settings import REFERENCE, TOLERANCE, Settings
from conrod.errors import ConrodError
from conrod.inspect.bench import Comparison, Progress, Race, race


@dataclass(frozen=True)
class Speed:
    settings: Settings
    races: dict[str, Race]
    geometric_mean: float | None  # Of the ratios against each model's faster peer.
    failures: dict[str, str]  # Models that did not run, or whose results disagree.

    def render(self) -> RenderableType:
        notes = [f"{name} FAILED: {reason}" for name, reason in self.failures.items()]
        if self.geometric_mean is not None:
            notes.insert(0, f"Geometric mean of {len(self.races)} ratios: {self.geometric_mean:.3f}")
        engines = [self.settings.subject, *self.settings.against]
        times = tables.table(
            "Median latency, and the faster peer's time over ours",
            ["model", *engines, "ratio (95% interval)"],
            [_time_row(name, result) for name, result in self.races.items()],
        )
        checks = tables.table(
            "Agreement, and peak memory with a warm cache",
            ["model", "against", "error", "host ops", "our peak", "its peak"],
            [_check_row(name, result) for name, result in self.races.items()],
        )
        return Group(times, *notes, "", checks)


def measure(settings: Settings, progress: Progress) -> Speed:
    races, failures = {}, {}
    for name in settings.models:
        try:
            races[name] = _race(name, settings, progress)
        except ConrodError as error:
            failures[name] = str(error)
            continue
        reference = _reference(races[name])
        if reference.worst_error > TOLERANCE:
            failures[name] = f"relative error of {reference.worst_error:.1e} against {reference.peer.engine}"
    ratios = [_fastest(result).ratio.median for result in races.values()]
    return Speed(settings, races, statistics.geometric_mean(ratios) if ratios else None, failures)


def _race(name: str, settings: Settings, progress: Progress) -> Race:
    return race(
        settings.workload(name),
        settings.against,
        subject=settings.subject,
        pairs=settings.pairs,
        progress=lambda activity, done, total: progress(f"{name}: {activity}", done, total),
    )


def _fastest(result: Race) -> Comparison:
    assert result.against_fastest, "the benchmark always has a peer"
    return result.against_fastest


def _reference(result: Race) -> Comparison:
    return next((each for each in result.comparisons if each.peer.engine == REFERENCE), result.comparisons[0])


def _time_row(name: str, result: Race) -> list[str]:
    engines = [result.subject, *(comparison.peer for comparison in result.comparisons)]
    times = [tables.milliseconds(engine.latency.p50) for engine in engines]
    return [name, *times, tables.ratio(_fastest(result).ratio)]


def _check_row(name: str, result: Race) -> list[str]:
    reference = _reference(result)
    return [
        name,
        reference.peer.engine,
        f"{reference.worst_error:.1e}",
        ", ".join(result.subject.host_ops) or "none",
        tables.megabytes(result.subject.peak_memory_bytes),
        tables.megabytes(reference.peer.peak_memory_bytes),
    ]
