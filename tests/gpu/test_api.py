"""The public interface, on each real device."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import conrod
from conrod.api import profile
from conrod.devices.registry import open_device
from tests.api import models
from tests.api.dynamic import ints
from tests.api.models import parse, random
from tests.gpu.models import PARTLY_HOSTED, layer
from tests.processes import passes_after_fork, run_python


def close_to(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def agrees_with_the_cpu(proto, device, *feeds, tolerance=1e-4, **options):
    model, reference = conrod.compile(proto, device=device, **options), conrod.compile(proto)
    for each in feeds:
        for actual, expected in zip(model.run(each).values(), reference.run(each).values(), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            close_to(actual, expected, tolerance)
    return model


def transfers(model, inputs):
    return sum(each.step.solver == "transfer" for each in profile(model, inputs))


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def test_free_sizes_compile_once_for_each_class(device, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path))
    caplog.set_level("INFO", "conrod")
    proto, function = layer("rows")
    model = conrod.compile(proto, device=device, cpu_fallback=False)
    for rows in (7, 3, 200, 0, 33, 7, 7, 7, 1000, *range(2, 22), 7):
        close_to(model.run(x := random(rows, 32, seed=rows))["y"], function(x))
    classes = [each.args[1] for each in caplog.records if each.msg.startswith("compiling")]
    assert classes == ["some", "many", "general"]
    with pytest.raises(conrod.InputError, match="axis 1"):
        model.run(random(7, 31))


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(127), np.int8(-3)], ids=repr)
def test_quantising_gives_the_cpus_bits(device, zero):
    graph = f"""m (float[1200] x) => ({zero.dtype}[1200] q, float[1200] y) {{
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }}"""
    halves = np.arange(-600, 600, dtype=np.float32) / 4
    proto = parse(graph, scale=np.array(0.5, np.float32), zero=np.array(zero))
    agrees_with_the_cpu(proto, device, halves, tolerance=0, cpu_fallback=False)


def test_into_and_strided_inputs(device):
    (proto, function), x = layer(), random(32, 10).T[::2]
    model, buffer = conrod.compile(proto, device=device), np.empty((5, 32), np.float32)
    assert model.run(x, into={"y": buffer})["y"] is buffer
    close_to(buffer, function(x))
    with pytest.raises(conrod.InputError, match="overlaps"):
        model.run(buffer, into={"y": buffer})
    with pytest.raises(conrod.InputError, match="shape"):
        model.run(x, into={"y": buffer[:4]})


def test_a_bad_index_is_an_input_error_and_the_model_goes_on(device):
    table = random(10, 4)
    proto = parse("lookup (int64[3] ids) => (float[3, 4] y) { [pick] y = Gather(table, ids) }", table=table)
    model = conrod.compile(proto, device=device, cpu_fallback=False)
    for bad in (10, -11, 2**62, 10):
        with pytest.raises(conrod.InputError, match=f"index {bad} is out of range .* size 10 .*'pick'"):
            model.run(ints([0, bad, 1]))
        np.testing.assert_array_equal(model.run(ints([9, -10, 1]))["y"], table[[9, 0, 1]])


def test_timeout_and_cancel(device, monkeypatch):
    text = " ".join(f"h{n + 1} = Softmax(h{n})" for n in range(40))
    model = conrod.compile(parse(f"long (float[4, 4] h0) => (float[4, 4] h40) {{ {text} }}"), device=device)
    x, cancel, launched, launch = random(4, 4), threading.Event(), [], open_device(device).launch
    with pytest.raises(conrod.Cancelled, match="timeout"):
        model.run(x, timeout=0)
    with monkeypatch.context() as patch, pytest.raises(conrod.Cancelled):
        patch.setattr(open_device(device), "launch", lambda each: (launch(each), launched.append(each), cancel.set()))
        model.run(x, cancel=cancel)
    assert 0 < len(launched) < 40
    close_to(model.run(x, timeout=600, cancel=threading.Event())["h40"], np.full((4, 4), 0.25))


def test_threads_share_models_and_a_device(device):
    def work(seed):
        x = random(2 + seed % 9, 32, seed=seed)
        close_to(both[seed % 2].run(x)["y"], function(x))

    proto, function = layer("rows")
    both = [conrod.compile(proto, device=device) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(120)))


def test_weights_stay_on_the_device_until_it_is_closed(device, monkeypatch):
    def allocate(nbytes):
        held.append(original(nbytes))
        return held[-1]

    def owners():
        """Of each allocation, beside this test."""
        alone = [object()]
        return [sys.getrefcount(held[n]) - sys.getrefcount(alone[0]) for n in range(len(held))]

    held, original = [], open_device(device).allocate
    monkeypatch.setattr(open_device(device), "allocate", allocate)
    model, x = conrod.compile(layer()[0], device=device), random(5, 32)
    model.run(x)
    count = len(held)
    assert (transfers(model, x), len(held)) == (2, count)
    assert model.info.memory_bytes >= 4 * (32 * 32 + 2 * 5 * 32)
    gc.disable()
    try:
        assert all(owners())
        model.close()
        assert not any(owners())
    finally:
        gc.enable()


def test_a_warm_start_needs_no_compiler_and_warns_too(device, tmp_path, caplog):
    paths = [models.save(x, tmp_path / f"{n}.onnx") for n, x in enumerate((layer()[0], parse(PARTLY_HOSTED)))]
    for path in paths:
        conrod.compile(path, device=device)
    script = """
        import logging, sys
        import numpy as np
        import conrod
        logging.basicConfig(stream=sys.stdout)
        for path, shape in zip(sys.argv[2:], [(5, 32), (8, 8)]):
            model = conrod.compile(path, device=sys.argv[1])
            assert model.run(np.ones(shape, np.float32))["y"].any() and model.info.cache_hit
            model.run(np.ones(shape, np.float32))
        heavy = {"llvmlite", "onnx", "conrod.api.compiler", "conrod.solvers", "conrod.planning", "conrod.passes"}
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    """
    (warning,) = warnings_in(caplog)
    assert run_python(script, device, *paths) == f"WARNING:conrod:{warning}"


@pytest.mark.parametrize(("precision", "epsilon"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_a_lower_precision_is_as_close_as_its_bits_allow(device, precision, epsilon):
    (proto, function), x = layer(), random(5, 32)
    model = conrod.compile(proto, device=device, precision=precision, cpu_fallback=False)
    y, expected = model.run(x)["y"], function(x)
    assert (y.dtype, model.info.precision) == (np.float32, precision)
    assert epsilon / 64 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < epsilon


def test_a_mask_keeps_its_range_in_float16(device):
    """In float16 the mask would be infinite, and a row that it hides entirely would be NaN."""
    proto = parse(
        """masked (float[5, 32] x, float[5, 32] hidden) => (float[5, 32] y) {
            lowest = Constant<value_float = -1e30>()
            mask = Mul(hidden, lowest)
            scores = MatMul(x, w)
            sum = Add(scores, mask)
            y = Softmax(sum)
        }""",
        w=random(32, 32) / 8,
    )
    hidden = np.tril(np.ones((5, 32), np.float32), 28)
    agrees_with_the_cpu(proto, device, {"x": random(5, 32), "hidden": hidden}, tolerance=4e-3, precision="float16")


def test_a_weight_that_would_overflow_stays_wide(device):
    (w := random(32, 32))[3, 4] = 1e6
    proto = parse("large (float[5, 32] x) => (float[5, 32] y) { p = MatMul(x, w) y = Relu(p) }", w=w)
    agrees_with_the_cpu(proto, device, random(5, 32), precision="float16")


def test_a_float16_model_is_not_widened(device):
    w = (random(32, 32) / 4).astype(np.float16)
    proto = parse("narrow (float16[5, 32] x) => (float16[5, 32] y) { p = MatMul(x, w) y = Relu(p) }", w=w)
    x = random(5, 32).astype(np.float16)
    model = agrees_with_the_cpu(proto, device, x, tolerance=2e-3, cpu_fallback=False)
    assert not any("float32" in each.step.description for each in profile(model, x))


def test_a_host_op_warns_once_or_is_refused(device, caplog):
    proto = parse(PARTLY_HOSTED.replace("8, 8", "k, k"))
    feeds = [np.arange(k * k, dtype=np.float32).reshape(k, k) % 3 for k in (2, 8, 2)]
    model = agrees_with_the_cpu(proto, device, *feeds)
    assert (model.info.host_ops, transfers(model, feeds[0])) == (("Unique",), 2)
    assert [each.partition(": ")[2] for each in warnings_in(caplog)] == ["Unique: it is a host op, at 'distinct'"]
    with pytest.raises(conrod.UnsupportedError, match="cpu_fallback is off: Unique: it is a host op, at 'distinct'"):
        conrod.compile(parse(PARTLY_HOSTED), device=device, cpu_fallback=False)


def test_batch_norm_and_dropout_need_no_fallback(device):
    text = "trained (float[5, 32] x) => (float[5, 32] y) { n = BatchNormalization(x, s, s, s, s) y = Dropout(n) }"
    agrees_with_the_cpu(parse(text, s=np.abs(random(32)) + 1), device, random(5, 32), cpu_fallback=False)


def test_sizes_in_data_need_no_fallback(device):
    proto = parse("fold (float[12] x, int64[2] shape) => (float[m, n] y) { r = Reshape(x, shape) y = Softmax(r) }")
    feeds = [{"x": random(12), "shape": ints(shape)} for shape in ([3, 4], [-1, 6], [12, 1])]
    agrees_with_the_cpu(proto, device, *feeds, cpu_fallback=False)


def repeating(work):
    return f"""repeat (float[5, 32] x, int64 turns, bool is_wanted) => (float[5, 32] y) {{
        y = Loop(turns, , x) <body = turn (int64 i, bool on, float[5, 32] h) => (bool more, float[5, 32] next) {{
            more = Identity(on)
            next = If(is_wanted) <
                then_branch = yes () => (float[5, 32] a) {{ p = {work} a = Relu(p) }},
                else_branch = no () => (float[5, 32] b) {{ b = Identity(h) }}>
        }}>
    }}"""


@pytest.mark.parametrize(
    ("work", "cpu_fallback", "is_on_the_device"),
    [("MatMul(h, w)", True, True), ("Neg(h)", True, False), ("Neg(h)", False, True)],
)
def test_branches_and_loops_use_the_device_if_it_pays_or_they_must(
    device, work, cpu_fallback, is_on_the_device, caplog
):
    feeds = [{"x": random(5, 32), "turns": ints(n), "is_wanted": np.array(n != 2)} for n in (3, 0, 2)]
    proto = parse(repeating(work), w=random(32, 32) / 4)
    model = agrees_with_the_cpu(proto, device, *feeds, cpu_fallback=cpu_fallback)
    assert (transfers(model, feeds[0]) > 0, not warnings_in(caplog)) == (is_on_the_device, is_on_the_device)


def test_too_large_a_run_is_a_device_error_and_the_model_goes_on(device):
    text = (
        "square (float[n, 1] x) => (float[n, 1] y) { t = Transpose(x) p = Add(x, t) s = Softmax(p) y = MatMul(s, x) }"
    )
    model = conrod.compile(parse(text), device=device)
    with pytest.raises(conrod.DeviceError, match="use smaller inputs"):
        model.run(np.zeros((1 << 20, 1), np.float32))
    close_to(model.run(np.ones((40, 1), np.float32))["y"], np.ones((40, 1)))


def test_a_number_beyond_the_last_device(device):
    with pytest.raises(conrod.DeviceError, match=f"there is no device {device}:99: .*{device}:[0-9]"):
        conrod.compile(layer()[0], device=f"{device}:99")


def test_a_forked_child_gets_an_error_and_does_not_hang(device):
    def check():
        for attempt in (lambda: conrod.compile(layer()[0], device=device), lambda: model.run(x)):
            with pytest.raises(conrod.DeviceError, match="fork"):
                attempt()

    (model := conrod.compile(layer()[0], device=device)).run(x := random(5, 32))
    assert passes_after_fork(check)


def test_a_failed_build_says_what_the_driver_said(opencl):
    code = conrod.devices.KernelCode(name="k", text="kernel void k() { oops; }", threads=1, local_bytes=0, cluster=1)
    with pytest.raises(conrod.DeviceError, match=r"(?s)could not build the kernel k: update its driver.*oops"):
        opencl.build(code)


def test_a_program_binary_is_cached_and_may_be_stale(opencl, tmp_path, monkeypatch):
    import pyopencl as cl

    def program(context, *source_or_binaries):
        is_from_source.append(len(source_or_binaries) == 1)
        return original(context, *source_or_binaries)

    is_from_source, original = [], cl.Program
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path))
    monkeypatch.setattr(cl, "Program", program)
    code = conrod.devices.KernelCode(name="k", text="kernel void k() {}", threads=1, local_bytes=0, cluster=1)
    for _ in range(2):
        opencl.build(code)
    for stored in (b"from another driver", b"poclbin\0 without its bitcode"):
        monkeypatch.setattr("conrod.store.Cache.get", lambda *key, stored=stored: stored)
        opencl.build(code)
    assert is_from_source == [True, False, False, True, True]


def test_builds_of_one_kernel_take_turns_so_that_it_is_compiled_once(opencl, tmp_path, monkeypatch):
    monkeypatch.setenv("CONROD_CACHE", str(tmp_path))
    stored, put = [], conrod.store.Cache.put
    monkeypatch.setattr(conrod.store.Cache, "put", lambda *arguments: stored.append(put(*arguments)))
    text = "kernel void k(global int *x) { x[0] = 7; }"
    code = conrod.devices.KernelCode(name="k", text=text, threads=1, local_bytes=0, cluster=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(opencl.build, [code] * 4))
    assert stored == [True]


@pytest.mark.parametrize(
    ("kind", "setup", "advice"),
    [
        ("opencl", "sys.modules['pyopencl'] = None", "install Conrod with its 'opencl' extra"),
        ("cuda", "sys.modules['cuda'] = None", "install Conrod with its 'cuda' extra"),
        ("opencl", "import pyopencl; pyopencl.get_platforms = list", "install your GPU's OpenCL driver, or PoCL"),
        ("cuda", "os.environ['CUDA_VISIBLE_DEVICES'] = ''", "install it|nvidia-smi|'cuda' extra"),
    ],
)
def test_a_missing_package_or_driver_comes_with_advice(kind, setup, advice):
    if "import pyopencl" in setup:
        pytest.importorskip("pyopencl")
    script = f"""
        import os, re, sys
        {setup}
        import conrod
        try:
            conrod.compile(b"unread", device={kind!r})
        except conrod.DeviceError as error:
            print(bool(re.search({advice!r}, str(error))) or error)
    """
    assert run_python(script) == "True"
