"""One small function for each standard operator, by family. Importing a family registers it."""

from conrod.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    constants,
    control,
    indexing,
    normalization,
    products,
    reductions,
    shapes,
    windows,
)
from conrod.frontends.onnx.registry import LOWERINGS

__all__ = ["LOWERINGS"]
