"""A plan that is ready to run on a device, where its weights and its arena stay."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from conrod.codegen import abi
from conrod.devices import dlpack
from conrod.devices.dlpack import Borrowed
from conrod.devices.interface import Address, Launch
from conrod.devices.residence import SLACK_BYTES, Residence
from conrod.devices.runs import Blueprint, Run
from conrod.errors import InputError
from conrod.ir import Array, sizes
from conrod.plan.bundle import unbundle
from conrod.plan.plan import Plan, Port, Step
from conrod.runtime import arguments
from conrod.runtime.arguments import Shapes
from conrod.runtime.constants import address_of
from conrod.runtime.program import Request, StepTime

Tensor: TypeAlias = Array | Borrowed

_LEAST_ALIGNMENT = 16  # What kernels assume. A caller's tensor with less goes through a copy.
_STEPS_BETWEEN_CHECKS = 16
_BRIEF_SECONDS = 0.01  # Stopping a shorter run early is not worth giving up its recording.


class DeviceProgram:
    """Runs from several threads take turns. `others` are programs whose constants it may share."""

    _uploaded: dict[object, Any]

    def __init__(
        self, plan: Plan, constants: Sequence[Array], residence: Residence, others: Sequence[DeviceProgram] = ()
    ) -> None:
        self.plan, self._residence, device = plan, residence, residence.device
        device._refuse_after_fork()
        codes = unbundle(plan.image)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            kernels = dict(zip((code.name for code in codes), pool.map(device.build, codes), strict=True))
        self._token = object()  # It stands for this program among the runs, which must not keep it alive.
        self._held = constants  # So that their addresses stay their own.
        slots = {id(step): n for n, step in enumerate(each for each in plan.steps if each.complaints)}
        self._may_complain = bool(slots)
        self._flags = np.zeros((len(slots) or 1, abi.CONTEXT_WORDS), np.int64)
        self._output_types = [port.type.dtype.numpy for port in plan.outputs]
        self._latest: tuple[Shapes, dict[str, int], Shapes] | None = None
        known = {key: memory for other in others for key, memory in other._uploaded.items()}
        with device.turn():
            self._uploaded = {
                _key(each): known[_key(each)] if _key(each) in known else self._upload(each) for each in constants
            }
            self._flag_memory = device.allocate_flags(self._flags.nbytes)
            device.write(Address(self._flag_memory), self._flags)
            device.finish()
        flags = (Address(self._flag_memory, slots.get(id(step), 0) * self._flags[0].nbytes) for step in plan.steps)
        self._blueprint = Blueprint(plan, kernels, [self._uploaded[_key(each)] for each in constants], flags)

    def execute(
        self,
        inputs: Sequence[Tensor],
        shapes: Shapes,
        into: Sequence[object | None] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
        *,
        times: list[StepTime] | None = None,
    ) -> list[Any]:
        """As `Program.execute`. It returns once the results are there."""
        residence = self._residence
        device = residence.device
        request = None if timeout is None and cancel is None else Request((0, 0), timeout, cancel)
        _, bindings, output_shapes = self._measure(shapes)
        outputs = self._outputs(output_shapes, into)
        tensors = [*inputs, *outputs]
        whereabouts, first_output = tuple(map(_in_place, tensors)), len(inputs)
        copied = [number for number, address in enumerate(whereabouts) if not address]
        key = (self._token, *shapes, *copied)
        with device.turn():
            run, is_watched = residence.runs.get(key), times is not None
            if request:
                request.seconds_left()
                is_watched = is_watched or not (run and run.is_brief)
            replay = run.recordings.get(whereabouts) if run and not is_watched else None
            if into and (copied or not replay):
                self._check_apart(tensors, into)
            if not run:
                run = self._lay_out(bindings, tensors)
            elif not replay:
                run.move(_places(tensors))
            try:
                for number in copied:
                    if number < first_output:
                        self._transfer(number, tensors[number], run, times)
                if replay:
                    replay()
                elif is_watched:
                    self._launch_watched(run, request, bindings, times)
                else:
                    run.queue(device, whereabouts)
                residence.runs[key] = residence.runs.pop(key, run)  # The device is at work meanwhile.
                results = [each.owner if type(each) is Borrowed else each for each in outputs]
                for number in copied:
                    if number >= first_output:
                        self._transfer(number, tensors[number], run, times)
            finally:
                if self._may_complain:
                    device.read(self._flags, Address(self._flag_memory))
                device.finish()  # However the run ended, nothing of the caller's is in use.
                complaint = self._take_complaint() if self._may_complain and np.count_nonzero(self._flags) else None
        if complaint:
            raise complaint
        return results

    def output_shapes(self, shapes: Shapes) -> Shapes:
        return self._measure(shapes)[2]

    def stage(self, inputs: Sequence[Array]) -> tuple[list[Launch], list[Address]]:
        """For timing kernels alone, within the device's turn. It copies the inputs in, and launches nothing.

        Returns the launches of a run, and the addresses of its inputs and outputs.
        """
        _, bindings, output_shapes = self._measure([each.shape for each in inputs])
        run = self._lay_out(bindings, [*inputs, *self._outputs(output_shapes, None)])
        for number, tensor in enumerate(inputs):
            self._transfer(number, tensor, run, None)
        self._residence.device.finish()
        return run.launches, run.ports

    def _upload(self, constant: Array) -> Any:
        device = self._residence.device
        memory = device.allocate(constant.nbytes + SLACK_BYTES)
        if constant.size:
            device.write(Address(memory), np.ascontiguousarray(constant))
            device.finish()
        return memory

    def _measure(self, shapes: Shapes) -> tuple[Shapes, dict[str, int], Shapes]:
        """With the values of the symbols, and the outputs' shapes."""
        if (latest := self._latest) and latest[0] == shapes:
            return latest
        plan = self.plan
        bindings = arguments.bind(plan.inputs, shapes, plan.parameters)
        for guard in plan.guards:
            if sizes.evaluate(guard.margin, bindings) < 0:
                pairs = zip(plan.inputs, shapes, strict=False)
                given = ", ".join(f"{port.name!r} {arguments.format_shape(shape)}" for port, shape in pairs)
                raise InputError(f"the inputs ({given}) do not fit the model: {guard.explain(bindings)}")
        latest = self._latest = shapes, bindings, [sizes.evaluate_shape(x.type.shape, bindings) for x in plan.outputs]
        return latest

    def _outputs(self, shapes: Shapes, into: Sequence[object | None] | None) -> list[Tensor]:
        return list(map(self._output, self.plan.outputs, self._output_types, shapes, into or [None] * len(shapes)))

    def _check_apart(self, tensors: Sequence[Tensor], into: Sequence[object | None]) -> None:
        ports = (*self.plan.inputs, *self.plan.outputs)
        for number, buffer in enumerate(into, len(self.plan.inputs)):
            for port, other in zip(ports, tensors[:number] if buffer is not None else (), strict=False):
                if _overlap(tensors[number], other):
                    raise InputError(f"the buffer for output {ports[number].name!r} overlaps that of {port.name!r}")

    def _output(self, port: Port, dtype: np.dtype[Any], shape: tuple[int, ...], buffer: object | None) -> Tensor:
        if buffer is None:
            return dlpack.empty_array(shape, dtype)
        what = f"the buffer for output {port.name!r}"
        if not (borrowed := dlpack.borrow(self._residence.device, what, dtype, buffer)):
            return arguments.as_output(port.name, dtype, shape, buffer)
        borrowed.require_shape(what, shape)
        return borrowed

    def _lay_out(self, bindings: dict[str, int], tensors: Sequence[Tensor]) -> Run:
        places = _places(tensors)
        ports: list[Address | int] = [places.get(number, each.nbytes) for number, each in enumerate(tensors)]
        return self._blueprint.lay_out(self._residence, bindings, ports)

    def _transfer(self, number: int, tensor: Tensor, run: Run, times: list[StepTime] | None) -> None:
        if not tensor.nbytes:
            return
        device, is_input, started = self._residence.device, number < len(self.plan.inputs), time.monotonic_ns()
        if isinstance(tensor, Borrowed):
            to, source = (run.ports[number], tensor.place)[:: 1 if is_input else -1]
            device.copy(to, source, tensor.nbytes)
        elif is_input:
            device.write(run.ports[number], tensor)
        else:
            device.read(tensor, run.ports[number])
        if times is not None:
            device.finish()
            port = (*self.plan.inputs, *self.plan.outputs)[number]
            step = transfer_step(port.name, str(port.type), tensor.nbytes, is_input)
            times.append(StepTime.of(step, started, time.monotonic_ns(), {}))

    def _launch_watched(
        self, run: Run, request: Request | None, bindings: dict[str, int], times: list[StepTime] | None
    ) -> None:
        device = self._residence.device
        if times is not None:
            now = time.monotonic_ns()  # The device's clock is its own, so the steps are laid end to end.
            for step, nanoseconds in zip(run.steps, device.nanoseconds(run.launches), strict=True):
                times.append(StepTime.of(step, now, now := now + nanoseconds, bindings))
        elif request:
            started = time.monotonic()
            for first in range(0, len(run.launches), _STEPS_BETWEEN_CHECKS):
                request.seconds_left()
                for launch in run.launches[first : first + _STEPS_BETWEEN_CHECKS]:
                    device.launch(launch)
                device.finish()
            run.is_brief = time.monotonic() - started < _BRIEF_SECONDS

    def _take_complaint(self) -> InputError:
        """That of the first step to have one. The later ones may only have met its unwritten results."""
        steps = (step for step in self.plan.steps if step.complaints)
        step, words = next((step, words) for step, words in zip(steps, self._flags.tolist(), strict=True) if any(words))
        self._flags[...] = 0
        self._residence.device.write(Address(self._flag_memory), self._flags)
        self._residence.device.finish()
        text = step.complaints[words[abi.ERROR] - 1].format(*words[abi.DETAILS :])
        return InputError(f"{text} (at node {', '.join(map(repr, step.sources))})" if step.sources else text)


def transfer_step(name: str, kind: str, nbytes: int, is_inward: bool) -> Step:
    description = f"{'to' if is_inward else 'from'} the device -> {kind}"
    return Step("", 1, (), (), (), "transfer", description, (name,) if name else (), 0, nbytes)


def _key(constant: Array) -> object:
    return address_of(constant), constant.dtype, constant.shape, constant.strides


def _in_place(tensor: Tensor) -> int:
    """The address at which kernels use the caller's own tensor, or 0."""
    return tensor.address if isinstance(tensor, Borrowed) and tensor.address % _LEAST_ALIGNMENT == 0 else 0


def _places(tensors: Sequence[Tensor]) -> dict[int, Address]:
    """Of those that are used in place."""
    return {number: each.place for number, each in enumerate(tensors) if type(each) is Borrowed and _in_place(each)}


def _overlap(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, Borrowed) and isinstance(b, Borrowed):
        return a.overlaps(b)
    return not isinstance(a, Borrowed) and not isinstance(b, Borrowed) and np.may_share_memory(a, b)
