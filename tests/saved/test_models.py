"""Every kind of model is saved and loaded."""

import dataclasses
import os
import shutil

import numpy as np
import pytest

import conrod
from conrod import InputError, UnsupportedError, api, extensions
from conrod.api import editions
from conrod.hardware import can_run, host_cpu, named_cpu, named_gpu
from conrod.store.archive import Archive
from tests.api import models
from tests.api.dynamic import assert_same, compilations, floats, ints, parse
from tests.gpu import devices
from tests.processes import run_python
from tests.saved import catalogue
from tests.saved.test_format import assert_same as assert_alike

SUM = "g (float[2, 3, 4] x, int64[1] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }"
CUSTOM = "g (float[4] x) => (float[4] y) { y = Relu(x) }"


def contents(path):
    return Archive(path, "").contents


def summed(model, axis):
    assert_same(model.run({"x": floats(2, 3, 4), "axes": ints([axis])})["y"], floats(2, 3, 4).sum(axis))


def test_load_needs_no_home_no_cache_and_no_compiler(path, tmp_path):
    script = """
        import os, pwd, sys
        del os.environ["CONROD_CACHE"]
        os.environ.pop("HOME", None), os.environ.pop("XDG_CACHE_HOME", None)
        pwd.getpwuid = {}.__getitem__
        if sys.argv[2]:
            os.environ["CONROD_CACHE"] = sys.argv[2]
        import numpy, conrod
        model = conrod.load(sys.argv[1], recompile=False)
        ys = [model.run(numpy.ones((rows, 96), "f"))["y"] for rows in (0, 1, 50, *[3] * 9)]
        ours = [f"conrod.{name}" for name in "frontends ops passes codegen solvers planning runner".split()]
        print([name for name in ["onnx", "llvmlite", "sqlite3", *ours] if name in sys.modules], ys[-1].data.hex())
    """
    model = conrod.compile(source := models.save(models.dense()[0], tmp_path / "m.onnx", external="weights.bin"))
    model.save(path)
    expected = f"[] {model.run(np.ones((3, 96), 'f'))['y'].data.hex()}"
    source.unlink(), (tmp_path / "weights.bin").unlink()
    (folder := tmp_path / "read-only").mkdir(0o500)
    assert [run_python(script, path, cache) for cache in ("", folder)] == [expected] * 2
    assert not os.listdir(folder)


@pytest.mark.parametrize("name", ["data", "squeezed", "integers", "text", "containers"])
def test_stages_host_ops_and_control_flow_need_no_compiler(path, name):
    proto, options, inputs = catalogue.example(name)
    model = conrod.compile(proto, **options, seed=0, threads=1)
    model.save(path)
    expected = model.run(inputs)
    with compilations() as seen:
        loaded = conrod.load(path, recompile=False)
        assert_alike(loaded.run(inputs), expected)
    assert not seen
    assert (loaded.inputs, loaded.outputs, loaded.info.host_ops) == (model.inputs, model.outputs, model.info.host_ops)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "w4a8"])
def test_the_options_and_the_bits_survive_even_an_upgrade(path, upgrade, precision):
    proto, _ = models.dense(width=128)
    proto.metadata_props.add(key="author", value="Zoë")
    options = {"shapes": {"x": ("n", 128)}, "bounds": {"n": (2, 9)}, "outputs": ["product"], "precision": precision}
    model = conrod.compile(proto, threads=2, **options)
    model.save(path)
    x = models.random(5, 128)
    for is_upgraded in (False, True):
        loaded = conrod.load(path, threads=2)
        with compilations() as seen:
            assert np.array_equal(loaded.run(x)["product"], model.run(x)["product"])
        assert (loaded.inputs, loaded.outputs, loaded.metadata) == (model.inputs, model.outputs, {"author": "Zoë"})
        assert (loaded.info.precision, loaded.info.cache_hit, seen) == (precision, not is_upgraded, [])
        with pytest.raises(InputError, match="from 2 to 9"):
            loaded.run(x[:1])
        upgrade()
    with pytest.raises(UnsupportedError, match=r"from another build of Conrod.*recompile=True"):
        conrod.load(path, recompile=False)


def test_any_number_of_threads_gives_the_same_bits(path, caplog):
    model, x = conrod.compile(models.dense(70, width=200)[0], threads=2), models.random(70, 200)
    model.save(path)
    for threads in (1, 3, 5):
        assert "made for threads=2" not in caplog.text
        loaded = conrod.load(path, threads=threads, recompile=False)
        assert loaded.info.threads == threads and np.array_equal(loaded.run(x)["y"], model.run(x)["y"])
    assert "made for threads=2" in caplog.text


