"""Tensors that another library holds on a CUDA device."""

import contextlib

import numpy as np
import pytest

import conrod
from conrod.api import profile
from conrod.compat import onnxruntime as ort
from conrod.devices import program, residence
from tests.api.models import parse
from tests.gpu import devices
from tests.gpu.models import SQUARE
from tests.gpu.ptx import installing

pytestmark = pytest.mark.skipif(not devices.is_present("cuda"), reason="there is no cuda device")

# Its input is read by its first and last kernels, and two more lie between them.
RESIDUAL = """g (float[n,32] x) => (float[n,32] y) {
    a = MatMul(x, w) b = MatMul(a, w) c = Relu(b) d = MatMul(c, w) e = Relu(d) f = MatMul(e, w) y = Add(f, x)
}"""
_rng = np.random.default_rng(0)


def compiled(text=SQUARE, **constants):
    return conrod.compile(parse(text, **constants), device="cuda")


def whole_numbers(*shape):
    """Their products are exact."""
    return _rng.integers(-2, 3, shape).astype(np.float32)


def relu(x):
    return np.maximum(x, 0)


@pytest.fixture(params=["default stream"])
def library(request):
    from tests.gpu.tensors import Library

    with contextlib.closing(Library(has_own_stream=request.param == "own stream")) as library:
        yield library


@pytest.fixture
def queued(monkeypatch):
    """What the device is asked to queue: "kernel" for one, and their number for a graph."""

    def record(launches):
        replay = original_record(launches)
        return lambda: (log.append(len(launches)), replay())

    device, log = devices.device("cuda"), []
    original_launch, original_record = device.launch, device.record
    monkeypatch.setattr(device, "launch", lambda launch: (log.append("kernel"), original_launch(launch)))
    monkeypatch.setattr(device, "record", record)
    return log


@pytest.mark.parametrize("library", ["default stream", "own stream"], indirect=True)
def test_they_are_used_in_place_after_the_work_that_fills_them(library):
    model, lent_w = compiled(), library.tensor(w := whole_numbers(32, 32))
    for rows in (5, 5, 300, 0, 5):
        lent_x, y = (library.tensor(whole_numbers(rows, 32)) for _ in range(2))
        for _ in range(3):  # Launched, recorded, replayed.
            library.fill(lent_x, x := whole_numbers(rows, 32))
            assert model.run({"x": lent_x, "w": lent_w}, into={"y": y})["y"] is y
            np.testing.assert_array_equal(library.fetch(y), relu(x @ w))
    steps = [each.step for each in profile(model, {"x": lent_x, "w": lent_w})]
    assert [step.sources for step in steps if step.solver == "transfer"] == [("y",)]


def test_only_the_kernels_that_touch_moved_tensors_leave_the_graph(library, queued, monkeypatch):
    def run(number, **options):
        lent_x, y = pairs[number]
        library.fill(lent_x, x := whole_numbers(5, 32))
        queued.clear()
        model.run(lent_x, into={"y": y}, **options)
        np.testing.assert_array_equal(library.fetch(y), relu(relu(x @ w @ w) @ w) @ w + x)
        return queued[:]

    model = compiled(RESIDUAL, w=(w := whole_numbers(32, 32)))
    pairs = [[library.tensor(whole_numbers(5, 32)) for _ in range(2)] for _ in range(6)]
    alone, in_pieces, whole = ["kernel"] * 4, ["kernel", 2, "kernel"], [4]
    assert [run(number) for number in range(6)] == [alone, *[in_pieces] * 5]
    for _ in range(2):
        assert [run(number) for number in range(6)] == [*[whole] * 4, in_pieces, in_pieces]
    monkeypatch.setattr(program, "_BRIEF_SECONDS", 0)
    assert [run(0, timeout=600), run(5), run(1, timeout=600), run(1)] == [alone, in_pieces, alone, whole]
    monkeypatch.setattr(program, "_BRIEF_SECONDS", 600)
    assert [run(number, timeout=600) for number in (0, 0, 5)] == [alone, whole, in_pieces]
    with pytest.raises(conrod.Cancelled):
        run(0, timeout=0)
    assert [run(5) for _ in range(16)][-1] == whole


