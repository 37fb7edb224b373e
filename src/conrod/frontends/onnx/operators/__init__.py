"""One small function for each standard operator, by family. Importing a family registers it."""

from conrod.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    constants,
    control,
    einsum,
    grid_sample,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    shapes,
    windows,
)
from conrod.frontends.onnx.registry import LOWERINGS

__all__ = ["LOWERINGS"]
