"""The generated entry point gives what Python would, or declines."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conrod
from conrod import Cancelled, ConrodError, InputError
from conrod.api.model import RUNS_BEFORE_SHORTCUT
from conrod.runtime import Program, shortcut
from tests.api import models
from tests.api.test_model import read_only, unaligned
from tests.processes import passes_after_fork, run_python

pytestmark = pytest.mark.skipif(
    sys.version_info[:2] > (3, 13) or bool(sys.abiflags), reason="this interpreter has no generated entry point"
)

A, B = models.random(3, 4), models.random(3, 4, seed=1)
TINY_ROWS, MANY_ROWS = 1, 200  # A run of many lets go of the GIL.


def warmed(proto, inputs, **options):
    model = conrod.compile(proto, **options)
    for _ in range(RUNS_BEFORE_SHORTCUT):
        model.run(inputs)
    return model


def outcome(model, inputs):
    try:
        return [(name, y.dtype, y.shape, y.tobytes()) for name, y in model.run(inputs).items()]
    except InputError as error:
        return str(error)


def lookup(count):
    return models.parse(f"lookup (int64[{count}] i) => (float[{count}, 4] y) {{ [rows] y = Gather(t, i) }}", t=A)


def chain():
    text = "chain (float[n, 96] x) => (float[n, 96] y) { h = MatMul(x, w) s = Softmax(h) y = MatMul(s, w) }"
    return models.parse(text, w=models.random(96, 96))


@pytest.fixture
def slow_runs(monkeypatch):
    """Grows with each run that goes through Python."""
    runs, execute = [], Program.execute
    monkeypatch.setattr(Program, "execute", lambda *args, **options: runs.append(1) or execute(*args, **options))
    return runs


@pytest.mark.parametrize("rows", [0, TINY_ROWS, MANY_ROWS])
def test_repeated_shapes_bypass_python_and_give_the_same_bits(rows, slow_runs):
    proto, _ = models.dense()
    model, x = warmed(proto, models.random(rows, 96), threads=2), models.random(rows, 96, seed=5)
    expected = model.run(x, timeout=60)["y"]
    slow_runs.clear()
    results = [model.run(each)["y"] for each in (x, {"x": x}, read_only(x), pickle.loads(pickle.dumps(x)))]
    assert not slow_runs
    assert all(np.array_equal(y, expected) and y.flags.owndata and y.flags.writeable for y in results)
    assert len(set(map(id, results))) == len(results)


class Swapping(dict):
    def __getitem__(self, name):
        return super().__getitem__("a" if name == "b" else "b")


ODD_ARRAYS = [
    *(np.asfortranarray(B), unaligned(B), B.astype(">f4"), B.view(np.int32), B.view(np.recarray), memoryview(B)),
    *(B[:2], B[:, :3].copy(), B.reshape(4, 3), B.reshape(3, 4, 1), B.ravel()[:3], np.array(1, "f"), None, "text"),
]
ODD_INPUTS = [
    *({"a": A, "b": each} for each in ODD_ARRAYS),
    *({"b": B, "a": A}, {"a": A}, {"a": A, "c": B}, {"a": A, "b": B, "c": B}, {}, Swapping(a=A, b=B), A, [A, B], None),
]


@pytest.mark.parametrize("inputs", ODD_INPUTS)
def test_any_input_fares_as_it_does_in_a_first_run(inputs):
    proto = models.pair("3, 4")
    assert outcome(warmed(proto, {"a": A, "b": B}), inputs) == outcome(conrod.compile(proto), inputs)


def test_options_and_closing_are_still_heeded():
    inputs, total = {"a": A, "b": B}, np.zeros_like(A)
    model = warmed(models.pair("3, 4"), inputs)
    assert model.run(inputs, into={"total": total})["total"] is total
    with pytest.raises(Cancelled):
        model.run(inputs, timeout=0)
    workspace = weakref.ref(model._catalogue._workspaces[0])
    model.close()
    gc.collect()
    assert workspace() is None
    with pytest.raises(ConrodError, match="closed"):
        model.run(inputs)


@pytest.mark.parametrize("count", [2, 50_000])
def test_a_complaint_is_worded_and_no_path_leaks_a_reference(count, slow_runs):
    good, bad, stranger = np.arange(count) % 3, np.full(count, 77), object()
    model = warmed(lookup(count), good)
    with pytest.raises(InputError, match=r"77.*'rows'"):
        model.run(bad)
    slow_runs.clear()
    assert np.array_equal(model.run(good)["y"], A[good]) and not slow_runs

    repeat, workspaces = model._shortcut, model._catalogue._workspaces
    calls = [good, {"i": good}, bad, {"i": bad}, {"j": good}, {"i": A}, good[:1], {"i": stranger}, {}]
    watched = [*calls, A, stranger, good.dtype, A.dtype, workspaces[0], *repeat.__self__[1][3:]]

    def census():
        for _ in range(300):
            assert [repeat(each) is not None for each in calls] == [True] * 2 + [False] * 7
        gc.collect()
        return [sys.getrefcount(each) for each in watched], sys.getrefcount(None), sys.getallocatedblocks()

    before, after = census(), census()
    assert before[0] == after[0] and len(workspaces) == 1
    assert abs(before[1] - after[1]) < 100 and abs(before[2] - after[2]) < 100  # A leak would make it 300.
    output = weakref.ref(repeat(good)["y"])
    assert output() is None


@pytest.mark.parametrize(("rows", "other_rows"), [(5, 6), (TINY_ROWS, 3000)])
def test_a_shortcut_declines_once_its_frame_or_arena_has_changed(rows, other_rows):
    model = warmed(chain(), x := models.random(rows, 96))
    repeat = model._shortcut
    assert repeat(x)
    model.run(models.random(other_rows, 96))
    assert repeat(x) is None


def test_a_run_that_pauses_is_finished_by_python(monkeypatch):
    make = shortcut.make_shortcut
    monkeypatch.setattr("conrod.runtime.program.make_shortcut", lambda *args: make(*args[:-1], -(10**9)))
    model = warmed(chain(), x := models.random(MANY_ROWS, 96), threads=2)
    assert model._shortcut(x) is None
    assert outcome(model, x) == outcome(conrod.compile(chain(), threads=2), x)


def test_threads_and_children_may_share_a_model():
    proto, function = models.dense(seed=3)
    model = conrod.compile(proto, threads=2)

    def repeat(rows):
        for _ in range(12):
            models.assert_computes(model, function, rows)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(repeat, [MANY_ROWS] * 8 + [TINY_ROWS, 7, MANY_ROWS] * 8))
    repeat(MANY_ROWS + 1)
    assert model._shortcut and passes_after_fork(lambda: repeat(MANY_ROWS + 1))


def test_an_unknown_interpreter_or_layout_switches_it_off(monkeypatch):
    is_known = shortcut._is_known_interpreter.__wrapped__
    assert is_known()
    for change in ((sys, "abiflags", "t"), (shortcut, "_TESTED_PYTHONS", ()), (shortcut.NumpyArray, "FLAGS", 3)):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert not is_known()
    monkeypatch.setattr(shortcut, "_is_known_interpreter", lambda: False)
    assert warmed(models.pair("3, 4"), {"a": A, "b": B})._shortcut is None


def test_a_warm_start_has_it_without_llvm_and_may_exit_during_a_run(tmp_path):
    script = """
        import sys, threading, numpy, conrod
        model, x, warm = conrod.compile(sys.argv[1]), numpy.ones((200, 96), "f"), threading.Event()
        def work():
            while model.run(x):
                if model._shortcut:
                    warm.set()
        threading.Thread(target=work, daemon=True).start()
        print(warm.wait(60), "llvmlite" in sys.modules)
    """
    path = models.save(models.dense(200)[0], tmp_path / "m.onnx")
    conrod.compile(path)
    assert run_python(script, path) == "True False"
