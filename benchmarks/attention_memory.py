"""How the memory of one layer of attention grows with its length."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rich.console import Group, RenderableType

import conrod
from benchmarks import small_models, tables
from benchmarks.settings import REFERENCE, Settings
from conrod.inspect.bench import EngineProcess, Progress, Workload, relative_error
from conrod.inspect.workload import TOLERANCE

LENGTHS = (512, 1024, 2048, 4096, 8192)
TITLE = "Memory of one layer of attention, with two heads of 64"


@dataclass(frozen=True)
class Footprint:
    HEADINGS = ("positions", "weights and working memory", "our process's peak", "ONNX Runtime's")

    length: int
    planned_bytes: int
    peak_bytes: int
    reference_peak_bytes: int
    error: float

    def row(self) -> list[str]:
        amounts = (self.planned_bytes, self.peak_bytes, self.reference_peak_bytes)
        return [str(self.length), *map(tables.megabytes, amounts)]


@dataclass(frozen=True)
class AttentionMemory:
    footprints: list[Footprint]
    failures: dict[str, str]

    def render(self) -> RenderableType:
        table = tables.table(TITLE, Footprint.HEADINGS, [footprint.row() for footprint in self.footprints])
        return Group(table, *tables.failures(self.failures))


def measure(settings: Settings, progress: Progress) -> AttentionMemory:
    footprints = []
    with tempfile.TemporaryDirectory(prefix="conrod-attention-") as folder:
        for index, length in enumerate(LENGTHS):
            progress(f"Attention over {length} positions", index, len(LENGTHS))
            footprints.append(_footprint(length, settings.workload_of(*small_models.attention(Path(folder), length))))
    failures = {
        f"{each.length} positions": f"relative error of {each.error:.1e} against {REFERENCE}"
        for each in footprints
        if each.error > TOLERANCE
    }
    return AttentionMemory(footprints, failures)


def _footprint(length: int, workload: Workload) -> Footprint:
    with conrod.compile(workload.model, threads=workload.threads, tuning=workload.tuning) as model:
        model.run(workload.inputs)
        planned = model.info.memory_bytes
    # That has filled the cache, so our peak is not the compiler's.
    with EngineProcess("conrod", workload) as ours, EngineProcess(REFERENCE, workload) as theirs:
        peaks = ours.peak_memory_bytes(), theirs.peak_memory_bytes()
        return Footprint(length, planned, *peaks, relative_error(ours.outputs()["y"], theirs.outputs()["y"]))
