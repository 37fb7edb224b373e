"""Normalisations. A variance is the mean of the squared deviations, without Bessel's correction."""

from __future__ import annotations

from numpy.typing import ArrayLike

from conrod.errors import InputError
from conrod.ir import Array, Formula, Value, sizes
from conrod.nn import arguments
from conrod.nn.channels import per_channel
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call
from conrod.ops import Builder, Normalize, Pool, Window
from conrod.ops.scalars import call


@primitive
def batch_norm(
    x: ArrayLike,
    *,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """Normalises each channel (axis 1) by the given statistics or, without them, by those of `x`."""
    if (mean is None) != (variance is None):
        raise InputError("mean and variance must be given together")
    tensors = {"x": arguments.array("x", x, 2), "mean": mean, "variance": variance, "scale": scale, "bias": bias}
    return Call(_batch_norm, (arguments.real("epsilon", epsilon, 0),), tensors, solver, threads)


@primitive
def layer_norm(
    x: ArrayLike,
    *,
    axis: int = -1,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """Normalises over `axis` and all axes after it. `scale` and `bias` have the shape of those axes."""
    x = arguments.array("x", x, 1)
    op = Normalize(tuple(range(arguments.axis(axis, x.ndim), x.ndim)), arguments.real("epsilon", epsilon, 0))
    return Call(_layer_norm, (op,), {"x": x, "scale": scale, "bias": bias}, solver, threads)


@primitive
def group_norm(
    x: ArrayLike,
    *,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """Normalises each sample over each of `groups` runs of channels. `scale` and `bias` go by channel."""
    x, groups = arguments.array("x", x, 2), arguments.integer("groups", groups, 1)
    if x.shape[1] % groups:
        raise InputError(f"{x.shape[1]} channels cannot be split into {groups} groups")
    settings = groups, arguments.real("epsilon", epsilon, 0)
    return Call(_group_norm, settings, {"x": x, "scale": scale, "bias": bias}, solver, threads)


@primitive
def local_response_norm(
    x: ArrayLike,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """`x / (k + alpha * m) ** beta`, where `m` is the mean square of `size` channels, from `size // 2` before."""
    numbers = arguments.real("alpha", alpha), arguments.real("beta", beta), arguments.real("k", k)
    settings = arguments.integer("size", size, 1), *numbers
    return Call(_local_response_norm, settings, {"x": arguments.array("x", x, 2)}, solver, threads)


def _batch_norm(
    builder: Builder,
    epsilon: float,
    x: Value,
    mean: Value | None = None,
    variance: Value | None = None,
    **affine: Value,
) -> Value:
    if variance is None:
        normalized = builder.apply(Normalize((0, *range(2, x.rank)), epsilon), x)
    else:
        factor = builder.pointwise(lambda v: call("div", 1, call("sqrt", call("add", v, epsilon))), variance)
        normalized = per_channel(builder, "mul", per_channel(builder, "sub", x, "mean", mean), "variance", factor)
    return _scale_channels(builder, normalized, **affine)


def _layer_norm(builder: Builder, op: Normalize, x: Value, **affine: Value) -> Value:
    y = builder.apply(op, x)
    for name, operation in (("scale", "mul"), ("bias", "add")):
        if name in affine:
            arguments.require_shape(name, affine[name], x.shape[op.axes[0] :])
            y = builder.call(operation, y, affine[name])
    return y


def _group_norm(builder: Builder, groups: int, epsilon: float, x: Value, **affine: Value) -> Value:
    grouped = builder.reshape(x, (x.shape[0], groups, sizes.product(x.shape[1:]) // groups))
    return _scale_channels(
        builder, builder.reshape(builder.apply(Normalize((2,), epsilon), grouped), x.shape), **affine
    )


def _local_response_norm(builder: Builder, size: int, alpha: float, beta: float, k: float, x: Value) -> Value:
    if x.type.elements == 0:
        return x

    def damped(x: Formula, mean_square: Formula) -> Formula:
        return call("div", x, call("pow", call("add", call("mul", mean_square, alpha), k), beta))

    # With the channels as the one spatial axis and the pixels as channels, a neighbourhood is a pooling window.
    rows = builder.transpose(builder.reshape(x, (*x.shape[:2], sizes.product(x.shape[2:]))), (0, 2, 1))
    pool = Pool("mean", Window((size,), (1,), (1,), (size // 2,), ((size - 1) // 2,)), count_padding=True)
    result = builder.pointwise(damped, rows, builder.apply(pool, builder.call("mul", rows, rows)))
    return builder.reshape(builder.transpose(result, (0, 2, 1)), x.shape)


def _scale_channels(builder: Builder, x: Value, scale: Value | None = None, bias: Value | None = None) -> Value:
    return per_channel(builder, "add", per_channel(builder, "mul", x, "scale", scale), "bias", bias)