def test_runs_are_kept_while_their_launches_are_few(queued, monkeypatch):
    def last_of(sweeps):
        for _ in range(sweeps):
            queued.clear()
            for rows in (5, 4, 3):
                model.run(whole_numbers(rows, 32))
        return set(queued)

    monkeypatch.setattr(residence, "_FEWEST_RUNS", 2)
    model = compiled(RESIDUAL, w=whole_numbers(32, 32))
    assert last_of(2) == {4}
    monkeypatch.setattr(residence, "_MOST_LAUNCHES", 6)
    model.run(whole_numbers(2, 32))
    assert last_of(2) == {"kernel"}


def test_misaligned_ones_go_through_a_copy(library):
    model, w = compiled(), whole_numbers(32, 32)
    for offsets in ((4, 4), (4, 0), (0, 8), (4, 4), (12, 4)):
        lent_x, y = (library.tensor(whole_numbers(5, 32), offset=offset) for offset in offsets)
        library.fill(lent_x, x := whole_numbers(5, 32))
        model.run({"x": lent_x, "w": w}, into={"y": y})
        np.testing.assert_array_equal(library.fetch(y), relu(x @ w))


def test_wrong_ones_are_refused(library):
    model, array = compiled(), whole_numbers(32, 32)
    x, w, y = (library.tensor(array) for _ in range(3))
    for _ in range(3):
        model.run({"x": x, "w": w}, into={"y": y})
    for inputs, into, complaint in (
        ({"x": library.tensor(array.astype(np.float16))}, None, "must have type float32, but has type float16"),
        ({"x": library.tensor(array.T)}, None, "must be contiguous"),
        ({}, {"y": x}, "overlaps that of 'x'"),
        ({}, {"y": library.tensor(array[:3])}, r"must have shape \[32, 32\]"),
    ):
        with pytest.raises(conrod.InputError, match=complaint):
            model.run({"x": x, "w": w} | inputs, into=into)


@pytest.mark.skipif(not installing.is_simulated(), reason="there may be only one GPU")
def test_those_of_another_gpu_are_refused(library):
    x = library.tensor(whole_numbers(32, 32))
    with pytest.raises(conrod.InputError, match="'x' is on cuda:0, and the model is on another device"):
        conrod.compile(parse(SQUARE), device="cuda:1").run({"x": x, "w": x})


def test_a_model_that_is_partly_on_the_cpu_takes_them_too(library):
    model, x, w = compiled(SQUARE.replace("Relu", "Asinh")), whole_numbers(5, 32), whole_numbers(32, 32)
    y = library.tensor(x)
    assert model.run({"x": library.tensor(x), "w": library.tensor(w)}, into={"y": y})["y"] is y
    np.testing.assert_allclose(library.fetch(y), np.arcsinh(x @ w), 1e-6)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_they_stay_on_the_device_through_a_branch(library, crossings):
    text = """g (float[n,32] x, bool is_wanted) => (float[n,32] y, float[n,32] same) {
        y = If(is_wanted) <
            then_branch = yes () => (float[n,32] a) { a = MatMul(x, w) },
            else_branch = no () => (float[n,32] b) { b = Identity(x) }>
        same = Identity(y)
    }"""
    model, x = compiled(text, w=(w := whole_numbers(32, 32))), whole_numbers(5, 32)
    lent_x, y, same, short = (library.tensor(each) for each in (x, x, x, x[:2]))
    for is_wanted in (True, False, True):
        crossings.clear()
        model.run({"x": lent_x, "is_wanted": np.array(is_wanted)}, into={"y": y, "same": same})
        assert not [shape for _, shape in crossings if shape == x.shape]
        for buffer in (y, same):
            np.testing.assert_array_equal(library.fetch(buffer), x @ w if is_wanted else x)
    for into, complaint in (
        ({"y": lent_x}, "that of 'x'"),
        ({"y": y, "same": y}, "that of 'y'"),
        ({"y": short}, "shape"),
    ):
        with pytest.raises(conrod.InputError, match=complaint):
            model.run({"x": lent_x, "is_wanted": np.array(True)}, into=into)


