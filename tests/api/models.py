"""Small ONNX models whose results are easily worked out."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

WIDTH = 96


def parse(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(rows="rows", *, width=WIDTH, seed=1):
    """A model of relu(x @ w), and that function."""
    w = random(width, width, seed=seed)
    text = (
        f"dense (float[{rows}, {width}] x) => (float[{rows}, {width}] y) {{ product = MatMul(x, w) y = Relu(product) }}"
    )
    # Not `@`: a product in OpenBLAS never ends if another thread forks meanwhile.
    return parse(text, w=w), lambda x: np.maximum(np.einsum("ik,kj->ij", x, w, dtype=np.float64), 0)


def pair(shape="batch, length"):
    return parse(
        f"""pair (float[{shape}] a, float[{shape}] b) => (float[{shape}] total, float[{shape}] difference) {{
            total = Add(a, b)
            difference = Sub(a, b)
        }}"""
    )


def save(model, path, *, external=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external is not None, location=external)
    return path


def assert_computes(model, function, rows):
    x = random(rows, model.inputs[0].shape[1], seed=rows)
    np.testing.assert_allclose(model.run(x)["y"], function(x), rtol=1e-4, atol=1e-4)
