import os

import pytest

from tests.gpu import devices

os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # Or PoCL compiles each kernel again at its first launch.


@pytest.fixture(params=[name for name in ("opencl", "cuda") if name in devices.CHOSEN])
def device(request):
    """The name of each real device that this machine has."""
    devices.device(request.param)
    return request.param


@pytest.fixture
def opencl():
    if "opencl" not in devices.CHOSEN:
        pytest.skip("OpenCL was not chosen")
    return devices.device("opencl")


@pytest.fixture
def crossings(device, monkeypatch):
    """The direction and shape of each array that goes to the device or comes from it."""
    opened, log = devices.device(device), []
    write, read = opened.write, opened.read
    monkeypatch.setattr(opened, "write", lambda to, data: (log.append(("to", data.shape)), write(to, data)))
    monkeypatch.setattr(opened, "read", lambda into, source: (log.append(("from", into.shape)), read(into, source)))
    return log
