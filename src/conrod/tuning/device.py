"""Trials on an accelerator."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping

from conrod.devices import Device
from conrod.devices.program import DeviceProgram
from conrod.devices.residence import Residence
from conrod.ir import Array, Bindings
from conrod.plan.image import Image
from conrod.plan.plan import Plan
from conrod.planning import gpu
from conrod.planning.kernels import KernelLibrary
from conrod.planning.placement import PlacedCall
from conrod.solvers.interface import Solver
from conrod.store import Cache
from conrod.tuning.kernels import BorrowingLibrary, TimedLibrary
from conrod.tuning.survey import Excerpt, Survey
from conrod.tuning.trial import Bench, Memory, Trial

# A kernel may take 2 µs, and starting and awaiting it take ten. So a timed run is as many launches as fill this time.
_LEAST_SECONDS = 1e-3
_MOST_REPEATS = 256


class TimedGpuLibrary(TimedLibrary, gpu.GpuLibrary):
    pass


class _BorrowingGpuLibrary(BorrowingLibrary, gpu.GpuLibrary):
    pass


class DeviceBench(Bench):
    kernels: TimedGpuLibrary

    def __init__(
        self, survey: Survey, bindings: Bindings, runner: Image, cache: Cache | None, kernels: KernelLibrary, on: Device
    ) -> None:
        super().__init__(survey, bindings, runner, cache, kernels)
        self.device = on

    def library(self) -> KernelLibrary:
        return _BorrowingGpuLibrary(self.kernels)

    def model(self, solvers: Mapping[str, Solver], tuned: Mapping[str, str], library: KernelLibrary) -> DeviceProgram:
        graph, target = self.survey.graph, self.survey.target
        made = gpu.plan_for_gpu(graph, target, solvers=solvers, tuned=tuned, cache=self.cache, library=library)
        with self.kernels.timing():  # The driver, too, compiles each kernel only once.
            return DeviceProgram(made.plan, made.constants, Residence(self.device))

    def _trial_type(self) -> type[Trial]:
        return _DeviceTrial


class _DeviceTrial(Trial):
    """It is timed on the tensors that it was checked with, which stay on the device."""

    _bench: DeviceBench
    _replay: Callable[[], None] | None = None

    def seconds(self) -> float:
        device = self._bench.device
        with device.turn():
            if not self._replay:
                self._repeats, self._replay = 1, device.record(self._launches)
                while self._time(self._replay) < _LEAST_SECONDS and self._repeats < _MOST_REPEATS:
                    self._repeats *= 4
                    self._replay = device.record(self._launches * self._repeats)
            return self._time(self._replay) / self._repeats

    def _time(self, replay: Callable[[], None]) -> float:
        started = time.perf_counter()
        replay()
        self._bench.device.finish()
        return time.perf_counter() - started

    def _lead_in(self, excerpt: Excerpt) -> list[PlacedCall]:
        return []  # Each launch follows the last one of itself.

    def _load(self, plan: Plan) -> None:
        plan = dataclasses.replace(plan, steps=gpu.without_prefetching(plan.steps))
        self._resident = DeviceProgram(plan, [], Residence(self._bench.device))

    def _compute(self, memory: Mapping[Memory, Array]) -> None:
        device, arrays, result = self._bench.device, self._arguments(memory), self._output.place[:2]
        with device.turn():
            self._launches, addresses = self._resident.stage(arrays)
            for launch in self._launches:
                device.launch(launch)
            device.read(memory[result], addresses[list(self._lengths).index(result)])
            device.finish()
