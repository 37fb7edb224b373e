"""Activation functions and softmax, whose results have the shape of their input."""

from __future__ import annotations

from collections.abc import Callable

from numpy.typing import ArrayLike

from conrod.errors import InputError
from conrod.ir import Array, Formula, Value
from conrod.nn import arguments
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call, apply_operator
from conrod.ops import Builder, Softmax
from conrod.ops.scalars import call


def _softplus(x: Formula) -> Formula:
    return call("add", call("max", x, 0), call("log1p", call("exp", call("neg", call("abs", x)))))


def _hard_sigmoid(x: Formula) -> Formula:
    return call("min", call("max", call("add", call("mul", x, 1 / 6), 0.5), 0), 1)


_ACTIVATIONS: dict[str, Callable[[Formula, float], Formula]] = {
    "relu": lambda x, _: call("max", x, 0),
    "leaky_relu": lambda x, alpha: call("select", call("lt", x, 0), call("mul", x, alpha), x),
    "elu": lambda x, alpha: call("select", call("lt", x, 0), call("mul", call("expm1", x), alpha), x),
    "gelu": lambda x, _: call("gelu", x),
    "gelu_tanh": lambda x, _: call("gelu_tanh", x),
    "sigmoid": lambda x, _: call("sigmoid", x),
    "tanh": lambda x, _: call("tanh", x),
    "silu": lambda x, _: call("mul", x, call("sigmoid", x)),
    "softplus": lambda x, _: _softplus(x),
    "mish": lambda x, _: call("mul", x, call("tanh", _softplus(x))),
    "hard_sigmoid": lambda x, _: _hard_sigmoid(x),
    "hard_swish": lambda x, _: call("mul", x, _hard_sigmoid(x)),
}
_USUAL_ALPHA = {"leaky_relu": 0.01, "elu": 1.0}


@primitive
def activation(
    x: ArrayLike,
    *,
    function: str,
    alpha: float | None = None,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[Array]:
    """Applies a function, such as "relu" or "gelu", to each element. `alpha` is for "leaky_relu" and "elu"."""
    function = arguments.choice("function", function, _ACTIVATIONS)
    if alpha is not None and function not in _USUAL_ALPHA:
        raise InputError(f"{function} takes no alpha")
    settings = function, _USUAL_ALPHA.get(function, 0.0) if alpha is None else arguments.real("alpha", alpha)
    return Call(_activation, settings, {"x": arguments.array("x", x)}, solver, threads)


@primitive
def softmax(
    x: ArrayLike, *, axis: int = -1, log: bool = False, solver: str | None = None, threads: int | None = None
) -> Call[Array]:
    """`exp(x)` over its sum along `axis` or, with `log`, the logarithm of that."""
    x = arguments.array("x", x, 1)
    op = Softmax(arguments.axis(axis, x.ndim), arguments.flag("log", log))
    return Call(apply_operator, (op,), {"x": x}, solver, threads)


def _activation(builder: Builder, function: str, alpha: float, x: Value) -> Value:
    return builder.pointwise(lambda leaf: _ACTIVATIONS[function](leaf, alpha), x)
