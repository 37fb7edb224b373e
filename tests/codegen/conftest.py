import pytest

from tests.codegen import harness


@pytest.fixture(params=[*(cpu.name for cpu in harness.RUNNABLE), "opencl"])
def device(request):
    """Each way to run the language here."""
    return harness.OpenCL() if request.param == "opencl" else harness.Native(request.param)
