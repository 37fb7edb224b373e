"""Recognises layer norm and RMS norm where they were exported as their definitions."""

from __future__ import annotations

from collections.abc import Iterator

from conrod.ir import Number, Value
from conrod.ops import Normalize
from conrod.passes.driver import Rewriter
from conrod.passes.matching import Call, Product, call_of, multiply, product_of, without
from conrod.passes.statistics import lines_up, mean_of, step_of


def normalize(rewriter: Rewriter, y: Value) -> Value | None:
    """`(x - mean) / deviation` or `x / root_mean_square`, among any other factors."""
    if call_of(y).primitive not in ("mul", "div") or not y.dtype.is_float:
        return None
    for op, x, rest in _divisions_by_spread(product_of(rewriter, y)):
        for factor in rest.factors:
            if (_centering(factor) == (x, op.axes)) if op.centered else factor is x:
                return multiply(rewriter, rewriter.apply(op, x), rest._replace(factors=without(rest.factors, factor)))
    return None


def normalize_as_scale_and_shift(rewriter: Rewriter, y: Value) -> Value | None:
    """`x * scale + (offset - mean * scale)` with `scale = gain / deviation`, as TensorFlow writes it."""
    primitive, terms = call_of(y)
    if primitive != "add" or not y.dtype.is_float:
        return None
    for scaled, shift in (terms, terms[::-1]):
        match call_of(scaled), call_of(shift):
            case Call("mul", pair), Call("sub", (offset, moved)) if call_of(moved).primitive == "mul":
                pass
            case _:
                continue
        for source, scale in (pair, pair[::-1]):
            if not isinstance(scale, Value) or scale not in (means := call_of(moved).args):
                continue
            mean = means[means[0] is scale]
            for op, x, rest in _divisions_by_spread(product_of(rewriter, scale)):
                if op.centered and x is source and _is_mean(mean, x, op.axes):
                    return rewriter.call("add", multiply(rewriter, rewriter.apply(op, x), rest), offset)
    return None


RULES = (normalize, normalize_as_scale_and_shift)


def _divisions_by_spread(product: Product) -> Iterator[tuple[Normalize, Value, Product]]:
    """For each division by the spread of some tensor: the norm that divides so, the tensor, and the other factors."""
    for divisor in product.divisors:
        if found := _spread(divisor, divisor):
            yield *found, product._replace(divisors=without(product.divisors, divisor))
    for factor in product.factors:
        match step_of(factor):
            case Call("div", (1, root)) if found := _spread(root, factor):
                yield *found, product._replace(factors=without(product.factors, factor))


def _spread(root: Value | Number, read: Value) -> tuple[Normalize, Value] | None:
    """`root` as `sqrt(variance + epsilon)`. It reaches the tensor by way of `read`."""
    if (call := step_of(root)).primitive != "sqrt":
        return None
    variance, epsilon = call.args[0], 0.0
    match step_of(variance):
        case Call("add", (inner, float(constant))) if constant >= 0:
            variance, epsilon = inner, constant
    if not (found := _variance(variance)):
        return None
    x, axes, centered = found
    return (Normalize(axes, epsilon, centered), x) if lines_up(read, x, axes) else None


def _variance(variance: Value | Number) -> tuple[Value, tuple[int, ...], bool] | None:
    """The tensor, the axes, and whether the squares are taken about the mean."""
    match step_of(variance):
        case Call("max", (clipped, 0)):
            variance = clipped
    match step_of(variance):
        case Call("sub", (mean_square, squared_mean)):
            found, mean = _mean_square(mean_square), _squared(squared_mean)
            return (*found, True) if found and mean and mean_of(mean) == found else None
    if not (found := _mean_square(variance)):
        return None
    centering = _centering(found[0])
    return (*centering, True) if centering and centering[1] == found[1] else (*found, False)


def _mean_square(statistic: Value | Number) -> tuple[Value, tuple[int, ...]] | None:
    if (mean := mean_of(statistic)) and (x := _squared(mean[0])) and x.shape == mean[0].shape:
        return x, mean[1]
    return None


def _squared(square: Value | Number) -> Value | None:
    match step_of(square):
        case Call("mul", (Value() as a, b)) if a is b:
            return a
    return None


def _centering(deviation: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The tensor and the axes, if `deviation` is that tensor less its mean."""
    match call_of(deviation):
        case Call("sub", (Value() as x, mean)) if (found := mean_of(mean)) and _is_mean(mean, x, found[1]):
            return found
    return None


def _is_mean(mean: Value | Number, x: Value, axes: tuple[int, ...]) -> bool:
    return isinstance(mean, Value) and mean_of(mean) == (x, axes) and lines_up(mean, x, axes)