@pytest.mark.parametrize("as_path", [True, False])
def test_a_model_from_the_warm_cache_is_saved_as_a_cold_one_is(cache, tmp_path, as_path):
    proto = models.dense(2, width=600)[0]
    for name in ("cold", "warm"):
        model = conrod.compile(models.save(proto, tmp_path / "m.onnx") if as_path else proto)
        if as_path:
            (tmp_path / "m.onnx").unlink()
        model.save(tmp_path / name)
        assert model.info.cache_hit == (name == "warm")
    assert (tmp_path / "cold").read_bytes() == (tmp_path / "warm").read_bytes()


def test_weights_are_stored_once_and_used_where_they_lie(path):
    table = models.random(5000, 64)
    proto = models.parse("lookup (int64[n] i) => (float[n, 64] y) { y = Gather(table, i) }", table=table)
    conrod.compile(proto, target="neon").save(path)
    assert table.nbytes < path.stat().st_size < 1.1 * table.nbytes
    model = conrod.load(path)
    assert np.array_equal(model.run(np.arange(40))["y"], table[:40])
    address = max(next(iter(model._catalogue._constants.values())), key=len).ctypes.data
    with open("/proc/self/maps") as lines:
        spans = [line.split() for line in lines if line.rstrip().endswith(str(path))]
    assert [mode for span, mode, *_ in spans if address in range(*(int(n, 16) for n in span.split("-")))] == ["r--s"]


def test_a_loaded_model_is_saved_again_with_all_its_targets(path, upgrade):
    proto, function = models.dense(2)
    conrod.compile(proto, target=["aarch64-linux-gnu", "cuda:sm_80"]).save(path)
    before, model = path.read_bytes(), conrod.load(path)
    with compilations() as seen:
        model.save(path)
    assert not seen and path.read_bytes() == before
    models.assert_computes(model, function, 2)  # Its own file has been replaced.

    upgrade()
    conrod.load(path).save(path)
    assert {"neon", "sm_80"} < {entry["for"] for entry in contents(path)["editions"]}
    models.assert_computes(conrod.load(path, recompile=False), function, 2)


def test_the_best_code_that_the_processor_can_run_is_chosen(path, monkeypatch):
    if not can_run(named_cpu("avx2")):
        pytest.skip("this processor lacks AVX2")
    proto, function = models.dense(2)
    api.compile_with(api.Hooks(cpu=named_cpu("generic")), proto, target=["neon", "avx512", "avx2"]).save(path)
    model = conrod.load(path, recompile=False)
    assert model.info.instruction_set == host_cpu().name
    models.assert_computes(model, function, 2)

    monkeypatch.setattr(editions, "can_run", lambda cpu: cpu.name == "generic")
    assert conrod.load(path).info.instruction_set == "generic"
    monkeypatch.setattr(editions, "can_run", lambda cpu: False)
    with pytest.raises(UnsupportedError, match="has code for generic, neon, avx512, avx2, and none that suits"):
        conrod.load(path, recompile=False)
    models.assert_computes(conrod.load(path), function, 2)


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"target": "sparc"}, InputError, "unknown target 'sparc'"),
        ({"target": ["cuda:sm_12"]}, InputError, "unknown target 'cuda:sm_12'"),
        ({"target": 3}, InputError, "target must be"),
        ({"target": "opencl", "precision": "int4"}, UnsupportedError, "only on the CPU"),
    ],
)
def test_wrong_targets_are_refused_at_once(options, error, complaint):
    with pytest.raises(error, match=complaint):
        conrod.compile(models.dense(2)[0], **options)


@pytest.mark.parametrize("device", ["opencl", "cuda"])
def test_code_for_a_kind_of_gpu_runs_on_a_device(path, device):
    description = devices.device(device).description
    proto, function = models.dense(2)
    conrod.compile(proto, target=["opencl", "cuda:sm_75", "cuda:sm_86", "cuda:sm_90"]).save(path)
    model = conrod.load(path, device=device, recompile=False)
    assert model.info.instruction_set == (description.architecture or "opencl").replace("sm_90a", "sm_90")
    models.assert_computes(model, function, 2)

    conrod.compile(proto, device=device).save(path)
    models.assert_computes(conrod.load(path, device=device, recompile=False), function, 2)
    with pytest.raises(UnsupportedError, match="none that suits this processor"):
        conrod.load(path, recompile=False)
    models.assert_computes(conrod.load(path), function, 2)


