"""Programs written for ONNX Runtime behave alike on both engines."""

import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import conrod
import conrod.compat.onnxruntime as ours
from conrod.compat import lenient
from tests.api.models import dense, parse, random, save

theirs = pytest.importorskip("onnxruntime")

W, X = random(3, seed=1), random(2, 3)
SHIFT = "shift (float[n, 3] x, float[3] w) => (float[m, ?] y, int64[?] s) { t = Add(x, w) y = Relu(t) s = Shape(x) }"
CONTAINERS = """g (seq(float[3]) x, optional(float[3]) z) => (seq(float[3]) y, bool h) {
    y = Identity(x) h = OptionalHasElement(z)
}"""


@pytest.fixture(params=[ours, theirs], ids=["conrod", "onnxruntime"])
def ort(request):
    return request.param


@pytest.fixture
def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


@pytest.fixture
def session(ort):
    return ort.InferenceSession(content(SHIFT, w=W))


def content(text, **weights):
    return parse(text, **weights).SerializeToString()


def signature(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(each.name, each.type, each.shape) for each in arguments] for arguments in lists]


@pytest.mark.parametrize(
    "text",
    [
        SHIFT,
        "g (float[n, ?] x) => (float[] y) { y = Neg(x) }",
        "g (float[] x) => (float[] y) { y = Neg(x) }",
        "g (double[-1, 2] x) => (double[-1, 2] y) { y = Neg(x) }",
        "g (float16[n, 2] x) => (float16[] y) { y = Concat<axis = 0>(x, x) }",
        "g (int32[3, 2] x) => (int32[n, 2] y, int32[n, 2] y) { y = Neg(x) }",
        "g (string[2] x) => (string[2] y) { y = Identity(x) }",
        CONTAINERS,
        "g (float[n, 2] x) => (int64[] y) { y = NonZero(x) }",
        "g (int64 x) => (bool y) { y = Equal(x, x) }",
    ],
)
@pytest.mark.parametrize("ir_version", [3, 9])
def test_signatures_agree(text, ir_version):
    model = parse(text, **({"w": W} if text == SHIFT else {}))
    model.ir_version = ir_version
    mine, other = (signature(each.InferenceSession(model.SerializeToString())) for each in (ours, theirs))
    assert mine == other


def test_metadata_agrees():
    model = parse(SHIFT, w=W)
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "maker", "org", "whole", "inner"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    for _ in range(2):
        mine, other = (each.InferenceSession(model.SerializeToString()).get_modelmeta() for each in (ours, theirs))
        assert vars(mine) == {name: getattr(other, name) for name in dir(other) if not name.startswith("_")}
        model.model_version = 7


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_every_setting_exists_with_its_default(kind):
    mine, other = getattr(ours, kind)(), getattr(theirs, kind)()
    settings = [name for name in dir(other) if not name.startswith("_") and not callable(getattr(other, name))]
    assert settings
    for name in settings:
        default = getattr(other, name)
        assert getattr(mine, name) == getattr(default, "value", default)
        setattr(mine, name, getattr(mine, name))
    with pytest.raises(AttributeError):
        mine.intra_op_threads = 2


@pytest.mark.parametrize("kind", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_enumerations_agree(kind):
    mine, other = ({k: int(v) for k, v in getattr(each, kind).__members__.items()} for each in (ours, theirs))
    assert mine == other


def test_outputs_come_as_a_list_in_the_order_asked_for(session):
    for names in (None, []):
        y, s = session.run(names, {"x": X})
        np.testing.assert_array_equal(y, np.maximum(X + W, 0))
    results = session.run(output_names=("s", "y", "s"), input_feed={"x": X}, run_options=None)
    assert type(results) is list
    assert [each.tolist() for each in results] == [s.tolist(), y.tolist(), [2, 3]]


def test_lists_take_the_inputs_type(ort, session):
    for feed in ([[1, 2, 3]], [np.float32([1, 2, 3])], ort.OrtValue.ortvalue_from_numpy(np.float32([[1, 2, 3]]))):
        (y,) = session.run(["y"], {"x": feed})
        assert y.dtype == np.float32
        np.testing.assert_array_equal(y, np.maximum(np.float32([[1, 2, 3]]) + W, 0))


def test_sequences_are_lists_and_an_optional_may_be_left_out(ort):
    session = ort.InferenceSession(content(CONTAINERS))
    for optional, is_there in [({}, False), ({"z": None}, False), ({"z": W}, True)]:
        y, h = session.run(None, {"x": [W, 2 * W], **optional})
        assert (type(y), h) == (list, is_there)
        np.testing.assert_array_equal(y, [W, 2 * W])


def test_strings_come_in_any_form_and_go_as_objects(ort):
    session = ort.InferenceSession(content("g (string[2] x) => (string[4] y) { y = Concat<axis = 0>(x, x) }"))
    for x in (["a", "é"], np.array(["a", "é"]), np.array(["a", "é"], object)):
        (y,) = session.run(None, {"x": x})
        assert (y.dtype, y.tolist()) == (object, ["a", "é"] * 2)


def test_a_scalar_may_come_as_a_vector_of_one(ort):
    session = ort.InferenceSession(content("g (int64 k, int64[2] x) => (int64[2] y) { y = Mul(x, k) }"))
    for k in (np.array(3), np.array([3]), [3]):
        assert session.run(None, {"k": k, "x": [1, 2]})[0].tolist() == [3, 6]


def test_an_input_without_a_rank_takes_any(ort):
    session = ort.InferenceSession(content("g (float[] x) => (float[] y) { y = Neg(x) }"))
    for x in (X, W, X):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)
    with pytest.raises(ValueError, match="'x'"):
        session.run(None, {})


