"""CUDA's host side: graphs, the driver's errors, and several GPUs."""

import gc
import shutil
import sys
import threading

import numpy as np
import pytest

import conrod
from conrod.devices import KernelCode
from tests.api.models import parse, random
from tests.gpu import devices
from tests.gpu.models import SQUARE, layer
from tests.gpu.ptx import installing

pytestmark = pytest.mark.skipif(not devices.is_present("cuda"), reason="there is no cuda device")
simulated = pytest.mark.skipif(not installing.is_simulated(), reason="only the simulated driver can tell")


def compiled(text=SQUARE):
    return conrod.compile(parse(text), device="cuda")


def test_a_bad_index_is_reported_from_a_replayed_graph():
    model = compiled("g (float[4,8] table, int64[3] i) => (float[3,8] y) { y = Gather(table, i) }")
    table = np.arange(32, dtype=np.float32).reshape(4, 8)
    for _ in range(3):
        np.testing.assert_array_equal(model.run({"table": table, "i": np.array([3, -4, 1])})["y"], table[[3, 0, 1]])
        with pytest.raises(conrod.InputError, match="the index 4 is out of range for an axis of size 4"):
            model.run({"table": table, "i": np.array([3, 4, 1])})


def test_threads_take_turns():
    model, results = compiled(), {}

    def work(number):
        inputs = {"x": np.full((number, 32), number, np.float32), "w": np.eye(32, dtype=np.float32)}
        results[number] = all((model.run(inputs)["y"] == number).all() for _ in range(50))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2, 8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(results.values()) == [True] * 6


def test_the_drivers_failures_are_device_errors():
    device = devices.device("cuda")
    with pytest.raises(conrod.DeviceError, match="free some of the GPU's memory"), device.turn():
        device.allocate(1 << 46)
    with pytest.raises(conrod.DeviceError, match="there is no device cuda:99"):
        conrod.compile(b"", device="cuda:99")


@pytest.mark.skipif(installing.is_simulated() and not shutil.which("ptxas"), reason="there is no ptxas")
def test_a_failed_build_says_what_the_driver_said():
    device = devices.device("cuda")
    text = ".version 7.0\n.target sm_75\n.address_size 64\n.entry k() { nonsense; }"
    with pytest.raises(conrod.DeviceError, match=r"(?s)could not build the kernel k.*nonsense"):
        device.build(KernelCode(name="k", text=text, threads=1, local_bytes=0, cluster=1))


@simulated
def test_each_gpu_gets_its_own_code_and_context():
    proto, function = layer()
    models = [conrod.compile(proto, device=f"cuda:{number}") for number in range(3)]
    assert [model.info.instruction_set for model in models] == ["sm_90a", "sm_80", "sm_75"]
    for seed, model in enumerate(3 * models):
        np.testing.assert_allclose(model.run(x := random(5, 32, seed=seed))["y"], function(x), 1e-4, 1e-4)


@simulated
def test_closing_gives_the_driver_everything_back():
    holdings = sys.modules["tests.gpu.ptx.driver"].holdings
    gc.collect()
    before = holdings()
    with conrod.compile(layer("rows")[0], device="cuda") as model:
        for rows in (3, 3, 3, 200, 200, 3):
            model.run(random(rows, 32))
        conrod.api.profile(model, random(3, 32))
        assert all(now > then for now, then in zip(holdings(), before, strict=True))
    assert holdings() == before
