"""RNN, GRU and LSTM with every attribute and input, compiled and interpreted, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import conrod
from conrod.errors import InputError, ModelError
from tests.frontends.support import assert_agree, floats, load, peer, run, run_graph
from tests.frontends.test_real_models import shared

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, UNITS = 5, 19


def layer(cell, given="", opset=14, dtype=np.float32, **attributes):
    """A model with free steps and batch. `given` names its optional inputs."""
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[cell] * UNITS
    shapes = {"w": (rows, FEATURES), "r": (rows, UNITS), "b": (2 * rows,), "p": (3 * UNITS,)}
    names = ["x", "w", "r", *(name if name in given else "" for name in ("blhcp" if cell == "LSTM" else "blh"))]
    weights = [
        numpy_helper.from_array((0.3 * floats(directions, *shape, seed=seed)).astype(dtype), name)
        for seed, (name, shape) in enumerate(shapes.items())
        if name in names
    ]
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    free = {"x": [None, None, FEATURES], "l": [None], "h": [None, None, UNITS], "c": [None, None, UNITS]}
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT32 if name == "l" else element, shape)
        for name, shape in free.items()
        if name in names
    ]
    outputs = ["y", "last_h", "last_c"][: 2 + (cell == "LSTM")]
    node = helper.make_node(cell, names, outputs, **{"hidden_size": UNITS} | attributes)
    results = [helper.make_tensor_value_info(name, element, None) for name in outputs]
    graph = helper.make_graph([node], "layer", inputs, results, weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def inputs(model, steps, batch):
    directions = model.graph.initializer[0].dims[0]
    state = (directions, batch, UNITS)
    arrays = {"x": floats(steps, batch, FEATURES), "h": floats(*state, seed=1), "c": floats(*state, seed=2)}
    arrays["l"] = np.arange(batch, dtype=np.int32) * 3 % (steps + 1)
    return {each.name: arrays[each.name] for each in model.graph.input}


def check(model):
    graph, expected = load(model), peer(model)
    compiled = conrod.compile(model.SerializeToString())
    for feeds in (inputs(model, 6, 5), inputs(model, 3, 2)):
        assert_agree(run_graph(graph, feeds), expected(feeds))
        assert_agree(compiled.run(feeds), expected(feeds))


@pytest.mark.parametrize(
    ("cell", "direction", "given"),
    [
        *itertools.product(GATES, ["forward"], [""]),
        *itertools.product(GATES, ["reverse"], ["bc"]),
        *itertools.product(GATES, ["bidirectional"], ["blhcp"]),
    ],
)
def test_directions_and_optional_inputs(cell, direction, given):
    check(layer(cell, given, direction=direction))


@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
        ("GRU", {"clip": 0.4, "opset": 7}),
        ("RNN", {"clip": 0.4, "opset": 22}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softplus"], "direction": "bidirectional"}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"]}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": ["HardSigmoid", "Elu", "Tanh", "Affine", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.9, 0.1, 0.2, 1.1],
                "activation_beta": [0.4, 0.5, 0.7],
            },
        ),
    ],
)
def test_attributes(cell, attributes):
    check(layer(cell, "blhcp", **attributes))


@pytest.mark.parametrize("cell", GATES)
def test_batch_first_is_the_same_layer_transposed(cell):
    plain, batch_first = (layer(cell, "blhcp", direction="bidirectional", layout=layout) for layout in (0, 1))
    feeds = inputs(plain, 6, 3)
    sequence, *states = peer(plain)(feeds)
    expected = [sequence.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_agree(run(batch_first, {k: v.swapaxes(0, 1) if v.ndim > 1 else v for k, v in feeds.items()}), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (np.float64, 1e-5)])
def test_other_types(dtype, tolerance):
    model = layer("LSTM", "bhcp")
    feeds = inputs(model, 6, 2)
    compiled = conrod.compile(layer("LSTM", "bhcp", dtype=dtype).SerializeToString())
    results = compiled.run({name: array.astype(dtype) for name, array in feeds.items()})
    for actual, expected in zip(results.values(), peer(model)(feeds), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_without_steps_the_states_stay_and_an_empty_batch_has_none(steps, batch):
    model = layer("LSTM", "bhc")
    feeds = inputs(model, steps, batch)
    expected = [np.zeros((steps, 1, batch, UNITS), np.float32), feeds["h"], feeds["c"]]
    assert_agree(conrod.compile(model.SerializeToString()).run(feeds), expected)


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range_is_an_error(length):
    model = layer("GRU", "l")
    feeds = inputs(model, 4, 2) | {"l": np.array([1, length], np.int32)}
    for runner in (conrod.compile(model.SerializeToString()).run, lambda feeds: run(model, feeds)):
        with pytest.raises(InputError, match=f"length {length} in an input of 4 steps"):
            runner(feeds)


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({"hidden_size": 3}, "for 19 hidden units, not 3"),
        ({"direction": "sideways"}, "must be one of"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"activations": ["Tanh", "Gelu"]}, "'Gelu' is not an activation"),
        ({"clip": -1.0}, "must be positive"),
    ],
)
def test_bad_attributes(attributes, complaint):
    with pytest.raises(ModelError, match=complaint):
        load(layer("GRU", **attributes))


def test_a_published_speech_enhancer():
    path = shared("models/onnx/gtcrn.onnx")
    model = conrod.compile(path)
    feeds = {each.name: floats(*each.shape) for each in model.inputs}
    assert_agree(model.run(feeds), peer(onnx.load(path))(feeds))
