"""``make demo``: a pretrained model on Conrod and on ONNX Runtime, side by side."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import helper

from benchmarks import samples, small_models, tables
from benchmarks.models import MINILM_FILE, MINILM_REPOSITORY
from benchmarks.settings import REFERENCE
from conrod import system
from conrod.errors import ConrodError
from conrod.inspect.bench import Race, Workload, race
from conrod.inspect.workload import TOLERANCE


def fetch_minilm() -> tuple[Path, samples.Inputs]:
    from huggingface_hub import hf_hub_download

    inputs = samples.token_ids(1, 128)
    inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])
    return Path(hf_hub_download(MINILM_REPOSITORY, MINILM_FILE)), inputs


def build_small_model(folder: Path) -> tuple[Path, samples.Inputs]:
    """Six convolutions with random weights, and a global average."""
    rng = np.random.default_rng(0)
    nodes, weights = [], {}
    value, channels = "image", 3
    for layer, width in enumerate([32, 32, 64, 64, 128, 128]):
        kernel = rng.standard_normal((width, channels, 3, 3)) * np.sqrt(2 / (9 * channels))
        weights[f"weight{layer}"] = kernel.astype(np.float32)
        stride = 1 if width == channels else 2
        nodes += [
            helper.make_node("Conv", [value, f"weight{layer}"], [f"conv{layer}"], pads=[1] * 4, strides=[stride] * 2),
            helper.make_node("Relu", [f"conv{layer}"], [f"relu{layer}"]),
        ]
        value, channels = f"relu{layer}", width
    nodes.append(helper.make_node("GlobalAveragePool", [value], ["features"]))
    inputs = {"image": samples.images()}
    return small_models.save(folder / "small.onnx", nodes, weights, inputs, (1, channels, 1, 1)), inputs


def choose_model(folder: Path) -> tuple[Path, samples.Inputs]:
    print(f"Fetching hf://{MINILM_REPOSITORY}/{MINILM_FILE}", file=sys.stderr)
    try:
        model = fetch_minilm()
    except Exception as error:  # The hub's client raises its HTTP library's errors too, and they share no base.
        print(f"The model hub is out of reach ({type(error).__name__}).")
        print("Using a small convolutional model with random weights instead.")
        return build_small_model(folder)
    print("MiniLM-L6, a pretrained sentence encoder, on 128 tokens.")
    return model


def report(result: Race) -> bool:
    """Print the figures, and say whether the engines agree."""
    (comparison,) = result.comparisons
    print(f"\nfloat32, {result.threads} threads")
    for engine in (result.subject, comparison.peer):
        print(
            f"  {engine.engine:<12}{tables.milliseconds(engine.latency.p50):>10} a run;"
            f" first start {engine.first_startup_seconds:.2f} s, next {engine.startup_seconds:.2f} s;"
            f" peak memory {tables.megabytes(engine.peak_memory_bytes)}"
        )
    agree = comparison.worst_error <= TOLERANCE
    print(f"\n{comparison.peer.engine}'s time over {result.subject.engine}'s: {tables.ratio(comparison.ratio)}")
    print(f"The results {'agree' if agree else 'DISAGREE'}: the relative L2 error is {comparison.worst_error:.1e}.")
    return agree


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="conrod-demo-") as folder:
        path, inputs = choose_model(Path(folder))
        print("Compiling and timing", file=sys.stderr)
        try:
            result = race(Workload(path, inputs, system.default_threads()), [REFERENCE])
        except ConrodError as error:
            print(error, file=sys.stderr)
            return 1
    return 0 if report(result) else 1


if __name__ == "__main__":
    sys.exit(main())
