"""Converts an ONNX file for MNN, which reads only its own format."""

import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path

from conrod.errors import ConrodError

# The `mnnconvert` command, like any import of `MNN.tools`, installs a package and reports usage. The extension
# module that it wraps does neither.
_CONVERT = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def convert_for_mnn(model: Path, folder: Path) -> Path:
    """The converted model in `folder`. One that is there already serves, unless the model is newer."""
    converted = folder / f"{model.stem}.{importlib.metadata.version('MNN')}.mnn"
    if converted.exists() and converted.stat().st_mtime_ns > model.stat().st_mtime_ns:
        return converted
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        staged = Path(staging, converted.name).absolute()
        arguments = ["--framework", "ONNX", "--modelFile", str(model.absolute()), "--MNNModel", str(staged)]
        command = [sys.executable, "-P", "-c", _CONVERT, *arguments]
        # It leaves working files in its directory, and its exit status is zero even when it fails.
        run = subprocess.run(command, cwd=staging, capture_output=True, text=True, errors="replace", check=False)
        if run.returncode or not staged.exists():
            last_words = (run.stdout + run.stderr).strip().splitlines()[-5:]
            raise ConrodError("\n".join([f"mnn cannot convert {model.name}.", *last_words]))
        staged.replace(converted)
    return converted