def test_a_model_that_takes_a_sequence_takes_them_too(library):
    text = """g (float[5,32] x, seq(float[32,32]) ws) => (float[5,32] y) {
        zero = Constant<value_int = 0>() w = SequenceAt(ws, zero) y = MatMul(x, w)
    }"""
    x, w = whole_numbers(5, 32), whole_numbers(32, 32)
    np.testing.assert_array_equal(compiled(text).run({"x": library.tensor(x), "ws": [w]})["y"], x @ w)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "CPUExecutionProvider"])
def test_onnx_runtimes_binding_takes_their_addresses(library, crossings, provider):
    session = ort.InferenceSession(parse(SQUARE).SerializeToString(), providers=[provider])
    x, w, binding = whole_numbers(5, 32), whole_numbers(32, 32), session.io_binding()
    lent_x, y = library.tensor(x), library.tensor(x)
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, lent_x.address)
    binding.bind_cpu_input("w", w)
    binding.bind_output("y", "cuda", 0, np.float32, x.shape, y.address)
    session.run_with_iobinding(binding)
    assert session.get_providers()[0] == provider
    assert sum(shape == x.shape for _, shape in crossings) == (0 if "CUDA" in provider else 2)
    (value,) = binding.get_outputs()
    assert (value.device_name(), value.data_ptr(), value.shape()) == ("cuda", y.address, [5, 32])
    np.testing.assert_array_equal(library.fetch(y), relu(x @ w))

    binding.bind_ortvalue_input("x", value)  # As a state that is fed back.
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], relu(relu(x @ w) @ w))
    binding.bind_input("x", "cuda", 0, np.int32, x.shape, lent_x.address)
    with pytest.raises(conrod.InputError, match="must have type float32, but has type int32"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("library", ["own stream"], indirect=True)
@pytest.mark.parametrize(
    ("declared", "node", "count"),
    [("float[4]", "Neg(x)", 4), ("float", "Neg(x)", 1), ("float[]", "Neg(x)", 4), ("optional(float[4])", None, 4)],
)
def test_any_tensor_input_may_be_bound_and_waited_for(library, declared, node, count):
    nodes = f"y = {node}" if node else "given = OptionalGetElement(x) y = Neg(given)"
    content = parse(f"g ({declared} x) => (float[] y) {{ {nodes} }}").SerializeToString()
    session = ort.InferenceSession(content, providers=["CUDAExecutionProvider"])
    x, binding = library.tensor(np.ones(count, np.float32)), session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.address)
    binding.bind_output("y")
    for value in (3, 7):
        library.fill(x, np.full(count, value, np.float32))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].ravel().tolist() == [-value] * count


@pytest.fixture
def torch(monkeypatch):
    """A build without CUDA can still hold a tensor there, though it cannot compute with it."""
    torch = pytest.importorskip("torch")
    if torch.backends.cuda.is_built() and installing.is_simulated():
        pytest.skip("this PyTorch needs a real driver")
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: 0, raising=False)
    return torch


def test_pytorchs_are_read_without_an_export(library, torch, monkeypatch):
    def refuse(tensor, **options):
        raise BufferError("it was exported")

    def run(**changes):
        return model.run({"x": x, "w": w} | changes, into={"y": y})["y"]

    arrays = whole_numbers(32, 32), whole_numbers(32, 32), whole_numbers(32, 32)
    lent = [*map(library.tensor, arrays), library.tensor(arrays[0].T), library.tensor(arrays[0].astype(np.float16))]
    x, w, y, transposed, narrow = (torch.from_dlpack(each.__dlpack__()) for each in lent)
    monkeypatch.setattr(torch.Tensor, "__dlpack__", refuse)
    model = compiled()
    for _ in range(3):
        assert run() is y
        np.testing.assert_array_equal(library.fetch(lent[2]), relu(arrays[0] @ arrays[1]))
    for unusual in (transposed, narrow):
        with pytest.raises(conrod.InputError, match="it was exported"):
            run(x=unusual)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: 7)
    with pytest.raises(conrod.InputError, match="it was exported"):
        run()


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_run_waits_for_pytorchs_stream(torch, has_own_stream):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU")
    model, w, x = compiled(), torch.eye(32, device="cuda"), torch.zeros(4, 32, device="cuda")
    for turn in range(1, 5):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
            torch.cuda._sleep(20_000_000)
            x.fill_(turn)
            assert (model.run({"x": x, "w": w})["y"] == turn).all()
