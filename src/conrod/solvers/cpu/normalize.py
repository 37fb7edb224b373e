"""Layer, RMS, instance and group norm. The variance is a second pass, so a large mean does not cancel it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conrod.codegen import formulas, lang
from conrod.codegen.lang import Expr
from conrod.ir import Formula
from conrod.ops import Normalize
from conrod.solvers.cpu import groups
from conrod.solvers.interface import Layer, Offer, Schedule, Target
from conrod.solvers.kernel import Destination, Kernel, Tensor

INSTRUCTIONS = 8


def offers(layer: Layer, target: Target) -> Iterator[Offer]:
    if isinstance(layer.op, Normalize):
        yield groups.offer(TwoPassNormalize(layer.op, layer.epilogue), layer, target, INSTRUCTIONS)


@dataclass(frozen=True)
class TwoPassNormalize(Schedule):
    op: Normalize
    epilogue: Formula | None

    def emit(self, kernel: Kernel, inputs: Sequence[Tensor], output: Tensor) -> None:
        x, *extras = inputs
        destination = Destination.of(output, self.epilogue, extras)
        for group in groups.groups(kernel, x, destination, self.op.axes, INSTRUCTIONS):
            self._emit_group(group)

    def _emit_group(self, group: groups.Group) -> None:
        size = group.size(formulas.working_type(group.x.dtype))
        mean = _mean(group, size) if self.op.centered else None

        def deviation(member: groups.Member) -> Expr:
            return member.load() if mean is None else member.load() - mean

        def square(member: groups.Member) -> Expr:
            value = deviation(member)
            return value * value

        scale = 1 / lang.sqrt(group.fold("sum", square) / size + self.op.epsilon)
        for member in group.members():
            member.store(deviation(member) * scale)


def _mean(group: groups.Group, size: Expr) -> Expr:
    """Taken around the first element, so exact for equal ones: a tiny epsilon would magnify any error there."""
    origin = group.first().load()
    return origin + group.fold("sum", lambda member: member.load() - origin) / size
