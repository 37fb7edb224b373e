"""Optional tensors that hold one number for each channel."""

from __future__ import annotations

from conrod.ir import Value
from conrod.nn.arguments import require_shape
from conrod.ops import Builder


def per_channel(builder: Builder, primitive: str, x: Value, name: str, vector: Value | None) -> Value:
    """Combines `x` with a vector that runs along its axis 1."""
    if vector is None:
        return x
    require_shape(name, vector, x.shape[1:2])
    return builder.call(primitive, x, builder.reshape(vector, (x.shape[1], *[1] * (x.rank - 2))))
