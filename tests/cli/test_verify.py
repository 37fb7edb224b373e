"""`conrod verify` finds the faults that are planted here, and none where there is only rounding."""

import dataclasses
import shlex

import numpy as np
import onnx
import pytest

from conrod import ops
from conrod.frontends.onnx.registry import LOWERINGS
from conrod.ir import sizes
from conrod.passes import pipeline, weights
from conrod.passes.driver import rewriting
from conrod.plan.control import ControlSteps
from conrod.planning import arena, placement
from conrod.runtime import staged
from conrod.solvers.cpu import SOLVERS
from tests.api.models import parse, random, save

NETWORK = """g (float[n, 3, 8, 8] x) => (float[n, 4] y) {
    [conv] c = Conv<pads = [1, 1, 1, 1]>(x, filters)
    [norm] b = BatchNormalization(c, gain, offset, offset, variance)
    [leak] r = LeakyRelu<alpha = 0.1>(b)
    [pool] p = GlobalAveragePool(r)
    [shape] s = Shape<end = 2>(p)
    [flat] f = Reshape(p, s)
    [dense] d = MatMul(f, w)
    [squash] t = Tanh(d)
    [soft] y = Softmax(t)
}"""
WEIGHTS = {
    "filters": random(16, 3, 3, 3),
    "gain": random(16, seed=1),
    "offset": random(16, seed=2),
    "variance": 1 + abs(random(16, seed=3)),
    "w": random(16, 4, seed=4) / 8,
}
# The product is in a branch, in a loop, and in a stage whose sizes depend on the data.
DYNAMIC = {
    "branch": """g (float[2, 16] x) => (float[2, 4] y) {
        top = ReduceMax<keepdims = 0>(x) zero = Constant<value_float = 0.0>() c = Greater(top, zero)
        y = If(c) <then_branch = t () => (float[] a) { [dense] d = MatMul(x, w) [squash] a = Tanh(d) },
                   else_branch = e () => (float[] b) { b = MatMul(x, w) }>
    }""",
    "loop": """g (float[2, 16] x) => (float[2, 16] y) {
        n = Constant<value_int = 40>()
        l = Loop(n, "", x) <body = b (int64 i, bool c, float[2, 16] h) => (bool c, float[2, 16] o) {
            [dense] d = MatMul(h, w) [squash] a = Tanh(d) t = Concat<axis = 1>(a, a, a, a) o = Add(t, x)
        }>
        y = Neg(l)
    }""",
    "sizes in data": """g (float[8, 16] x) => (float[?, 4] y) {
        axes = Constant<value_ints = [1]>() total = ReduceSum<keepdims = 0>(x, axes)
        zero = Constant<value_float = 0.0>() keep = Greater(total, zero) rows = Compress<axis = 0>(x, keep)
        [dense] d = MatMul(rows, w) [squash] y = Tanh(d)
    }""",
    "deciding value": """g (float[16, 16, 16] x, int64[1] axes) => (float[16, 4] y) {
        rows = ReduceMean<keepdims = 0>(x, axes) [dense] d = MatMul(rows, w) [squash] y = Tanh(d)
    }""",
}


@pytest.fixture
def verify(conrod, folder):
    def verify(text, *options, external=None, **inputs):
        save(
            parse(text, **{name: w for name, w in WEIGHTS.items() if f" {name}" in text}),
            folder / "m.onnx",
            external=external,
        )
        np.savez("in.npz", **inputs)
        return conrod("verify", "m.onnx", "--threads", "1", *options, *(["--inputs", "in.npz"] if inputs else []))

    return verify


@pytest.fixture
def plant_in_solver(monkeypatch):
    """The product forgets its epilogue, which it has only while its own result is no output."""

    def plant(applies=lambda layer: True):
        def offers(layer, target, right=SOLVERS["matmul"]):
            return right(
                dataclasses.replace(layer, epilogue=None) if applies(layer) and not layer.extras else layer, target
            )

        monkeypatch.setitem(SOLVERS, "matmul", offers)

    return plant


