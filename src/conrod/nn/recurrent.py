"""Recurrent layers, with the shapes and the order of gates that PyTorch and cuDNN use.

`x` is (steps, batch, features). Every other tensor starts with an axis of one direction, or of two: forwards and
backwards. The weights `w` and `u` are (directions, gates * units, features or units), their biases are
(directions, gates * units), and a state is (directions, batch, units). What is left out is zero.

The results are the hidden state after each step, as (steps, batch, directions * units), and then the final states.
"""

from __future__ import annotations

from collections.abc import Mapping

from numpy.typing import ArrayLike

from conrod.errors import InputError
from conrod.ir import Array, Formula, Value, sizes
from conrod.nn import arguments
from conrod.nn.primitive import primitive
from conrod.nn.problem import Call, Result
from conrod.ops import Builder, Gather
from conrod.ops.recurrent import Cell, Direction, Recurrent, recurrent_layer
from conrod.ops.scalars import call
from conrod.runtime.arguments import format_shape

# Where each of the operator's gates lies among the caller's.
_GATE_ORDERS = {"rnn": [0], "gru": [1, 0, 2], "lstm": [0, 3, 1, 2]}


@primitive
def rnn(
    x: ArrayLike,
    w: ArrayLike,
    u: ArrayLike,
    *,
    w_bias: ArrayLike | None = None,
    u_bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    function: str = "tanh",
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[tuple[Array, Array]]:
    """Repeats `hidden = function(w @ x + w_bias + u @ hidden + u_bias)`, where `function` is "tanh" or "relu"."""
    rectifies = arguments.choice("function", function, ("tanh", "relu")) == "relu"
    others = {"w_bias": w_bias, "u_bias": u_bias, "hidden": hidden, "lengths": lengths}
    return _call("rnn", rectifies, x, w, u, others, constant_weights, solver, threads)


@primitive
def gru(
    x: ArrayLike,
    w: ArrayLike,
    u: ArrayLike,
    *,
    w_bias: ArrayLike | None = None,
    u_bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[tuple[Array, Array]]:
    """A GRU whose gates are reset, update and candidate. The reset gate scales `u @ hidden + u_bias`."""
    others = {"w_bias": w_bias, "u_bias": u_bias, "hidden": hidden, "lengths": lengths}
    return _call("gru", False, x, w, u, others, constant_weights, solver, threads)


@primitive
def lstm(
    x: ArrayLike,
    w: ArrayLike,
    u: ArrayLike,
    *,
    w_bias: ArrayLike | None = None,
    u_bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    constant_weights: bool = False,
    solver: str | None = None,
    threads: int | None = None,
) -> Call[tuple[Array, Array, Array]]:
    """An LSTM whose gates are input, forget, candidate and output."""
    others = {"w_bias": w_bias, "u_bias": u_bias, "hidden": hidden, "cell": cell, "lengths": lengths}
    return _call("lstm", False, x, w, u, others, constant_weights, solver, threads)


def _call(
    kind: Cell,
    rectifies: bool,
    x: ArrayLike,
    w: ArrayLike,
    u: ArrayLike,
    others: Mapping[str, ArrayLike | None],
    constant_weights: bool,
    solver: str | None,
    threads: int | None,
) -> Call[Result]:
    tensors = {name: arguments.array(name, each, 3) for name, each in (("x", x), ("w", w), ("u", u))}
    constants = arguments.constants(constant_weights, "w", "u", "w_bias", "u_bias")
    if (lengths := others["lengths"]) is not None and (
        given := arguments.array("lengths", lengths).dtype
    ).kind not in "iu":
        raise InputError(f"lengths must hold integers, but has type {given}")
    settings, kinds = (kind, rectifies), {"lengths": "iu"}
    return Call(_layer, settings, {**tensors, **others}, solver, threads, constants=constants, other_kinds=kinds)


def _layer(builder: Builder, kind: Cell, rectifies: bool, x: Value, **tensors: Value) -> tuple[Value, ...]:
    order, (directions, *_, units) = _GATE_ORDERS[kind], sizes.static(tensors["u"].shape)
    if x.rank != 3:
        raise InputError(f"x must have rank 3, but has shape {format_shape(x.shape)}")
    if directions not in (1, 2):
        raise InputError(f"the first axis of u must have 1 or 2 directions, but has {directions}")
    steps, batch, features = x.shape
    rows, state = (directions, len(order) * units), (directions, batch, units)
    shapes = {"w": (*rows, features), "u": (*rows, units), "w_bias": rows, "u_bias": rows, "lengths": (batch,)}
    for name, value in tensors.items():
        arguments.require_shape(name, value, shapes.get(name, state))

    def reordered(value: Value) -> Value:
        gates = builder.reshape(value, (directions, len(order), units, *value.shape[2:]))
        return builder.reshape(builder.apply(Gather(1), gates, builder.constant(order)), value.shape)

    weights = {name: reordered(tensors[name]) for name in ("w", "u", "w_bias", "u_bias") if name in tensors}
    activations = (call("max", Formula.operand(0, x.dtype), 0),) if rectifies else ()
    ways = tuple(Direction(reverse, activations) for reverse in (False, True)[:directions])
    sequence, states = recurrent_layer(
        builder,
        Recurrent(kind, ways, linear_before_reset=kind == "gru"),
        x,
        weights["w"],
        weights["u"],
        input_bias=weights.get("w_bias"),
        hidden_bias=weights.get("u_bias"),
        states=(tensors.get("hidden"), tensors.get("cell")),
        lengths=tensors.get("lengths"),
    )
    return builder.reshape(sequence, (steps, batch, directions * units)), *states
