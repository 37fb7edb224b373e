"""Small models that several tests share, since OpenCL on a CPU is slow to build each kernel."""

import numpy as np

from tests.api.models import parse, random

SQUARE = "g (float[n,32] x, float[32,32] w) => (float[n,32] y) { p = MatMul(x, w) y = Relu(p) }"
PARTLY_HOSTED = """hosted (float[8, 8] x) => (float[n] y) {
    [square] product = MatMul(x, x)
    [distinct] y = Unique(product)
}"""


def layer(rows=5):
    """A model of relu(x @ w), and that function."""
    w = random(32, 32, seed=1) / 4
    model = parse(f"layer (float[{rows}, 32] x) => (float[{rows}, 32] y) {{ p = MatMul(x, w) y = Relu(p) }}", w=w)
    return model, lambda x: np.maximum(np.einsum("ik,kj->ij", x, w, dtype=np.float64), 0)
