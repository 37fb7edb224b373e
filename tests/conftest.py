import os
import signal
import sys
import tempfile

import pytest

from tests.gpu.ptx import installing

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with this signal ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keeps the tests away from the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONROD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_configure(config):
    if installing.can_simulate():
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        installing.install(folder.name)


def pytest_report_header():
    return ["cuda: a simulated driver, and no GPU"] if installing.is_simulated() else []


@pytest.fixture(autouse=True)
def _the_drivers_rules_are_kept():
    yield
    if driver := sys.modules.get("tests.gpu.ptx.driver"):
        faults, driver.faults[:] = driver.faults[:], []
        assert not faults
