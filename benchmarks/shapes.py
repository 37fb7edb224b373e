"""What an input shape that MiniLM has not seen costs in time and memory, once its size classes exist."""

import itertools
import random
import statistics
import tempfile
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Group, RenderableType

from benchmarks import tables
from benchmarks.samples import Inputs
from benchmarks.settings import Settings
from conrod.inspect.bench import EngineProcess, Progress

MODEL = "minilm"
LARGEST = (4, 128)  # Batch and length.
WARM_UP_SHAPES = ((1, 1), (1, 16), (1, 128), LARGEST)
NEW_SHAPES = 200
REPEATS = 3
PROCESSES = 3


@dataclass(frozen=True)
class Excess:
    """The seconds by which one run of a shape exceeded the median of its later repeats, over all shapes."""

    median: float
    p95: float
    worst: float

    @classmethod
    def of(cls, seconds: ArrayLike) -> Self:
        return cls(*map(float, np.percentile(seconds, [50, 95, 100])))

    def row(self) -> list[str]:
        return [tables.milliseconds(seconds) for seconds in (self.median, self.p95, self.worst)]


@dataclass(frozen=True)
class NewShapes:
    shapes: int
    first_run: Excess
    second_run: Excess  # Nothing is new by then, so this is the noise in `first_run`.
    memory_growth_bytes: int

    def render(self) -> RenderableType:
        table = tables.table(
            f"Time that a new shape adds to {MODEL}, over repeats of that shape",
            ["", "median", "95th percentile", "worst"],
            [["first run", *self.first_run.row()], ["second run (noise)", *self.second_run.row()]],
        )
        growth = tables.megabytes(self.memory_growth_bytes)
        return Group(table, f"Resident memory grew by {growth} over {self.shapes} new shapes.")


def measure(settings: Settings, progress: Progress) -> NewShapes:
    """What a shape costs, it costs in every fresh process, so the least of several leaves out most of the noise."""
    first, second, growth = zip(*(_measure_once(settings, progress) for _ in range(PROCESSES)), strict=True)
    return NewShapes(NEW_SHAPES, Excess.of(np.min(first, 0)), Excess.of(np.min(second, 0)), max(growth))


def _measure_once(settings: Settings, progress: Progress) -> tuple[list[float], list[float], int]:
    workload = replace(settings.workload(MODEL), fix_shapes=False)

    def inputs(batch: int, length: int) -> Inputs:
        return {name: np.tile(array[:, :length], (batch, 1)) for name, array in workload.inputs.items()}

    first, second = [], []
    with (
        # Code left by an earlier benchmark would hide a shape that has to be compiled.
        tempfile.TemporaryDirectory(prefix="conrod-cache-") as cache,
        EngineProcess(settings.subject, workload, environment={"CONROD_CACHE": cache}) as process,
    ):
        for shape in WARM_UP_SHAPES * 2:
            process.feed(inputs(*shape))
            process.time_once()
        before = process.resident_memory_bytes()
        for index, shape in enumerate(_new_shapes()):
            progress(f"{MODEL}: New shapes", index, NEW_SHAPES)
            process.feed(inputs(*shape))
            times = [process.time_once() for _ in range(2 + REPEATS)]
            settled = statistics.median(times[2:])
            first.append(times[0] - settled)
            second.append(times[1] - settled)
        growth = process.resident_memory_bytes() - before
    return first, second, growth


def _new_shapes() -> list[tuple[int, int]]:
    within = itertools.product(range(1, LARGEST[0] + 1), range(1, LARGEST[1] + 1))
    return random.Random(0).sample([shape for shape in within if shape not in WARM_UP_SHAPES], NEW_SHAPES)
