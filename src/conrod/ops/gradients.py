"""The gradients of convolutions, as further convolutions. `dy` is the gradient of the result."""

from __future__ import annotations

from dataclasses import replace

from conrod.ir import Shape, Value, sizes
from conrod.ops.builder import Builder
from conrod.ops.windows import Conv, ConvTranspose, Window


def conv_data_gradient(builder: Builder, op: Conv | ConvTranspose, dy: Value, w: Value, image: Shape) -> Value:
    """For an input whose spatial sizes are `image`. Each of the two operators is the adjoint of the other."""
    if isinstance(op, ConvTranspose):
        return _conv_to_shape(builder, op.window, op.groups, dy, w, image)
    after = _margins_after(op.window, dy.shape[2:], image)
    return builder.apply(ConvTranspose(replace(op.window, after=after), op.groups), dy, w)


def conv_weight_gradient(builder: Builder, op: Conv | ConvTranspose, dy: Value, x: Value) -> Value:
    """A convolution of the input with `dy`, in which batch and channel swap roles, and so do stride and dilation.

    The sizes of `dy`, or of `x` for a transposed convolution, must be known: they become those of a filter.
    """
    window, groups = op.window, op.groups
    if isinstance(op, ConvTranspose):
        x, dy = dy, x
    (batch, channels, *image), spatial = x.shape, range(2, x.rank)
    split = builder.reshape(x, (batch, groups, channels // groups, *image))
    swapped = builder.transpose(split, (2, 1, 0, *(axis + 1 for axis in spatial)))
    planes = builder.reshape(swapped, (channels // groups, groups * batch, *image))
    sliding = replace(window, size=sizes.static(dy.shape[2:]), strides=window.dilations, dilations=window.strides)
    filters = builder.transpose(dy, (1, 0, *spatial))
    return builder.transpose(_conv_to_shape(builder, sliding, groups, planes, filters, window.size), (1, 0, *spatial))


def _margins_after(window: Window, positions: Shape, image: Shape) -> Shape:
    """How far the last of so many windows reaches beyond the image. It is negative if that stops short."""
    axes = zip(positions, window.strides, window.spans, window.before, image, strict=True)
    return tuple((count - 1) * stride + span - before - size for count, stride, span, before, size in axes)


def _conv_to_shape(builder: Builder, window: Window, groups: int, x: Value, w: Value, positions: Shape) -> Value:
    """A convolution at just these positions, whatever the window's `after`. Negative padding cuts the input."""
    reach = _margins_after(window, positions, x.shape[2:])
    before, after = [], []
    for axis, (first, last, size) in enumerate(zip(window.before, reach, x.shape[2:], strict=True), 2):
        total = first + size + last
        start = sizes.minimum(sizes.maximum(-first, 0), size)
        length = sizes.maximum(size + sizes.minimum(last, 0) - start, 0)
        x = builder.narrow(x, axis, start, length)
        before.append(sizes.minimum(sizes.maximum(first, 0), total))
        after.append(total - length - before[-1])
    return builder.apply(Conv(replace(window, before=tuple(before), after=tuple(after)), groups), x, w)
