"""Where the benchmark models live, and ``python -m benchmarks.models`` to build them."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import samples

NAMES = ("resnet18", "resnet50", "mobilenetv2", "minilm", "distilbert", "vit", "distilgpt2")
EXPORTERS = ("default", "legacy")
FOLDER = Path(__file__).parent / "models"

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MINILM_FILE = "onnx/model.onnx"


@dataclass(frozen=True)
class BenchmarkModel:
    name: str
    exporter: str = "default"

    @property
    def is_published(self) -> bool:
        """Whether the ONNX file is used as its publisher made it, whatever the exporter."""
        return self.name == "minilm"

    @property
    def path(self) -> Path:
        legacy = self.exporter == "legacy" and not self.is_published
        return FOLDER / f"{self.name}{'.legacy' if legacy else ''}.onnx"

    @property
    def inputs_path(self) -> Path:
        return FOLDER / f"{self.name}.npz"

    @property
    def is_built(self) -> bool:
        return self.path.exists() and self.inputs_path.exists()


def build_missing(names: Sequence[str], exporter: str) -> None:
    """Build in another process, so that PyTorch's threads and memory are gone before anything is timed."""
    missing = [name for name in names if not BenchmarkModel(name, exporter).is_built]
    if missing:
        command = [sys.executable, "-m", "benchmarks.models", "--exporter", exporter, *missing]
        subprocess.run(command, cwd=FOLDER.parent.parent, stdout=sys.stderr, check=True)


def build(model: BenchmarkModel) -> None:
    FOLDER.mkdir(exist_ok=True)
    # Files move into place only when whole, so an interrupted build is not mistaken for a model.
    with tempfile.TemporaryDirectory(dir=FOLDER) as staging:
        staged = Path(staging, model.path.name)
        inputs = _copy_minilm(staged) if model.is_published else _export(model, staged)
        np.savez(model.inputs_path, allow_pickle=False, **inputs)
        staged.replace(model.path)


def _copy_minilm(path: Path) -> samples.Inputs:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(MINILM_REPOSITORY, MINILM_FILE), path)
    inputs = samples.text(MINILM_REPOSITORY, tokens=128)
    return {**inputs, "token_type_ids": np.zeros_like(inputs["input_ids"])}


def _export(model: BenchmarkModel, path: Path) -> samples.Inputs:
    from benchmarks import networks  # Imports PyTorch, which only building needs.

    network = networks.BY_NAME[model.name]()
    network.export(path, legacy=model.exporter == "legacy")
    return network.inputs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description="Build the benchmark models.")
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--exporter", choices=EXPORTERS, default="default", help="legacy is the TorchScript exporter")
    parser.add_argument("--force", action="store_true", help="build models that exist again")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"unknown model {unknown[0]!r}; choose from {', '.join(NAMES)}")
    for name in options.names or NAMES:
        model = BenchmarkModel(name, options.exporter)
        if options.force or not model.is_built:
            print(f"Building {model.path.name}", file=sys.stderr)
            build(model)


if __name__ == "__main__":
    main()
