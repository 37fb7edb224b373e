"""Small models with seeded weights, which are written on the spot."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from benchmarks import samples
from benchmarks.samples import Inputs


def save(
    path: Path, nodes: Sequence[onnx.NodeProto], weights: Inputs, inputs: Inputs, output_shape: Sequence[int]
) -> Path:
    """Writes a float32 model whose output is that of its last node."""
    graph = helper.make_graph(
        nodes,
        path.stem,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def perceptron(folder: Path, widths: Sequence[int]) -> tuple[Path, Inputs]:
    """Fully connected layers with ReLU between them, on one row."""
    rng = np.random.default_rng(0)
    nodes, weights = [], {}
    for layer, (before, after) in enumerate(itertools.pairwise(widths)):
        weights[f"weight{layer}"] = _matrix(rng, before, after)
        weights[f"bias{layer}"] = 0.1 * rng.standard_normal(after, dtype=np.float32)
        nodes += [
            helper.make_node("Gemm", [f"x{layer}", f"weight{layer}", f"bias{layer}"], [f"sum{layer}"]),
            helper.make_node("Relu", [f"sum{layer}"], [f"x{layer + 1}"]),
        ]
    inputs = {"x0": samples.signal(1, widths[0])}
    return save(folder / "perceptron.onnx", nodes[:-1], weights, inputs, (1, widths[-1])), inputs


def attention(folder: Path, length: int, *, heads: int = 2, head_size: int = 64) -> tuple[Path, Inputs]:
    """Self-attention as exporters write it, with the whole matrix of scores."""
    rng, width = np.random.default_rng(0), heads * head_size
    weights: Inputs = {"heads": np.array([1, length, heads, head_size]), "scale": np.array(head_size**-0.5, np.float32)}
    nodes = []
    for name, order in (("queries", [0, 2, 1, 3]), ("keys", [0, 2, 3, 1]), ("values", [0, 2, 1, 3])):
        weights[f"to_{name}"] = _matrix(rng, width, width)
        nodes += [
            helper.make_node("MatMul", ["x", f"to_{name}"], [f"flat_{name}"]),
            helper.make_node("Reshape", [f"flat_{name}", "heads"], [f"split_{name}"]),
            helper.make_node("Transpose", [f"split_{name}"], [name], perm=order),
        ]
    nodes += [
        helper.make_node("MatMul", ["queries", "keys"], ["products"]),
        helper.make_node("Mul", ["products", "scale"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["shares"], axis=-1),
        helper.make_node("MatMul", ["shares", "values"], ["y"]),
    ]
    inputs = {"x": samples.signal(1, length, width)}
    return save(folder / f"attention{length}.onnx", nodes, weights, inputs, (1, heads, length, head_size)), inputs


def _matrix(rng: np.random.Generator, rows: int, columns: int) -> NDArray[np.float32]:
    return rng.normal(scale=np.sqrt(2 / rows), size=(rows, columns)).astype(np.float32)
