"""Runs a routine: its stages on whatever executes their plans, and the rest on the host."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from conrod.errors import Cancelled, InputError
from conrod.ir import Array, sizes
from conrod.ir.containers import is_native
from conrod.ops import stopping
from conrod.ops.compound import Compound, Expect, Require, WriteSizes
from conrod.ops.control import Control
from conrod.plan.plan import Plan, Step
from conrod.plan.routine import Instruction, Routine
from conrod.runtime.arguments import Shapes
from conrod.runtime.program import Request, StepTime

Watcher: TypeAlias = Callable[[Plan, list[Array], Shapes, list[Array]], None]

_LARGEST_SETTING = 32  # Elements.


class Stage(Protocol):
    """What `Program` is to this module. Arrays are dense, and in main memory."""

    @property
    def plan(self) -> Plan: ...

    def execute(
        self,
        inputs: list[Array],
        shapes: Shapes,
        into: None,
        timeout: float | None,
        cancel: threading.Event | None,
        *,
        times: list[StepTime] | None,
    ) -> list[Array]: ...


class Prepared(NamedTuple):
    axes: list[tuple[str, int, int]]  # A symbol, and the input and the axis that give its value.
    instructions: list[tuple[Instruction, list[int]]]  # Each with the slots that nothing reads after it.


class StagedProgram:
    """Any number of threads may run it at once."""

    def __init__(self, routine: Routine, stages: Sequence[Stage], watch: Watcher | None = None) -> None:
        self.routine, self.stages, self.watch = routine, stages, watch
        operators = list(routine.operators())
        self.host_ops = tuple(dict.fromkeys(filter(None, (op.host_name for op in operators))))
        bodies = [body for op in operators if isinstance(op, Control) for body in op.bodies]
        self.prepared = {each: _prepare(each) for each in (routine, *bodies)}
        checks, self._settings = _prelude(routine)
        axes, instructions = self.prepared[routine]
        self._after_prelude = Prepared(axes, instructions[checks:]) if checks else None
        self._checked: object = None  # The shapes and settings with which the prelude last held.
        new = {slot for each in routine.instructions if isinstance(each.action, int) for slot in each.outputs}
        # All else may be an input, a constant, another output, or a view of one of these.
        self._shared = [n for n, slot in enumerate(routine.outputs) if slot not in new or slot in routine.outputs[:n]]

    def execute(self, inputs: Sequence[Any], request: Request) -> list[Any]:
        """Outputs that belong to the caller. Raises `Surprise` if the routine was made for other values."""
        run = StagedRun(self, request)
        return self._hand_over(run, self._call(run, inputs), request)

    def _call(self, run: StagedRun, inputs: Sequence[Any]) -> list[Any]:
        if self._after_prelude is None:
            return run.call(self.routine, inputs)
        given = [each.shape for each in inputs], [np.asarray(inputs[slot]).tobytes() for slot in self._settings]
        outputs = run.call(self.routine, inputs, self._after_prelude if given == self._checked else None)
        self._checked = given
        return outputs

    def _hand_over(self, run: StagedRun, outputs: list[Any], request: Request) -> list[Any]:
        for number in self._shared:
            if number not in request.left_on_device:
                outputs[number] = _copy(outputs[number])
        if request.times is not None:
            request.times += run.times.values()
        return outputs


class StagedRun:
    """The `Machine` of compound operators."""

    def __init__(self, program: StagedProgram, request: Request) -> None:
        self.bindings: dict[str, int] = {}
        self.entropy = request.entropy
        self.times: dict[int, StepTime] = {}  # By the identity of the step, which a loop repeats.
        self._program, self._request = program, request

    def call(self, body: Routine, arguments: Sequence[Any], part: Prepared | None = None) -> list[Any]:
        axes, instructions = part or self._program.prepared[body]
        self._request.seconds_left()
        for name, position, axis in axes:
            self.bindings[name] = arguments[position].shape[axis]
        slots: list[Any] = [*arguments, *body.slots]
        for instruction, dead in instructions:
            action, inputs = instruction.action, [slots[slot] for slot in instruction.inputs]
            if isinstance(action, int):
                results: Sequence[Any] = self._launch(self._program.stages[action], inputs)
            else:
                results = self._apply(action, inputs, instruction)
            for slot, result in zip(instruction.outputs, results):  # noqa: B905
                slots[slot] = result
            for slot in dead:
                slots[slot] = None
        return [slots[slot] for slot in body.outputs]

    def _launch(self, stage: Stage, inputs: list[Array]) -> list[Array]:
        request, shapes = self._request, [array.shape for array in inputs]
        if parameters := stage.plan.parameters:
            shapes.append(tuple([self.bindings[name] for name in parameters]))
        times: list[StepTime] | None = None if request.times is None else []
        try:
            outputs = self._execute(stage, inputs, shapes, times)
        except Cancelled:
            request.seconds_left()  # It names the whole timeout, and not what was left of it.
            raise
        if self._program.watch:
            self._program.watch(stage.plan, list(map(np.asarray, inputs)), shapes, list(map(np.asarray, outputs)))
        for each in times or ():
            self._note(each.step, each)
        return outputs

    def _execute(self, stage: Stage, inputs: list[Array], shapes: Shapes, times: list[StepTime] | None) -> list[Array]:
        return stage.execute(inputs, shapes, None, self._request.seconds_left(), self._request.cancel, times=times)

    def _apply(self, op: Compound, inputs: list[Any], instruction: Instruction) -> Sequence[Any]:
        if isinstance(op, Control):
            return op.run(inputs, self)
        request, started = self._request, time.monotonic_ns()
        is_limited = request.timeout is not None or request.cancel is not None
        outer_check = stopping.CHECK.set(request.seconds_left) if is_limited else None
        try:
            if is_limited:
                request.seconds_left()
            results = op.run(inputs, self)
        except InputError as error:
            where = "".join(f" (at node {source!r})" for source in instruction.sources[:1])
            raise InputError(f"{error}{where}") from error.__cause__
        finally:
            if outer_check:
                stopping.CHECK.reset(outer_check)
        if op.host_name and self._request.times is not None:
            moved = sum(map(_nbytes, (*inputs, *results)))
            description = f"{op.host_name} -> {', '.join(map(str, op.results))}"
            step = Step("", 1, (), (), (), "host", description, instruction.sources, 0, moved)
            self._note(instruction, StepTime(step, started, time.monotonic_ns(), 1, 0, moved))
        return results

    def _note(self, subject: object, timed: StepTime) -> None:
        earlier = self.times.get(id(subject))
        self.times[id(subject)] = earlier.followed_by(timed) if earlier else timed


def _prepare(routine: Routine) -> Prepared:
    axes = [
        (symbol.name, position, axis)
        for position, kind in enumerate(routine.inputs)
        for axis, symbol in enumerate(map(sizes.as_atom, kind.shape))
        if isinstance(symbol, sizes.Symbol)
    ]
    instructions, live = [], set(routine.outputs)
    for instruction in reversed(routine.instructions):
        touched = {*instruction.inputs, *instruction.outputs}
        instructions.append((instruction, sorted(touched - live)))
        live |= touched
    return Prepared(axes, instructions[::-1])


def _prelude(routine: Routine) -> tuple[int, list[int]]:
    """How many instructions at the start only check value guards on sizes and small inputs, and which inputs.

    While these stay as they were, so does the outcome, and a run can skip them.
    """
    if not all(map(is_native, routine.inputs)):
        return 0, []
    small = {n for n, kind in enumerate(routine.inputs) if sizes.surely_at_most(kind.elements, _LARGEST_SETTING)}
    last_reads = {slot: number for number, each in enumerate(routine.instructions) for slot in each.inputs}
    last_reads |= dict.fromkeys(routine.outputs, len(routine.instructions))
    prelude: tuple[int, list[int]] = 0, []
    read: set[int] = set()
    needed_until = 0
    for number, instruction in enumerate(routine.instructions):
        action = instruction.action
        read.update(slot for slot in instruction.inputs if slot < len(routine.inputs))
        if not read <= small or not isinstance(action, int | Expect | WriteSizes | Require):
            break
        needed_until = max([needed_until, *(last_reads.get(slot, 0) for slot in instruction.outputs)])
        if isinstance(action, Expect) and needed_until <= number:
            prelude = number + 1, sorted(read)
    return prelude


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)
    return list(map(_copy, value)) if isinstance(value, list) else None if value is None else np.array(value, order="C")


def _nbytes(value: Any) -> int:
    return sum(map(_nbytes, value)) if isinstance(value, list) else int(getattr(value, "nbytes", 0))
