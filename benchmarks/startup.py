"""The time from process spawn to ResNet-50's first result, with an empty cache and a warm one."""

import statistics
import tempfile
from dataclasses import dataclass

from rich.console import RenderableType

from benchmarks import tables
from benchmarks.settings import REFERENCE, Settings
from conrod.inspect.bench import EngineProcess, Progress, Ratio

MODEL = "resnet50"


@dataclass(frozen=True)
class Starts:
    seconds: float
    reference_seconds: float
    ours_over_reference: Ratio

    def row(self) -> list[str]:
        return [f"{self.seconds:.3f} s", f"{self.reference_seconds:.3f} s", tables.ratio(self.ours_over_reference)]


@dataclass(frozen=True)
class Startup:
    subject: str
    empty_cache: Starts
    warm_cache: Starts

    def render(self) -> RenderableType:
        return tables.table(
            f"From process spawn to {MODEL}'s first result",
            ["cache", self.subject, REFERENCE, "our time over its (95% interval)"],
            [["empty", *self.empty_cache.row()], ["warm", *self.warm_cache.row()]],
        )


def measure(settings: Settings, progress: Progress) -> Startup:
    workload = settings.workload(MODEL)

    def start(engine: str, cache: str) -> float:
        with EngineProcess(engine, workload, environment={"CONROD_CACHE": cache}) as process:
            return process.startup_seconds

    def pair(cache: str, ours_first: bool) -> tuple[float, float]:
        if ours_first:
            return start(settings.subject, cache), start(REFERENCE, cache)
        theirs = start(REFERENCE, cache)
        return start(settings.subject, cache), theirs

    empty, warm = [], []
    for index in range(1 + settings.pairs):
        progress(f"{MODEL}: Start-up", index, 1 + settings.pairs)
        with tempfile.TemporaryDirectory(prefix="conrod-cache-") as cache:
            empty.append(pair(cache, ours_first=index % 2 == 0))
            warm.append(pair(cache, ours_first=index % 2 == 0))
    # The first round only brings the model and both engines' files into memory.
    return Startup(settings.subject, _summarise(empty[1:]), _summarise(warm[1:]))


def _summarise(pairs: list[tuple[float, float]]) -> Starts:
    ours, theirs = zip(*pairs, strict=True)
    return Starts(statistics.median(ours), statistics.median(theirs), Ratio.of(ours, theirs))
