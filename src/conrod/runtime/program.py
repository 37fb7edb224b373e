"""A plan that is ready to run."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, NoReturn

import numpy as np

from conrod.errors import ConrodError, DeviceError, InputError
from conrod.ir import Array, sizes
from conrod.plan import records
from conrod.plan.image import Image
from conrod.plan.plan import Convolution, Plan, Step
from conrod.plan.records import Status, StepRecord
from conrod.plan.table import step_record
from conrod.runtime import arguments, slices
from conrod.runtime.arguments import Shapes
from conrod.runtime.pool import shared_pool
from conrod.runtime.results import Recycler
from conrod.runtime.shortcut import Repeat, make_shortcut
from conrod.runtime.spares import Workspaces
from conrod.runtime.tile_log import Span, TileLog
from conrod.runtime.workspace import Frame, LoadedPlan

_MOST_LOGGED_TURNS = 1024

# NumPy's C interface fixes an array's data pointer just after the object's header. The runner reads it from there,
# which is many times faster than asking NumPy for it.
_DATA_POINTER = object.__basicsize__


class StepTime(NamedTuple):
    """One step of one run, with its sizes evaluated. The times are those of `time.monotonic_ns`.

    All the turns of a step in a loop count as one.
    """

    step: Step
    started_ns: int
    ended_ns: int
    tiles: int
    flops: int
    bytes_moved: int
    convolutions: tuple[Convolution, ...] = ()
    bindings: sizes.Bindings = MappingProxyType({})
    logs: tuple[Array, ...] = ()  # Rows that are `Span`s. Only the runner keeps them.
    has_all_spans: bool = True

    @property
    def activity(self) -> list[Span]:
        """Each tile, or else the whole step."""
        logged = [Span(*row) for log in self.logs for row in log.tolist()]
        return logged if self.logs else [Span(0, self.started_ns, self.ended_ns)]

    def followed_by(self, later: StepTime) -> StepTime:
        """With another turn of the same step."""
        first, second = (each.logs or (np.array(each.activity),) for each in (self, later))
        has_room = len(first) < _MOST_LOGGED_TURNS
        return self._replace(
            ended_ns=self.ended_ns + later.ended_ns - later.started_ns,
            flops=self.flops + later.flops,
            bytes_moved=self.bytes_moved + later.bytes_moved,
            logs=first + second if has_room else first,
            has_all_spans=self.has_all_spans and later.has_all_spans and has_room,
        )

    @staticmethod
    def of(step: Step, started_ns: int, ended_ns: int, bindings: sizes.Bindings, runs: int = 1) -> StepTime:
        def evaluated(shape: sizes.Shape) -> tuple[int, ...]:
            return sizes.evaluate_shape(shape, bindings)

        tiles, flops, bytes_moved = evaluated((step.tiles, step.flops, step.bytes_moved))
        convolutions = tuple(each.converted(evaluated) for each in step.convolutions)
        return StepTime(step, started_ns, ended_ns, tiles, runs * flops, runs * bytes_moved, convolutions, bindings)


class Request:
    """What holds for one call of a model, however many routines it tries."""

    left_on_device: Container[int] = ()  # The outputs that the caller will copy to buffers there.

    def __init__(
        self,
        entropy: tuple[int, int],
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        times: list[StepTime] | None = None,
    ) -> None:
        self.entropy, self.timeout, self.cancel, self.times = entropy, timeout, cancel, times
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout

    def seconds_left(self) -> float | None:
        """Raises `Cancelled` if the run must stop."""
        return slices.check_limits(self.timeout, self.deadline, self.cancel)


class Program:
    """Any number of threads may run it at once. Programs that are given the same `workspaces` share their arenas."""

    def __init__(
        self,
        plan: Plan,
        constants: Sequence[Array],
        runner: Image,
        threads: int,
        workspaces: Workspaces | None = None,
    ) -> None:
        self.plan = plan
        threads = min(threads, records.MOST_THREADS)
        loaded = LoadedPlan(plan, constants, shared_pool(runner, threads, plan.scratch_bytes), threads)
        self._open: tuple[LoadedPlan, Workspaces] | None = loaded, Workspaces() if workspaces is None else workspaces

    def run(
        self,
        inputs: Sequence[object],
        *,
        into: Sequence[object | None] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> list[Array]:
        """Inputs and outputs are in the plan's order. `into` has the caller's buffer, or None, for each output."""
        arrays = self._as_inputs(inputs)
        return self.execute(arrays, [array.shape for array in arrays], into, timeout, cancel)

    def profile(self, inputs: Sequence[object]) -> list[StepTime]:
        """Runs once, and times each step."""
        arrays = self._as_inputs(inputs)
        times: list[StepTime] = []
        self.execute(arrays, [array.shape for array in arrays], times=times)
        return times

    def close(self) -> None:
        """The memory is freed as soon as the runs that are under way have ended."""
        self._open = None

    def leave_workspaces_when_dropped(self) -> None:
        """Otherwise the workspaces keep its code and constants for as long as they last."""
        loaded, idle = self._open or refuse_closed()
        weakref.finalize(self, _forget, weakref.ref(loaded), idle)

    def execute(
        self,
        inputs: list[Array],
        shapes: Shapes,
        into: Sequence[object | None] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        *,
        steps: range | None = None,
        pauses: Mapping[int, Callable[[], object]] | None = None,
        times: list[StepTime] | None = None,
    ) -> list[Array]:
        """`run`, for inputs that `arguments.as_input` has returned. Each step's time is appended to `times`.

        One range of `steps` finds what another left in the arena, unless a call has come between or beside them.
        Each of `pauses` is called, in their order, once so many steps have run. They are not for plans that jump.
        """
        loaded, idle = self._open or refuse_closed()
        workspace = idle.take(loaded.pool)
        try:
            frame = workspace.frame(loaded, shapes)
            outputs = _outputs(loaded, frame, workspace.recycler, inputs, into)
            words = frame.words
            for port, array in enumerate(inputs + outputs, loaded.table.ports.start):
                words[port] = id(array) + _DATA_POINTER
            first, end = (0, len(self.plan.steps)) if steps is None else (steps.start, steps.stop)
            assert 0 <= first <= end <= len(self.plan.steps)
            words[records.Frame.STEP], words[records.Frame.PARKED] = first, 0
            words[records.Frame.IS_TIMED] = times is not None
            log = None if times is None else self._begin_timing(frame, range(first, end))
            try:
                words[records.Frame.TILE_LOG] = log.address if log else 0
                for stop, pause in (*pauses.items(), (end, None)) if pauses else ((end, None),):
                    words[records.Frame.END] = stop
                    if slices.run(loaded.pool, frame, timeout, cancel) == Status.FAILED:
                        raise self._complaint(frame, shapes)
                    if pause:
                        pause()
            finally:
                words[records.Frame.TILE_LOG] = 0
            if times is not None and log:
                times += self._times(frame, shapes, range(first, end), log)
            return outputs
        finally:
            idle.put_back(workspace)  # However the run ended, no thread is at work in it.

    def shortcut(self, entry: Image, shapes: Shapes) -> Repeat | None:
        """A faster way to run inputs of these shapes, if there is one. It keeps the program's memory alive."""
        loaded, idle = self._open or refuse_closed()
        workspace = idle.take(loaded.pool)
        try:
            return make_shortcut(entry, loaded, idle, workspace, workspace.frame(loaded, shapes), slices.SLICE_NS)
        finally:
            idle.put_back(workspace)

    def _as_inputs(self, inputs: Sequence[object]) -> list[Array]:
        loaded, _ = self._open or refuse_closed()
        if len(inputs) != len(self.plan.inputs):
            raise InputError(f"the plan has {len(self.plan.inputs)} inputs, but {len(inputs)} were given")
        return list(map(arguments.as_input, (port.name for port in self.plan.inputs), loaded.input_types, inputs))

    def _complaint(self, frame: Frame, shapes: Shapes) -> InputError:
        step = self.plan.steps[frame.words[records.Frame.STEP]]
        if step.guard:
            return InputError(step.guard.explain(arguments.bind(self.plan.inputs, shapes, self.plan.parameters)))
        details = frame.words[records.Frame.DETAILS : records.Frame.STEPS]
        text = step.complaints[frame.words[records.Frame.COMPLAINT]].format(*details)
        return InputError(f"{text} (at node {', '.join(map(repr, step.sources))})" if step.sources else text)

    def _begin_timing(self, frame: Frame, numbers: range) -> TileLog:
        words, tiles = frame.words, 0
        for record in map(step_record, numbers):
            words[record + StepRecord.SPENT_NS] = words[record + StepRecord.RUNS] = 0
            tiles += max(words[record + StepRecord.TILES], 0)
        return TileLog(tiles, any(step.jump < 0 for step in self.plan.steps))

    def _times(self, frame: Frame, shapes: Shapes, numbers: range, log: TileLog) -> list[StepTime]:
        bindings, logs = arguments.bind(self.plan.inputs, shapes, self.plan.parameters), log.by_step()

        def step_time(number: int) -> StepTime:
            step, record = self.plan.steps[number], frame.words[step_record(number) :]
            ended, spent, runs = (record[each] for each in (StepRecord.ENDED_NS, StepRecord.SPENT_NS, StepRecord.RUNS))
            timed = StepTime.of(step, ended - spent, ended, bindings, runs)
            spans = logs.get(frame.address + 8 * step_record(number), np.empty((0, len(Span._fields)), np.int64))
            return timed._replace(logs=(spans,), has_all_spans=len(spans) >= runs * timed.tiles)

        return [step_time(number) for number in numbers if frame.words[step_record(number) + StepRecord.RUNS]]


