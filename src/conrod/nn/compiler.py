"""Takes a problem through the ordinary pipeline, with a say in which solver computes its main operator."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from conrod import ops, passes, planning, runner
from conrod.api.storage import Storage
from conrod.errors import InputError, ModelError
from conrod.hardware import host_cpu, named_cpu
from conrod.ir import Graph
from conrod.nn.problem import Problem
from conrod.plan.image import Image
from conrod.planning.fusion import fuse
from conrod.runtime import Program, forks
from conrod.solvers.cpu import SOLVERS
from conrod.solvers.interface import Layer, Offer, Refusal, Solver, Target
from conrod.store import Cache

if TYPE_CHECKING:
    from conrod.devices import Device
    from conrod.devices.program import DeviceProgram

lock = threading.RLock()


@contextmanager
def _compiling() -> Iterator[None]:
    try:
        with forks.postponed(), lock:
            yield
    except ModelError as error:  # The graph was made from the caller's arguments.
        raise InputError(str(error)) from None


def solvers_for(device: Device | None) -> Mapping[str, Solver]:
    if device is None:
        return SOLVERS
    from conrod.solvers import gpu

    return gpu.SOLVERS


class Draft:
    """A problem's optimised graph, and what each solver says to its main layer. It can be compiled once."""

    def __init__(self, problem: Problem, *, thorough: bool = False, device: Device | None = None) -> None:
        self.target = Target(host_cpu(), problem.threads, gpu=device.description if device else None)
        self._device, self._solvers, is_gpu = device, solvers_for(device), device is not None
        self.offers: dict[str, list[Offer]] = {}  # The cheapest solver first, and each one's cheapest offer first.
        self.refusals: dict[str, str] = {}
        with _compiling():
            self._graph = passes.optimise(problem.graph(keeps_halves=is_gpu), halves=is_gpu)
            layers = [x for x in fuse(self._graph, retypes=is_gpu) if not isinstance(x.op, ops.View | ops.Concat)]
            self._main = max(reversed(layers), key=self._weight, default=None)
            if self._main:
                self._ask(self._main, replace(self.target, thorough=thorough))

    def compile(self, solver: str | None = None, rank: int = 0) -> Program:
        """With the solver's offer of this rank, or else with the planner's own choice."""
        with _compiling():
            return cpu_program(self._graph, self.target, self._narrowed(solver, rank))

    def load(self, solver: str | None = None, rank: int = 0) -> Program | DeviceProgram:
        """As `compile`, but on the device if there is one."""
        if not self._device:
            return self.compile(solver, rank)
        with _compiling():
            return device_program(self._graph, self.target, self._narrowed(solver, rank), self._device)

    def require(self, solver: str) -> None:
        if solver not in self.offers:
            reason = self.refusals.get(solver, "it is not one for this operator")
            raise InputError(f"the solver {solver!r} does not apply: {reason}. These do: {', '.join(self.offers)}")

    def _narrowed(self, solver: str | None, rank: int) -> Mapping[str, Solver]:
        if solver is None or not self._main:
            return self._solvers
        self.require(solver)
        return {name: partial(self._only, solver, self.offers[solver][rank], name) for name in self._solvers}

    def _ask(self, layer: Layer, target: Target) -> None:
        for name, solver in self._solvers.items():
            try:
                if offers := sorted(solver(layer, target), key=lambda offer: offer.cycles):
                    self.offers[name] = offers
            except Refusal as refusal:
                self.refusals[name] = str(refusal)
        self.offers = dict(sorted(self.offers.items(), key=lambda item: item[1][0].cycles))

    def _only(self, solver: str, offer: Offer, name: str, layer: Layer, target: Target) -> Iterable[Offer]:
        if self._main is None or layer.nodes != self._main.nodes:
            return self._solvers[name](layer, target)
        return [offer] if name == solver else []

    def _weight(self, layer: Layer) -> tuple[bool, bool, int]:
        """Casts and other preparations are never the main layer, nor are the products that feed a recurrent loop."""
        flops = self.target.estimate(layer.op.flops([x.type for x in layer.inputs], layer.result))
        return (
            isinstance(layer.op, ops.Recurrent),
            not isinstance(layer.op, ops.Pointwise | ops.Pad | ops.Gather),
            flops,
        )


def load_graph(
    graph: Graph, device: Device | None, threads: int, typical: Mapping[str, int] | None = None
) -> Program | DeviceProgram:
    """For any graph that is one plan. Its free sizes are planned at their `typical` values."""
    target = Target(host_cpu(), threads, typical or {}, gpu=device.description if device else None)
    with _compiling():
        graph, solvers = passes.optimise(graph, halves=device is not None), solvers_for(device)
        return device_program(graph, target, solvers, device) if device else cpu_program(graph, target, solvers)


def cpu_program(graph: Graph, target: Target, solvers: Mapping[str, Solver]) -> Program:
    made = planning.plan_graph(graph, target, solvers=solvers, cache=(cache := Cache()))
    return Program(made.plan, made.constants, _runner(Storage(cache)), target.threads)


def device_program(graph: Graph, target: Target, solvers: Mapping[str, Solver], device: Device) -> DeviceProgram:
    from conrod.devices.program import DeviceProgram
    from conrod.devices.residence import Residence
    from conrod.planning.gpu import plan_for_gpu

    made = plan_for_gpu(graph, target, solvers=solvers, cache=Cache())
    return DeviceProgram(made.plan, made.constants, Residence(device))


def _runner(storage: Storage) -> Image:
    cpu = named_cpu("generic")
    if not (image := storage.runner("runner", cpu)):
        storage.put_runner(image := runner.build(cpu), "runner", cpu)
    return image
