"""What one call from Python costs, on a model so small that the call is much of its time."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType

from benchmarks import small_models, speed, tables
from benchmarks.settings import REFERENCE, Settings
from conrod.inspect.bench import Progress, Race, Sampling, race

WIDTHS = (64, 128, 128, 10)
TITLE = f"One call of a {'-'.join(map(str, WIDTHS))} perceptron, from Python"


@dataclass(frozen=True)
class Calls:
    race: Race
    failures: dict[str, str]

    def render(self) -> RenderableType:
        (comparison,) = self.race.comparisons
        engines = [self.race.subject, comparison.peer]
        table = tables.table(
            TITLE,
            [*(engine.engine for engine in engines), "its time over ours (95% interval)"],
            [[*(tables.microseconds(engine.latency.p50) for engine in engines), tables.ratio(comparison.ratio)]],
        )
        return Group(table, *tables.failures(self.failures))


def measure(settings: Settings, progress: Progress) -> Calls:
    with tempfile.TemporaryDirectory(prefix="conrod-calls-") as folder:
        result = race(
            settings.workload_of(*small_models.perceptron(Path(folder), WIDTHS)),
            [REFERENCE],
            subject=settings.subject,
            pairs=settings.pairs,
            sampling=Sampling(calls=1000),
            progress=progress,
        )
    return Calls(result, speed.disagreement("perceptron", result))