def test_a_weight_that_is_listed_as_an_input_may_be_fed(ort, tmp_path):
    text = "g (float[n, 96] x, float[96] b) => (float[n, 96] y) { p = MatMul(x, w) y = Add(p, b) }"
    w, b, x = random(96, 96), random(96), random(1, 96)
    session = ort.InferenceSession(save(parse(text, w=w, b=b), tmp_path / "m.onnx", external="weights"))
    for feeds in ({}, {"b": 3 * b}, {}):
        np.testing.assert_allclose(session.run(None, {"x": x, **feeds})[0], x @ w + feeds.get("b", b), atol=1e-4)


def test_options_replace_weights_and_fix_sizes(ort):
    model = parse("g (float[n, ?, 3] x) => (float[n, ?, 3] y) { y = Add(x, w) }", w=W)
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_TIME"
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(2 * W)
    options.add_free_dimension_override_by_name("n", 1)
    options.add_free_dimension_override_by_denotation("data_time", 2)
    options.add_initializer("w", value)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model.SerializeToString(), sess_options=options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [1, 2, 3]
    np.testing.assert_array_equal(session.run(None, {"x": X[None]})[0][0], X + 2 * W)
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")


@pytest.mark.parametrize(
    ("names", "feeds", "kind"),
    [
        (None, {"x": X.astype(np.float64)}, "InvalidArgument"),
        (None, {"x": X, "q": X}, "InvalidArgument"),
        (None, {"x": W}, "InvalidArgument"),
        (None, {"x": X[:, :2]}, "InvalidArgument"),
        (["t"], {"x": X}, "InvalidArgument"),
        (None, {"x": None}, "Fail"),
        (None, {}, ValueError),
        (None, {"x": [[1, 2, 3], [1]]}, RuntimeError),
        ("y", {"x": X}, TypeError),
    ],
)
def test_a_bad_run_raises_the_same_exception(session, errors, names, feeds, kind):
    with pytest.raises(getattr(errors, kind) if isinstance(kind, str) else kind):
        session.run(names, feeds)


def test_a_bad_model_raises_the_same_exception(ort, errors, tmp_path):
    unknown = parse("g (float[2] x) => (float[2] y) { y = acme.Mystery(x) }")
    unknown.opset_import.add(domain="acme", version=1)
    for model, kind in [
        (str(tmp_path / "absent.onnx"), errors.NoSuchFile),
        (b"junk", errors.InvalidProtobuf),
        (unknown.SerializeToString(), errors.Fail),
        (3, TypeError),
    ]:
        with pytest.raises(kind):
            ort.InferenceSession(model)


def test_a_seed_repeats_random_numbers(monkeypatch):
    monkeypatch.setattr(ours.session, "_seed", None)
    ours.set_seed(5)
    model = content("g (float[3] x) => (float[3] y) { y = RandomUniformLike(x) }")
    np.testing.assert_array_equal(*(ours.InferenceSession(model).run(None, {"x": W}) for _ in range(2)))


def test_exceptions_are_conrods_too():
    with pytest.raises(conrod.ModelError, match="not a model"):
        ours.InferenceSession(b"junk")
    with pytest.raises(conrod.InputError, match="float64"):
        ours.InferenceSession(content(SHIFT, w=W)).run(None, {"x": X.astype(np.float64)})


