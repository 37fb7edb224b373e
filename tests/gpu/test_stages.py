"""Models with several stages, whose tensors stay on the device between them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import conrod
from conrod.api import profile
from conrod.devices import Address, Device
from tests.api.dynamic import ints
from tests.api.models import parse, random
from tests.gpu import devices

W = random(32, 32) / 4
# The host op wants only the small tensor. The large ones are read on both sides of it.
SKIPPING = """g (float[n, 32] x) => (float[n, 32] y) {
    p = MatMul(x, w)
    small = MatMul(p, column)
    distinct = Unique(small)
    largest = ReduceMax<keepdims = 0>(distinct)
    scaled = Mul(p, largest)
    sum = Add(scaled, x)
    y = MatMul(sum, w)
}"""
LOOPING = """g (float[n, 32] x, int64 turns) => (float[n, 32] y, float[t, n, 1] firsts) {
    last, firsts = Loop(turns, , x) <
        body = turn (int64 i, bool on, float[n, 32] h) => (bool more, float[n, 32] next, float[n, 1] first) {
            more = Identity(on)
            p = MatMul(h, w)
            next = Add(p, x)
            first = MatMul(h, column)
        }>
    y = MatMul(last, w)
}"""


def both(text, device):
    proto = parse(text, w=W, column=W[:, :1].copy())
    return conrod.compile(proto, device=device), conrod.compile(proto)


def assert_agree(model, reference, inputs):
    for actual, expected in zip(model.run(inputs).values(), reference.run(inputs).values(), strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_tensor_crosses_only_for_a_reader_on_the_other_side(device, crossings):
    (model, reference), x = both(SKIPPING, device), random(5, 32)
    for _ in range(3):
        crossings.clear()
        assert_agree(model, reference, x)
        assert [way for way, shape in crossings if shape == x.shape] == ["to", "from"]
    moved = [each.step.description for each in profile(model, x) if each.step.solver == "transfer"]
    assert moved[:2] == ["to the device -> float32[5, 32]", "from the device -> float32[5]"]
    assert len(moved) == 4


def test_a_loop_keeps_what_it_carries_and_captures_there(device, crossings):
    (model, reference), x = both(LOOPING, device), random(5, 32)
    for turns in (4, 0, 1, 4):
        crossings.clear()
        assert_agree(model, reference, inputs := {"x": x, "turns": ints(turns)})
        assert [way for way, shape in crossings if shape == x.shape] == ["to", "from"]
    times = profile(model, inputs)
    assert [each.bytes_moved for each in times if each.step.description.endswith("device -> float32[5, 1]")] == [80]


def test_memory_between_stages_follows_the_largest_run(device):
    def memory_after(*sizes, turns=3):
        for rows in sizes:
            model.run({"x": random(rows, 32), "turns": ints(turns)})
        return model.info.memory_bytes

    model, _ = both(LOOPING, device)
    small = memory_after(2)
    large = memory_after(*range(3, 17))
    assert 0 < large - small < 8 * 16 * 32 * 4
    assert memory_after(2, 16, 5, turns=12) == large


def test_threads_get_memory_of_their_own(device):
    model, reference = both(SKIPPING, device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_agree(model, reference, random(2 + seed % 5, 32, seed=seed)), range(24)))


def test_a_devices_own_copy_and_the_default_agree(device):
    opened, data = devices.device(device), np.arange(64, dtype=np.uint8)
    for copy in (type(opened).copy, Device.copy):
        with opened.turn():
            source, to, found = opened.allocate(64), opened.allocate(64), np.empty(16, np.uint8)
            opened.write(Address(source), data)
            copy(opened, Address(to, 8), Address(source, 40), 16)
            opened.read(found, Address(to, 8))
            opened.finish()
        np.testing.assert_array_equal(found, data[40:56])
