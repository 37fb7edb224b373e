"""Puts the simulated driver where cuda-bindings finds it, in this process and in those that it starts."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

_LIBRARY = "libcuda.so.1"
_MARK = "CONROD_TEST_SIMULATES_CUDA"


def is_simulated():
    return _MARK in os.environ


def has_a_driver():
    try:
        return bool(ctypes.CDLL(_LIBRARY))
    except OSError:
        return False


def can_simulate():
    return bool(importlib.util.find_spec("cuda") and shutil.which("cc")) and not has_a_driver()


def install(folder):
    path, source = Path(folder, _LIBRARY), Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}", "-o", path, source], check=True)
    ctypes.CDLL(str(path))  # A library that is loaded already is found by its name.
    for variable, first in (("LD_LIBRARY_PATH", folder), ("PYTHONPATH", Path(__file__).parents[3])):
        os.environ[variable] = os.pathsep.join([str(first), *filter(None, [os.environ.get(variable)])])
    os.environ[_MARK] = "1"
