"""The devices that tests run on: those that have a driver, which for CUDA may be simulated, and emulated ones."""

import functools
import os
from dataclasses import replace

import numpy as np
import pytest

from conrod import DeviceError
from conrod.devices import Device
from conrod.devices.registry import open_device
from conrod.hardware import named_gpu
from tests.gpu.ptx import installing
from tests.gpu.ptx.machine import Module, Shape
from tests.gpu.ptx.memory import GlobalMemory

EMULATED = ("sm_75", "sm_80", "sm_90a")
# "opencl-gpu" plans for an OpenCL device as for a GPU, whatever it really is.
REAL = ("cuda", "cuda-sm_80", "cuda-sm_75", "opencl", "opencl-gpu")
CHOSEN = os.environ.get("CONROD_TEST_DEVICES", "").split() or (*EMULATED, *REAL)


def is_emulated(name):
    return name in EMULATED or (name.startswith("cuda") and installing.is_simulated())


class Emulated(Device):
    """It runs the kernels' PTX, with no driver."""

    def __init__(self, architecture):
        super().__init__(replace(named_gpu(f"cuda:{architecture}"), compute_units=8))
        self._memory = GlobalMemory()

    def build(self, code):
        assert code.local_bytes <= self.description.local_bytes
        return Module(code.text, self._memory), code

    def allocate(self, nbytes):
        return self._memory.allocate(nbytes)

    def write(self, to, data):
        self._memory.view(sum(to), data.nbytes)[:] = data.reshape(-1).view(np.uint8)

    def read(self, into, source):
        into.reshape(-1).view(np.uint8)[:] = self._memory.view(sum(source), into.nbytes)

    def launch(self, launch):
        module, code = launch.kernel
        shape = Shape(launch.groups, code.threads, code.local_bytes, code.cluster)
        module.run(shape, [*map(sum, launch.addresses), *launch.sizes])

    def finish(self):
        pass


@functools.cache
def is_present(name):
    try:
        return name in EMULATED or bool(open_device(name.partition("-")[0]))
    except DeviceError:
        return False


def device(name):
    """Skips the test if there is none. A newer NVIDIA GPU also runs what was planned for an older one."""
    if name in EMULATED:
        return Emulated(name)
    if not is_present(name):
        pytest.skip(f"there is no {name.partition('-')[0]} device")
    kind, _, pretence = name.partition("-")
    found = open_device(kind)
    if not pretence:
        return found
    description = named_gpu("opencl" if pretence == "gpu" else f"cuda:{pretence}")
    if description.capability > found.description.capability:
        pytest.skip(f"the GPU is older than {pretence}")
    local_bytes = min(description.local_bytes, found.description.local_bytes)
    pretender = object.__new__(type(found))
    vars(pretender).update(vars(found), description=replace(description, local_bytes=local_bytes))
    return pretender