def _forget(plan: weakref.ref[LoadedPlan], idle: Workspaces) -> None:
    for workspace in list(idle):
        if loaded := plan():
            workspace.forget(loaded)


def _outputs(
    loaded: LoadedPlan, frame: Frame, recycler: Recycler, inputs: list[Array], into: Sequence[object | None] | None
) -> list[Array]:
    shapes, dtypes = frame.output_shapes, loaded.output_types
    try:
        if into is None and not frame.has_large_outputs:
            return list(map(np.empty, shapes, dtypes))
        outputs: list[Array] = []
        buffers = [None] * len(shapes) if into is None else into
        for port, dtype, shape, buffer in zip(loaded.plan.outputs, dtypes, shapes, buffers, strict=True):
            if buffer is None:
                outputs.append(recycler.empty(len(outputs), shape, dtype))
                continue
            array = arguments.as_output(port.name, dtype, shape, buffer)
            arguments.check_apart(port.name, array, "input", zip(loaded.plan.inputs, inputs, strict=True))
            arguments.check_apart(port.name, array, "that for", zip(loaded.plan.outputs, outputs, strict=False))
            outputs.append(array)
        return outputs
    except (MemoryError, ValueError) as error:  # NumPy refuses even an empty array if its other sizes are vast.
        raise DeviceError(f"cannot get memory for the outputs: {error}") from error


def refuse_closed() -> NoReturn:
    raise ConrodError("the model has been closed")
