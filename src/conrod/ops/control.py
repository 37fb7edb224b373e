"""Branches and loops. A body is a closed graph that takes what it captures as its last inputs.

One that `is_native` keeps its shapes and holds no host op, so it becomes steps of a plan. The staged executor drives
the others, with each body replaced by its routine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conrod import system
from conrod.errors import InputError
from conrod.ir import Array, SequenceType, TensorType, sizes
from conrod.ops.compound import Compound, Machine

_FIRST_MEMORY_CHECK = 64 << 20
_ARRAY_HEADER_BYTES = 128


@dataclass(frozen=True, kw_only=True)
class Control(Compound):
    bodies: tuple[Any, ...] = field(repr=False)
    native: bool

    @property
    def is_native(self) -> bool:
        return self.native


@dataclass(frozen=True, kw_only=True)
class If(Control):
    """The inputs are the condition, and what either body captures. The first body is for true."""

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        condition, *captured = inputs
        return self.conformed(machine.call(self.bodies[not condition], captured), machine.bindings)


@dataclass(frozen=True, kw_only=True)
class Loop(Control):
    """Repeats its body while that says to go on, and at most a number of times.

    The inputs are that number, whether to begin, the `carried` values and the captured ones. The body takes the
    number of the iteration in place of the first two. It gives whether to go on, the next carried values, and any
    further ones, which are collected: along a new first axis, or in a sequence.
    """

    carried: int

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        most, goes_on, *rest = inputs
        carried, captured = rest[: self.carried], rest[self.carried :]
        collected: list[list[Array]] = [[] for _ in self.results[self.carried :]]
        held, checked = 0, _FIRST_MEMORY_CHECK
        for iteration in range(int(most)):
            if not goes_on:
                break
            goes_on, *given = machine.call(self.bodies[0], [np.array(iteration, np.int64), *carried, *captured])
            carried = given[: self.carried]
            for parts, part in zip(collected, given[self.carried :], strict=True):
                parts.append(np.asarray(part))
                held += part.nbytes + _ARRAY_HEADER_BYTES
            if held > checked:  # An endless loop must end in an error, not in the end of the process.
                system.check_memory(checked := 2 * held)
        wholes = map(self._whole, collected, self.results[self.carried :], [machine] * len(collected))
        return self.conformed([*carried, *wholes], machine.bindings)

    def _whole(self, parts: list[Array], kind: TensorType, machine: Machine) -> Array | list[Array]:
        if isinstance(kind, SequenceType):
            return parts
        if not parts:
            bindings = machine.bindings | {symbol.name: 0 for symbol in self.defines}
            return np.empty((0, *(max(sizes.evaluate(size, bindings), 0) for size in kind.shape[1:])), kind.dtype.numpy)
        if len(shapes := sorted({part.shape for part in parts})) > 1:
            raise InputError(f"a loop cannot stack results of shapes {list(shapes[0])} and {list(shapes[1])}")
        return np.stack(parts)
