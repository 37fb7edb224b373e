"""What every section of the benchmark is told."""

from dataclasses import dataclass

from benchmarks.models import BenchmarkModel
from conrod.inspect.bench import Workload
from conrod.inspect.inputs import read_inputs

REFERENCE = "onnxruntime"  # The peer that results, memory and start-up are held against.
TOLERANCE = 1e-4  # The most relative L2 error that counts as agreement.


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...]
    exporter: str
    subject: str
    against: tuple[str, ...]
    threads: int
    pairs: int
    fix_shapes: bool

    def workload(self, name: str) -> Workload:
        model = BenchmarkModel(name, self.exporter)
        return Workload(model.path, read_inputs(model.inputs_path), self.threads, self.fix_shapes)