def test_terminate_refuses_runs_until_it_is_cleared(ort, session, errors):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail):
        session.run(None, {"x": X}, options)
    options.terminate = False
    assert len(session.run(None, {"x": X}, options)) == 2


def test_terminate_stops_a_run_that_is_under_way():
    body = " ".join(f"x{n + 1} = MatMul(x{n}, x0)" for n in range(200))
    session = ours.InferenceSession(content(f"g (float[2048, 2048] x0) => (float[2048, 2048] x200) {{ {body} }}"))
    options = ours.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(conrod.Cancelled):
        session.run(None, {"x0": np.zeros((2048, 2048), np.float32)}, options)


def test_run_async_calls_back_with_results_or_the_error(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(content(SHIFT, w=W), options)
    session.run_async(["s"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    (s,), data, error = calls.get(timeout=60)
    assert (s.tolist(), data, error) == ([2, 3], "mine", "")
    session.run_async(["s"], {"x": W}, lambda *arguments: calls.put(arguments), 7)
    results, data, error = calls.get(timeout=60)
    assert (results, data) == ([], 7)
    assert "rank" in error


def test_values_describe_and_share_their_arrays(ort, session):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", x.ctypes.data, 24)
    assert (value.is_tensor(), value.has_value(), value.is_tensor_sequence()) == (True, True, False)
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(x, 2 * X)
    np.testing.assert_array_equal(np.from_dlpack(value), 2 * X)
    with pytest.raises(RuntimeError):
        value.update_inplace(W)
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    np.testing.assert_array_equal(y.numpy(), np.maximum(2 * X + W, 0))
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), onnx.TensorProto.BFLOAT16)
    assert bits.data_type() == "tensor(bfloat16)"


def test_bound_memory_is_read_and_written_in_place(session):
    x, y, binding = X.copy(), np.empty_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="absent"):
        binding.bind_cpu_input("absent", x)
    binding.bind_output("s")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, np.maximum(x + W, 0))
    assert [each.tolist() for each in binding.copy_outputs_to_cpu()] == [[2, 3], y.tolist()]
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data


def test_a_state_may_be_bound_as_both_input_and_output(ort):
    session = ort.InferenceSession(content("g (float[3] x) => (float[3] y) { y = Add(x, w) }", w=W))
    state, binding = ort.OrtValue.ortvalue_from_numpy(np.zeros(3, np.float32)), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(2):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), 2 * W)


@pytest.mark.parametrize("arguments", [("cuda", 99, np.float32, [3], 4096), ("cpu", 0, np.float32, [3], 0)])
def test_an_address_that_cannot_be_read_is_refused(arguments):
    with pytest.raises(conrod.InputError):
        ours.InferenceSession(content(SHIFT, w=W)).io_binding().bind_input("x", *arguments)


def test_a_provider_that_is_missing_gives_way_with_a_warning(ort):
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(content(SHIFT, w=W), providers=[("CoreMLExecutionProvider", {"a": 1})])
    assert session.get_providers() == ["CPUExecutionProvider"] == ort.get_available_providers()[-1:]
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}


def test_cuda_is_used_where_it_compiles(monkeypatch):
    asked, compile_on_cpu = [], conrod.compile

    def compile_on_one_gpu(model, *, device, **options):
        asked.append((device, options["threads"]))
        if device == "cuda:1":
            raise conrod.DeviceError("there is one GPU")
        return compile_on_cpu(model, **options)

    monkeypatch.setattr(lenient.api, "compile", compile_on_one_gpu)
    options = ours.SessionOptions()
    options.intra_op_num_threads = 1
    session = ours.InferenceSession(content(SHIFT, w=W), options, ["CUDAExecutionProvider"])
    assert session.get_providers() == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="there is one GPU"):
        session.set_providers(["CUDAExecutionProvider"], [{"device_id": 1}])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert asked == [("cuda:0", 1), ("cuda:1", 1), ("cpu", 1)]


def test_a_warm_start_parses_and_compiles_nothing(tmp_path):
    path = save(dense(2)[0], tmp_path / "m.onnx")
    ours.InferenceSession(path)
    program = f"""
import sys, conrod.compat.onnxruntime as ort
session = ort.InferenceSession({str(path)!r})
session.run(None, {{session.get_inputs()[0].name: [[0] * 96] * 2}}), session.get_outputs(), session.get_modelmeta()
print({{"onnx", "onnxruntime", "llvmlite", "google.protobuf", "conrod.passes"}} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