@pytest.mark.parametrize(
    ("made_for", "device", "fits"),
    [("90", "90a", True), ("90a", "90", False), ("80", "90", False), ("86", "80", True), ("80", "86", False)],
)
def test_which_gpus_take_which_code(made_for, device, fits):
    real = dataclasses.replace(named_gpu(f"cuda:sm_{device}"), name="A real one", compute_units=20)
    assert editions._takes_code_for(real, named_gpu(f"cuda:sm_{made_for}")) == fits


def test_preprocessing_is_part_of_the_file(path, upgrade):
    proto, options, inputs = catalogue.example("image")
    model = conrod.compile(proto, **options)
    model.save(path)
    for _ in range(2):
        assert (loaded := conrod.load(path)).inputs == model.inputs
        assert np.array_equal(loaded.run(inputs)["y"], model.run(inputs)["y"])
        upgrade()


def test_listed_values_need_neither_the_source_nor_a_compiler(path, upgrade):
    conrod.compile(parse(SUM), bounds={"axes": [0, 2]}).save(path)
    assert "source" not in contents(path)
    for recompile in (False, True):
        model = conrod.load(path, recompile=recompile)
        with compilations() as seen:
            for axis in (2, 0, 2):
                summed(model, axis)
            with pytest.raises(InputError, match="does not list"):
                summed(model, 1)
        assert not seen
        upgrade()


def test_without_a_list_the_file_has_the_source_and_the_variants_that_were_met(path, cache):
    model = conrod.compile(parse(SUM))
    summed(model, 0), summed(model, 2)
    model.save(path)
    shutil.rmtree(cache)
    strict = conrod.load(path, recompile=False)
    summed(strict, 2), summed(strict, 0)
    with pytest.raises(UnsupportedError, match="no code for the values of these inputs"):
        summed(strict, 1)

    summed(lenient := conrod.load(path), 1)
    lenient.save(path)
    for axis in range(3):
        summed(conrod.load(path, recompile=False), axis)


def test_stored_values_can_be_overridden_though_the_weights_were_in_another_file(path, tmp_path):
    text = "g (float[2, 96] x, float[96] bias) => (float[2, 96] y) { p = MatMul(x, w) y = Add(p, bias) }"
    w, bias, x = models.random(96, 96), models.random(96), models.random(2, 96)
    conrod.compile(models.save(models.parse(text, w=w, bias=bias), tmp_path / "in/m.onnx", external="w.bin")).save(path)
    shutil.rmtree(tmp_path / "in")
    for _ in range(2):
        model = conrod.load(path)
        np.testing.assert_allclose(model.run(x)["y"], x @ w + bias, atol=1e-4)
        np.testing.assert_allclose(model.run({"x": x, "bias": -bias})["y"], x @ w - bias, atol=1e-4)
        model.save(path)
    with pytest.raises(UnsupportedError, match="'bias' needs new code"):
        conrod.load(path, recompile=False).run({"x": x, "bias": bias})


def test_a_composed_operator_is_saved_like_any_other(path, monkeypatch, upgrade):
    monkeypatch.setattr(extensions, "_registered", {})
    conrod.register_op("Relu", lambda op, x: op.Neg(x), opset=18)
    conrod.compile(parse(CUSTOM)).save(path)
    extensions._registered.clear()
    for recompile in (False, True):
        assert_same(conrod.load(path, recompile=recompile).run(floats(4))["y"], -floats(4))
        upgrade()


def test_a_numpy_operator_must_be_registered_again(path, monkeypatch, caplog):
    monkeypatch.setattr(extensions, "_registered", {})
    conrod.compile(parse(CUSTOM))  # The cache now has what the source means without it.
    conrod.register_op("Relu", lambda x: -x, shape=lambda x: x)
    conrod.compile(parse(CUSTOM)).save(path)
    assert "no code is saved, as the model calls Python for Relu" in caplog.text
    assert_same(conrod.load(path).run(floats(4))["y"], -floats(4))
    with pytest.raises(UnsupportedError, match="holds no code, as it uses the registered Relu"):
        conrod.load(path, recompile=False)
    extensions._registered.clear()
    with pytest.raises(UnsupportedError, match="uses the operator 'Relu': call `register_op` before `load`"):
        conrod.load(path)


def test_a_closed_model_cannot_be_saved(path):
    (model := conrod.compile(models.dense(2)[0])).close()
    with pytest.raises(conrod.ConrodError, match="closed"):
        model.save(path)
