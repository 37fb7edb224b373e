"""A check of the method: an engine raced against itself should draw."""

from dataclasses import dataclass, replace

from rich.console import Group, RenderableType

from benchmarks import speed, tables
from benchmarks.settings import Settings
from conrod.inspect.bench import Progress, Ratio


@dataclass(frozen=True)
class SelfRace:
    subject: str
    ratios: dict[str, Ratio]
    failures: dict[str, str]

    def render(self) -> RenderableType:
        table = tables.table(
            f"{self.subject} against itself (one interval in twenty misses 1 by chance)",
            ["model", "ratio (95% interval)", "holds 1"],
            [[name, tables.ratio(r), "yes" if r.low <= 1 <= r.high else "NO"] for name, r in self.ratios.items()],
        )
        return Group(table, *tables.failures(self.failures))


def measure(settings: Settings, progress: Progress) -> SelfRace:
    result = speed.measure(replace(settings, against=(settings.subject,)), progress)
    ratios = {name: race.comparisons[0].ratio for name, race in result.races.items()}
    return SelfRace(settings.subject, ratios, result.failures)