@pytest.fixture
def plant_in_pass(monkeypatch):
    def plant(rule):
        *early, last = pipeline.PIPELINE
        monkeypatch.setattr(
            pipeline, "PIPELINE", (*early[:3], pipeline.Pass("planted", rewriting(rule)), *early[3:], last)
        )

    return plant


def tanh_to_sigmoid(rewriter, y):
    is_tanh = isinstance(y.op, ops.Pointwise) and y.op.formula.primitive == "tanh"
    return rewriter.call("sigmoid", *y.operands) if is_tanh else None


def assert_blames(ending, kind, name, tensor=None):
    fault = ending.json["fault"]
    assert (ending.status, ending.json["result"]) == (1, "fault")
    assert (fault["kind"], fault["name"]) == (kind, name)
    assert tensor in (None, fault["tensor"])


def example_nodes():
    model = onnx.load("conrod-fault.onnx")
    onnx.checker.check_model(model)
    return [node.name for node in model.graph.node]


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
@pytest.mark.parametrize("text", [NETWORK, *DYNAMIC.values()], ids=["network", *DYNAMIC])
def test_a_sound_model_agrees(verify, folder, text, against):
    ending = verify(text, "--json", "--against", against)
    assert (ending.status, ending.json["result"], ending.json["fault"]) == (0, "agree", None)
    assert ending.json["steps"] > 0
    assert ending.json["passes"] == len(pipeline.PIPELINE)
    assert not list(folder.glob("conrod-fault*"))


def test_the_tensors_that_fusion_leaves_are_compared(verify):
    errors = {each["name"]: each["error"] for each in verify(NETWORK, "--json").json["tensors"]}
    assert list(errors) == ["r", "p", "t", "y"]
    assert 0 < max(errors.values()) < 1e-6


def test_a_fault_in_a_solver_is_shown_by_a_small_model(verify, conrod, plant_in_solver, monkeypatch):
    plant_in_solver()
    ending = verify(NETWORK, "--shape", "x=2,3,8,8", external="weights")
    assert ending.status == 1
    assert "The first tensor that differs is 't'. The fault lies in the solver 'matmul'." in ending.out
    assert example_nodes() == ["dense", "squash"]
    again = shlex.split(ending.out.splitlines()[-1])[1:]
    assert_blames(conrod(*again, "--json", "-o", "again.onnx"), "solver", "matmul", "t")
    monkeypatch.setitem(SOLVERS, "matmul", SOLVERS["matmul"].__defaults__[0])
    assert conrod(*again).status == 0


def test_an_example_keeps_the_free_sizes_that_the_fault_needs(verify, plant_in_solver):
    plant_in_solver(lambda layer: not sizes.is_static(layer.output.shape))
    assert verify(NETWORK).status == 0
    assert_blames(verify(NETWORK, "--json", "--shape", "x=2,3,8,8"), "solver", "matmul")
    assert example_nodes() == ["dense", "squash"]


def test_an_example_grows_until_it_shows_the_fault(verify, plant_in_solver):
    plant_in_solver(lambda layer: layer.follower is not None)
    assert_blames(verify(NETWORK, "--json"), "solver", "matmul")
    assert {"dense", "squash", "soft"} <= set(example_nodes()) - {"conv"} == set(example_nodes())


def test_a_fault_in_a_pass_is_found(verify, monkeypatch):
    right = weights._unless_overflow
    monkeypatch.setattr(weights, "_unless_overflow", lambda *arguments: right(*arguments) * np.float32(1.002))
    ending = verify(NETWORK, "--json")
    assert_blames(ending, "pass", "fold-into-weights")
    assert example_nodes() == ["conv", "norm"]
    assert ending.json["example"] == {"model": "conrod-fault.onnx", "inputs": "conrod-fault.npz", "nodes": 2}


