"""Convolutions and their gradients, on tensors laid out as (batch, channel, ...)."""

from __future__ import annotations

from dataclasses import replace

from numpy.typing import ArrayLike

from conrod.errors import InputError
from conrod.ir import Array, Guards, Shape, TensorType, Value
from conrod.nn import arguments
from conrod.nn.arguments import Padding, PerAxis
from conrod.nn.channels import per_channel
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call
from conrod.ops import Builder, Conv, ConvTranspose, gradients


@primitive
def conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """Cross-correlates `x` with filters `w` of shape (output channels, input channels / groups, ...)."""
    x, w = _pair("x", x, "w", w)
    op = _op(w.shape, stride, padding, dilation, groups)
    tensors = {"x": x, "w": w, "bias": bias}
    return Call(forward, (op,), tensors, solver, threads, constants=arguments.constants(constant_weights, "w"))


@primitive
def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """The adjoint of `conv`, with `w` of shape (input channels, output channels / groups, ...).

    `padding` is cut from both ends of the result, and `output_padding` lengthens it at the far end.
    """
    x, w = _pair("x", x, "w", w)
    adjoint = _op(w.shape, stride, padding, dilation, groups)
    added = arguments.per_axis("output_padding", output_padding, w.ndim - 2, 0)
    after = tuple(cut - more for cut, more in zip(adjoint.window.after, added, strict=True))
    op = ConvTranspose(replace(adjoint.window, after=after), adjoint.groups)
    tensors = {"x": x, "w": w, "bias": bias}
    return Call(forward, (op,), tensors, solver, threads, constants=arguments.constants(constant_weights, "w"))


@primitive
def conv_data_gradient(
    dy: ArrayLike,
    w: ArrayLike,
    *,
    x_shape: tuple[int, ...],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """The gradient of `x` in `conv(x, w)`, given `dy`, that of the result."""
    dy, w = _pair("dy", dy, "w", w)
    settings = _op(w.shape, stride, padding, dilation, groups), arguments.shape("x_shape", x_shape, dy.ndim)
    constants = arguments.constants(constant_weights, "w")
    return Call(_data_gradient, settings, {"dy": dy, "w": w}, solver, threads, constants=constants)


@primitive
def conv_weight_gradient(
    dy: ArrayLike,
    x: ArrayLike,
    *,
    w_shape: tuple[int, ...],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """The gradient of `w` in `conv(x, w)`, given `dy`, that of the result."""
    dy, x = _pair("dy", dy, "x", x)
    w_shape = arguments.shape("w_shape", w_shape, dy.ndim)
    settings = _op(w_shape, stride, padding, dilation, groups), w_shape
    return Call(_weight_gradient, settings, {"dy": dy, "x": x}, solver, threads)


def _pair(first_name: str, first: ArrayLike, second_name: str, second: ArrayLike) -> tuple[Array, Array]:
    a, b = arguments.array(first_name, first, 3), arguments.array(second_name, second, 3)
    if a.ndim != b.ndim:
        raise InputError(f"{first_name} has rank {a.ndim}, but {second_name} has rank {b.ndim}")
    return a, b


def _op(w_shape: tuple[int, ...], stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int) -> Conv:
    return Conv(arguments.window(w_shape[2:], stride, padding, dilation), arguments.integer("groups", groups, 1))


def forward(builder: Builder, op: Conv | ConvTranspose, x: Value, w: Value, bias: Value | None = None) -> Value:
    return per_channel(builder, "add", builder.apply(op, x, w), "bias", bias)


def _data_gradient(builder: Builder, op: Conv, x_shape: Shape, dy: Value, w: Value) -> Value:
    _require_result(op, x_shape, w.shape, dy)
    return gradients.conv_data_gradient(builder, op, dy, w, x_shape[2:])


def _weight_gradient(builder: Builder, op: Conv, w_shape: Shape, dy: Value, x: Value) -> Value:
    _require_result(op, x.shape, w_shape, dy)
    return gradients.conv_weight_gradient(builder, op, dy, x)


def _require_result(op: Conv, x_shape: Shape, w_shape: Shape, dy: Value) -> None:
    result = op.infer([TensorType(dy.dtype, x_shape), TensorType(dy.dtype, w_shape)], Guards())
    arguments.require_shape("dy", dy, result.shape)
