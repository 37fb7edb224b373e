"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from conrod.errors import ModelError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.messages import AttributeProto
from conrod.frontends.onnx.operators import activations
from conrod.frontends.onnx.operators.common import along, swapped
from conrod.frontends.onnx.registry import lowers
from conrod.ir import DType, Formula, Value
from conrod.ops.checks import require_rank
from conrod.ops.recurrent import USUAL_ACTIVATIONS, Cell, Direction, Recurrent, loop_type, recurrent_layer
from conrod.ops.scalars import call

_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_PARAMETERS = ("alpha", "beta")


def _affine(node: Call, x: Formula) -> Formula:
    return call("add", call("mul", x, node.real("alpha", 1.0)), node.real("beta", 0.0))


def _scaled_tanh(node: Call, x: Formula) -> Formula:
    return call("mul", call("tanh", call("mul", x, node.real("beta", 1.0))), node.real("alpha", 1.0))


# Each with the number of parameters that it takes.
_ACTIVATIONS: dict[str, tuple[activations.Activation, int]] = {
    "sigmoid": (lambda _, x: call("sigmoid", x), 0),
    "tanh": (lambda _, x: call("tanh", x), 0),
    "relu": (activations.relu, 0),
    "softsign": (activations.softsign, 0),
    "softplus": (activations.softplus, 0),
    "leakyrelu": (activations.leaky_relu, 1),
    "thresholdedrelu": (activations.thresholded_relu, 1),
    "elu": (activations.elu, 1),
    "hardsigmoid": (activations.hard_sigmoid, 2),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
}


@lowers("RNN")
def rnn(
    node: Call,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
) -> list[Value]:
    return _layer(node, Recurrent("rnn", _directions(node, "rnn", x.dtype)), x, w, r, b, lengths, [h])


@lowers("GRU")
def gru(
    node: Call,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
) -> list[Value]:
    op = Recurrent("gru", _directions(node, "gru", x.dtype), linear_before_reset=node.flag("linear_before_reset"))
    return _layer(node, op, x, w, r, b, lengths, [h])


@lowers("LSTM")
def lstm(
    node: Call,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    op = Recurrent("lstm", _directions(node, "lstm", x.dtype), input_forget=node.flag("input_forget"))
    return _layer(node, op, x, w, r, b, lengths, [h, c], peepholes)


def _layer(
    node: Call,
    op: Recurrent,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    states: Sequence[Value | None],
    peepholes: Value | None = None,
) -> list[Value]:
    build, is_batch_first = node.build, node.flag("layout")

    def relaid(value: Value) -> Value:
        require_rank(value.type, 3, "the input, and each state,")
        return swapped(build, value, 0, 1) if is_batch_first else value

    require_rank(r.type, 3, "the recurrent weights")
    units = r.shape[2]
    if node.has("hidden_size"):
        units = node.guards.equal(units, node.integer("hidden_size"), "the weights are for {} hidden units, not {}")
    biases: list[Value | None] = [None, None]
    if b is not None:
        require_rank(b.type, 2, "the biases")
        half = op.gates * units
        node.guards.equal(b.shape[1], 2 * half, "there are {} biases, where {} are needed")
        biases = [build.narrow(b, 1, start, half) for start in (0, half)]
    sequence, finals = recurrent_layer(
        build,
        op,
        relaid(x),
        w,
        build.reshape(r, (*r.shape[:2], units)),
        input_bias=biases[0],
        hidden_bias=biases[1],
        peepholes=peepholes,
        states=[state and relaid(state) for state in states],
        lengths=lengths,
    )
    if lengths is not None:  # The standard gives an empty sequence no final states. ONNX Runtime's are zero.
        has_steps = build.call("ne", along(build, lengths, 1, 3), 0)
        finals = tuple(build.call("select", has_steps, state, 0) for state in finals)
    return [swapped(build, sequence, 1, 0 if is_batch_first else 2), *map(relaid, finals)]


def _directions(node: Call, cell: Cell, dtype: DType) -> tuple[Direction, ...]:
    reversals, usual = _REVERSED[node.choice("direction", _REVERSED, "forward")], USUAL_ACTIVATIONS[cell]
    names = node.texts("activations", usual * len(reversals))
    # The standard's own default for RNN names two, whatever the direction.
    if len(names) != len(usual) * len(reversals) and (cell, len(names)) != ("rnn", 2):
        raise ModelError(f"it needs {len(usual) * len(reversals)} activations, not {len(names)}")
    formulas = _formulas(node, names, len(usual), Formula.operand(0, loop_type(dtype)))
    return tuple(Direction(reverse, tuple(next(formulas) for _ in usual)) for reverse in reversals)


def _formulas(node: Call, names: Sequence[str], per_direction: int, x: Formula) -> Iterator[Formula]:
    """Each activation takes the next of the parameters that it needs, and its own default when those run out."""
    lists = {name: iter(node.reals(key) if node.has(key := f"activation_{name}") else ()) for name in _PARAMETERS}
    clipped = x
    if node.has("clip"):
        if not (limit := node.real("clip")) > 0:
            raise ModelError(f"the attribute 'clip' must be positive, not {limit}")
        clipped = call("min", call("max", x, -limit), limit)
    for position, name in enumerate(names):
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"{name!r} is not an activation of recurrent cells")
        activation, count = _ACTIVATIONS[name.lower()]
        taken = {key: next(lists[key], None) for key in _PARAMETERS[:count]}
        attributes = {
            key: replace(node.attributes[f"activation_{key}"], kind=AttributeProto.FLOAT, value=value)
            for key, value in taken.items()
            if value is not None
        }
        is_of_cell_state = position % per_direction == 2  # Only gates are clipped.
        yield activation(replace(node, attributes=attributes), x if is_of_cell_state else clipped)
