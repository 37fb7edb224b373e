"""Ways to make small models and to run them, here and in ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest

from conrod.frontends import read_model
from conrod.ir import sizes, verify
from conrod.ops import interpret
from conrod.ops.interpreter import bind_symbols

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FULL = os.environ.get("CONROD_TEST_FULL") == "1"


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def read(model, folder=None):
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return read_model(content, folder=folder, label="model.onnx")


def free_shapes(source, lower=1):
    """The declared shapes, with a symbol of its own for each free size."""
    return {
        each.name: tuple(
            size if isinstance(size, int) else sizes.symbol(f"{each.name}{axis}", lower)
            for axis, size in enumerate(each.shape)
        )
        for each in source.inputs
    }


def load(model, outputs=None, lower=1, folder=None):
    source = read(model, folder)
    graph = source.to_graph(free_shapes(source, lower), outputs)
    verify(graph)
    return graph


def run(model, feeds, folder=None):
    """Runs a model that is imported for exactly these inputs' shapes."""
    source = read(model, folder)
    feeds = {each.name: np.asarray(feeds[each.name]) for each in source.inputs}
    graph = source.to_graph({name: array.shape for name, array in feeds.items()})
    return run_graph(graph, feeds)


def run_graph(graph, feeds):
    """Runs a graph, and checks that its results have the shapes that were inferred."""
    verify(graph)
    results = interpret(graph, feeds)
    for name, value in graph.outputs.items():
        assert results[name].shape == sizes.evaluate_shape(value.shape, bind_symbols(graph, feeds))
    return results


def peer(model):
    """A function that runs the model in ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: session.run(None, feeds)


def assert_agree(results, expected):
    for actual, wanted in zip(results.values(), expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(actual, wanted)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
