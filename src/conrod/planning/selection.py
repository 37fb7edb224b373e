"""Chooses a solver and a schedule for every layer, by the solvers' own estimates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from conrod import ops
from conrod.errors import UnsupportedError
from conrod.ir import Formula, Node, Value, format_op
from conrod.planning.fusion import plain_layer
from conrod.solvers.interface import Layer, Offer, Operand, Refusal, Schedule, Solver, Target
from conrod.solvers.layouts import Need


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel on values, standing for `nodes`."""

    solver: str
    schedule: Schedule
    operands: tuple[Operand, ...]
    output: Value
    need: Need
    nodes: tuple[Node, ...]


Action: TypeAlias = Call | Node
"""Views and concatenations stay nodes, since placing their values well makes them free."""


class _Choice(NamedTuple):
    solver: str
    offer: Offer
    layers: list[Layer]
    cycles: float  # Of this offer, and of the best ones for the rest of the chain of followers.


class Selector:
    def __init__(self, solvers: Mapping[str, Solver], target: Target) -> None:
        self._solvers = solvers
        self._target = target

    def select(self, layers: Sequence[Layer]) -> list[Action]:
        """An offer may cover several layers, so each chain of followers is solved from its end."""
        best: dict[Layer, _Choice] = {}
        for layer in reversed(layers):
            if not isinstance(layer.op, ops.View | ops.Concat):
                best[layer] = self._cheapest(layer, best)

        actions: list[Action] = []
        covering: dict[Layer, _Choice] = {}
        for layer in layers:
            if layer not in best:
                actions.append(layer.nodes[0])
                continue
            choice = covering.get(layer) or best[layer]
            covering |= dict.fromkeys(choice.layers, choice)
            if layer is choice.layers[-1]:
                actions += self._take(choice)
        return actions

    def copy(self, value: Value, sources: tuple[str, ...]) -> Call:
        """A call that copies between any two layouts."""
        node = Node(ops.Pointwise(Formula.operand(0, value.dtype)), [Value(value.type)], value.type, sources)
        (call,) = self.select([plain_layer(node)])
        assert isinstance(call, Call)
        return call

    def _cheapest(self, layer: Layer, best: Mapping[Layer, _Choice]) -> _Choice:
        choices, reasons = [], []
        for name, solver in self._solvers.items():
            try:
                for offer in solver(layer, self._target):
                    covered = [each for each, _ in zip(_chain(layer), range(offer.layers), strict=False)]
                    rest = best.get(covered[-1].follower) if covered[-1].follower else None
                    choices.append(_Choice(name, offer, covered, offer.cycles + (rest.cycles if rest else 0)))
            except Refusal as refusal:
                reasons.append(f"{name}: {refusal}")
        if not choices:
            where = "".join(f" (node {source!r})" for source in layer.nodes[0].sources[:1])
            raise UnsupportedError("; ".join([f"no solver computes {format_op(layer.op)}{where}", *reasons]))
        return min(choices, key=lambda choice: choice.cycles)

    def _take(self, choice: _Choice) -> list[Action]:
        """The call, after whatever prepares its operands and could not be folded."""
        nodes = tuple(node for layer in choice.layers for node in layer.nodes)
        builder = ops.Builder()
        builder.sources = nodes[0].sources
        operands = tuple(choice.offer.operands(builder))
        call = Call(
            choice.solver, choice.offer.schedule, operands, choice.layers[-1].output, choice.offer.result, nodes
        )
        return [*self.select([plain_layer(node) for node in builder.graph.nodes]), call]


def _chain(layer: Layer | None) -> Iterator[Layer]:
    while layer:
        yield layer
        layer = layer.follower