def test_a_fault_that_no_output_shows_is_found(verify, plant_in_pass):
    plant_in_pass(tanh_to_sigmoid)
    ending = verify("g (float[4, 9] x) => (int64[4, 1] y) { t = Tanh(x) y = ArgMax<axis = 1>(t) }", "--json")
    assert_blames(ending, "pass", "planted", "t")
    assert ending.json["outputs"][0]["error"] == 0


@pytest.mark.parametrize("name", DYNAMIC)
@pytest.mark.parametrize("where", ["pass", "solver"])
def test_faults_are_found_in_stages_and_bodies(verify, plant_in_pass, plant_in_solver, name, where):
    plant_in_pass(tanh_to_sigmoid) if where == "pass" else plant_in_solver()
    ending = verify(DYNAMIC[name], "--json")
    assert_blames(ending, where, "planted" if where == "pass" else "matmul")
    assert "squash" in ending.json["fault"]["nodes"]
    assert ending.json["example"]["nodes"] <= 2


def test_a_fault_in_a_lowering_is_found_against_onnx_runtime(verify, monkeypatch):
    right = LOWERINGS["LeakyRelu"]
    monkeypatch.setitem(LOWERINGS, "LeakyRelu", lambda node, x: right(dataclasses.replace(node, attributes={}), x))
    assert verify(NETWORK).status == 0
    assert_blames(verify(NETWORK, "--json", "--against", "onnxruntime"), "lowering", "LeakyRelu", "r")
    assert example_nodes() == ["leak"]


