"""Runs a routine that has stages on a device. A tensor crosses when the other side first wants it, and never again."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from conrod.devices import dlpack
from conrod.devices.dlpack import Borrowed
from conrod.devices.program import DeviceProgram, transfer_step
from conrod.devices.residence import Residence
from conrod.ir import Array
from conrod.ops.compound import Compound, Remote
from conrod.ops.control import Control
from conrod.plan.plan import Step
from conrod.plan.routine import Instruction, Routine
from conrod.runtime.arguments import Shapes, format_shape
from conrod.runtime.program import Request, StepTime
from conrod.runtime.staged import Prepared, Stage, StagedProgram, StagedRun, Watcher

_Crossed: TypeAlias = Callable[["Twin", bool, int], None]
"""Is told of a tensor that has crossed, whether to the device, and when it set out."""


class Twin(Remote):
    """A tensor that is in main memory, on the device, or in both."""

    def __init__(self, value: Array | Borrowed, dtype: np.dtype[Any], residence: Residence, crossed: _Crossed) -> None:
        self.shape, self.nbytes, self.dtype, self.name = value.shape, value.nbytes, dtype, ""
        self.array: Array | None = None if isinstance(value, Borrowed) else value
        self.borrowed: Borrowed | None = value if isinstance(value, Borrowed) else None
        self._residence, self._crossed = residence, crossed

    def in_main_memory(self) -> Array:
        if self.array is None:
            started = time.monotonic_ns()
            self.array = dlpack.fetch(self._residence.device, self.borrowed, self.dtype)
            self._crossed(self, False, started)
        return self.array

    def on_the_device(self, name: str) -> Borrowed:
        if self.borrowed is None:
            self.name, started, borrowed = name, time.monotonic_ns(), self._residence.lend(self.shape, self.nbytes)
            dlpack.put(self._residence.device, borrowed, self.in_main_memory())
            self.borrowed = borrowed
            self._crossed(self, True, started)
        return self.borrowed


class StagedDeviceProgram(StagedProgram):
    """An input may be `Borrowed`, and so may an output that the request leaves on the device."""

    def __init__(self, routine: Routine, stages: Sequence[Stage], watch: Watcher | None, residence: Residence) -> None:
        super().__init__(routine, stages, watch)
        self._residence = residence

    def execute(self, inputs: Sequence[Any], request: Request) -> list[Any]:
        run = _Run(self, request, self._residence)
        held = [
            run.twin(value, kind.dtype.numpy) if type(value) is Borrowed else run.hold(value)
            for value, kind in zip(inputs, self.routine.inputs, strict=True)
        ]
        outputs = [
            each.borrowed if number in request.left_on_device and getattr(each, "borrowed", None) else _on_host(each)
            for number, each in enumerate(self._call(run, held))
        ]
        return self._hand_over(run, outputs, request)


class _Run(StagedRun):
    """Every tensor that it makes or is given becomes a `Twin`."""

    def __init__(self, program: StagedProgram, request: Request, residence: Residence) -> None:
        super().__init__(program, request)
        self._residence = residence
        self._transfers: dict[Step, Step] = {}  # So that a loop's like ones add up.

    def twin(self, value: Array | Borrowed, dtype: np.dtype[Any]) -> Twin:
        return Twin(value, dtype, self._residence, self._crossed)

    def hold(self, value: Any) -> Any:
        return self.twin(value, value.dtype) if isinstance(value, np.ndarray) and not value.dtype.hasobject else value

    def call(self, body: Routine, arguments: Sequence[Any], part: Prepared | None = None) -> list[Any]:
        return super().call(body, list(map(self.hold, arguments)), part)

    def _apply(self, op: Compound, inputs: list[Any], instruction: Instruction) -> Sequence[Any]:
        given = list(map(self.hold if isinstance(op, Control) else _on_host, inputs))
        return list(map(self.hold, super()._apply(op, given, instruction)))

    def _execute(self, stage: Stage, inputs: list[Any], shapes: Shapes, times: list[StepTime] | None) -> list[Any]:
        if not isinstance(stage, DeviceProgram):
            return list(map(self.hold, super()._execute(stage, list(map(_on_host, inputs)), shapes, times)))
        request, outputs = self._request, []
        for port, shape in zip(stage.plan.outputs, stage.output_shapes(shapes), strict=True):
            dtype = port.type.dtype.numpy
            outputs.append(self.twin(self._residence.lend(shape, math.prod(shape) * dtype.itemsize), dtype))
            outputs[-1].name = port.name
        lent = [self.hold(each).on_the_device(port.name) for each, port in zip(inputs, stage.plan.inputs, strict=True)]
        stage.execute(lent, shapes, [x.borrowed for x in outputs], request.seconds_left(), request.cancel, times=times)
        return outputs

    def _crossed(self, twin: Twin, is_inward: bool, started: int) -> None:
        if self._request.times is not None and twin.nbytes:
            step = transfer_step(twin.name, f"{twin.dtype}{format_shape(twin.shape)}", twin.nbytes, is_inward)
            self._note(self._transfers.setdefault(step, step), StepTime.of(step, started, time.monotonic_ns(), {}))


def _on_host(value: Any) -> Any:
    return value.in_main_memory() if type(value) is Twin else value