def test_a_lowering_is_blamed_even_if_it_was_folded_away(verify, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Abs", lambda node, inputs: inputs)
    text = "g (float[2, 16] x) => (float[2, 4] y) { a = Abs( w) y = MatMul(x, a) }"
    assert_blames(verify(text, "--json", "--against", "onnxruntime"), "lowering", "Abs", "a")


def test_a_tensor_in_the_wrong_place_is_not_blamed_on_its_reader(verify, monkeypatch):
    monkeypatch.setattr(placement, "view_offset", lambda op, layout: 0)
    text = "g (float[2, 32] x) => (float[2, 4] y) { a, b = Split<axis = 1, num_outputs = 2>(x) y = MatMul(b, w) }"
    assert_blames(verify(text, "--json"), "plan", "placement", "b")


def test_stages_that_are_joined_wrongly_are_not_taken_for_rounding(verify, monkeypatch):
    right = staged.StagedRun._launch
    monkeypatch.setattr(
        staged.StagedRun, "_launch", lambda *arguments: [each[::-1].copy() for each in right(*arguments)]
    )
    assert_blames(verify(DYNAMIC["sizes in data"], "--json"), "plan", "stages", "y")


@pytest.mark.parametrize(
    "tail",
    [
        "k = Constant<value_float = 30000.0>() m = Mul(d, k) y = Sin(m)",
        "k = Constant<value_float = 3000000.0>() m = Mul(d, k) f = Floor(m) y = Cos(f)",
    ],
)
@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_magnified_rounding_is_no_fault(verify, tail, against):
    text = f"g (float[64, 16] x) => (float[64, 4] y) {{ t = Tanh(x) d = MatMul(t, w) {tail} }}"
    ending = verify(text, "--json", "--against", against)
    assert (ending.status, ending.json["result"], ending.json["first_difference"]["name"]) == (1, "rounding", "y")
    assert "No fault" in verify(text).out
    assert verify(text, "--tolerance", "2").status == 0


def test_ties_in_a_quantised_model_are_no_failure(verify):
    text = """g (float[64, 16] x) => (float[64, 16] y) {
        s = Constant<value_float = 0.1>() t = Constant<value_float = 0.6>() c = Constant<value_float = 0.3>()
        q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) a = Add(d, c)
        r = QuantizeLinear(a, t) y = DequantizeLinear(r, t)
    }"""
    x = np.abs(8 * random(64, 16))
    ending = verify(text, "--json", x=x)
    assert (ending.status, ending.json["result"]) == (0, "ties")
    assert verify(text, "--tolerance", "1e-4", x=x).status == 1


def test_a_rewrite_that_rounds_better_than_the_source_is_no_fault(verify):
    text = """g (float[4, 16] x) => (float[4, 16] y) {
        axes = Constant<value_ints = [1]>() m = ReduceMean(x, axes) s = Mul(x, x) q = ReduceMean(s, axes) n = Mul(m, m)
        v = Sub(q, n) r = Sqrt(v) d = Sub(x, m) k = Div( gain, r) e = Mul(d, k) y = Add(e, offset)
    }"""
    assert verify(text, "--json", x=100 + random(4, 16)).json["result"] == "rounding"


def test_the_peers_own_rounding_is_no_fault(verify):
    text = "g (float[64] x) => (float[64] y) { y = Sigmoid(x) }"
    assert "the peer's rounding" in verify(text, "--against", "onnxruntime", x=random(64) - 16).out


def test_the_peer_may_keep_more_digits_of_a_half_float_than_it_shows(verify):
    text = "g (float16[4] x) => (float16[4] y) { e = Exp(x) y = Log(e) }"
    assert verify(text, "--json", "--against", "onnxruntime", x=np.float16([1e-4] * 4)).json["fault"] is None


def test_a_loop_that_is_put_together_wrongly_is_found(verify, monkeypatch):
    right = ControlSteps.repeat_loop
    monkeypatch.setattr(ControlSteps, "repeat_loop", lambda steps, count, jump: right(steps, count, 1))
    assert_blames(verify(DYNAMIC["loop"], "--json"), "plan", "control flow")


def test_buffers_that_overlap_are_found(verify, monkeypatch):
    monkeypatch.setattr(arena, "check", lambda *arguments: None)
    monkeypatch.setattr(arena, "stack", lambda nbytes, *_, right=arena.stack: piled(*right(nbytes, *_)))

    def piled(buffers, numbers):
        return tuple(buffer._replace(nbytes=4096, below=()) for buffer in buffers), numbers

    text = "g (float[4, 4] x) => (float[4, 4] y) { a = Softmax(x) b = MatMul(x, x) y = MatMul(a, b) }"
    assert_blames(verify(text, "--json"), "plan", "arena", "y")


def test_values_that_are_not_finite_are_no_fault(verify):
    x = random(1, 3, 8, 8)
    x[0, 0, 0, :2] = np.nan, np.inf
    assert verify(NETWORK, x=x).status == 0


def test_half_floats_have_their_own_tolerance(verify):
    text = "g (float16[8, 8] x) => (float16[8, 8] y) { p = MatMul(x, x) e = Erf(p) m = Mul(e, p) y = Softmax(m) }"
    ending = verify(text, "--json")
    assert (ending.status, ending.json["outputs"][0]["tolerance"]) == (0, 8 / 1024)


def test_random_numbers_agree_only_with_the_reference(verify):
    text = "g (float[64] x) => (float[64] y) { r = RandomUniformLike(x) y = Add(x, r) }"
    assert verify(text).status == 0
    assert verify(text, "--json", "--against", "onnxruntime").json["result"] == "random"


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_strings_sequences_and_fed_weights(verify, against):
    text = """g (string[2] s, float[2, 16] x, float[16, 4] w) => (string[2] t, seq(float[2, 4]) y) {
        t = Identity(s) d = MatMul(x, w) y = SequenceConstruct(d, d)
    }"""
    ending = verify(text, "--against", against, s=np.array(["a", "b"]), x=random(2, 16), w=random(16, 4))
    assert (ending.status, ending.err) == (0, "")


@pytest.mark.parametrize("options", [("--against", "abacus"), ("--tolerance", "nan"), ("--tolerance", "-1")])
def test_bad_options_are_refused(verify, options):
    assert verify(NETWORK, *options).status == 2
