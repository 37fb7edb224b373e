"""A model's signature and its program for each size class, which is loaded when it is first needed."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from conrod.api.bounds import describe_values, listed_values
from conrod.api.options import Hooks, Options
from conrod.api.plans import Plans, Refusal, Variations
from conrod.api.signature import listed
from conrod.api.size_classes import SizeClass
from conrod.api.storage import RunnerKind
from conrod.api.tuned import choices_in, open_database
from conrod.api.variants import ForeseenVariants, Variants
from conrod.api.workshop import Reading, Workshop
from conrod.errors import InputError
from conrod.ir import Array
from conrod.plan.bundle import is_bundle
from conrod.plan.image import Image
from conrod.plan.plan import Plan
from conrod.runtime import Program, Workspaces
from conrod.runtime.constants import address_of

if TYPE_CHECKING:
    from conrod.devices.program import DeviceProgram
    from conrod.devices.residence import Residence
    from conrod.runtime.staged import StagedProgram

Runners: TypeAlias = Callable[[RunnerKind], Image]


_log = logging.getLogger("conrod")


class Catalogue:
    python_entry: Image  # It comes with the first program for the CPU.

    def __init__(self, model: Any, options: Options, hooks: Hooks) -> None:
        self.options, self._hooks = options, hooks
        tuned = _tune(model, options, hooks) if options.tune_seconds else None
        workshop = self.workshop = Workshop(model, options, hooks, hooks.processor(), tuned)
        self.cpu, self.device = workshop.cpu, workshop.device
        self._residence: Residence | None = None
        if self.device:
            from conrod.devices import residence

            self._residence = residence.Residence(self.device)
        self._has_warned = False
        self._programs: dict[SizeClass, Program | DeviceProgram | Variants | Refusal] = {}
        self._workspaces = Workspaces() if hooks.workspaces is None else hooks.workspaces
        self._constants: WeakKeyDictionary[Program | DeviceProgram, list[Array]] = WeakKeyDictionary()
        self._start()

    @property
    def cache_hit(self) -> bool:
        return not self.options.tune_seconds and not self.workshop.has_read

    @property
    def instruction_set(self) -> str:
        return (self.device.description.architecture or "opencl") if self.device else self.cpu.name

    def save(self, path: Path) -> None:
        from conrod.api.saving import save

        met = {key: each.met for key, each in self._programs.copy().items() if type(each) is Variants}
        save(path, self.workshop.source, self.options, self._own_edition(met), met, self._hooks.progress)

    def overriding(self, names: tuple[str, ...]) -> Catalogue:
        """That of the same model, with these of its constants as inputs."""
        if self.options.bounds:
            raise InputError(f"overriding the stored value of {listed(names)} needs new code, which `bounds` rules out")
        options = dataclasses.replace(self.options, overridden=names, tune_seconds=0)
        return Catalogue(self.workshop.source, options, self._hooks)

    def program(self, size_class: SizeClass) -> Program | DeviceProgram | Variants:
        if size_class not in self._programs:
            with self.workshop.reading() as reading:
                self._prepare(size_class, reading)
        if isinstance(program := self._programs[size_class], Refusal):
            raise program.error()
        return program

    def variant(self, size_class: SizeClass, answers: tuple[str, ...]) -> StagedProgram:
        """The program that is specialised on these values."""
        workshop = self.workshop
        workshop.storage.forget_weights()  # There is no end to variants, so nothing may pile up for them.
        with workshop.reading() as reading:
            plans = workshop.stored(size_class, answers) or workshop.compile(size_class, answers, reading)
            return self._load_staged(plans, functools.partial(workshop.runner, reading=reading))

    def memory_bytes(self) -> int:
        """Constants, and the arenas of calls that have ended."""
        # By address, as plans share constants.
        held = {address_of(each): each.nbytes for some in self._constants.copy().values() for each in some if each.size}
        arenas = sum(each.needed_bytes for each in list(self._workspaces))
        return sum(held.values()) + arenas + (self._residence.nbytes if self._residence else 0)

    def _own_edition(self, met: Mapping[SizeClass, Sequence[tuple[str, ...]]]) -> Workshop | None:
        """A workshop apart, as what saving reads and compiles is not to stay in memory."""
        workshop = self.workshop
        hooks = dataclasses.replace(self._hooks, observer=None)
        return Workshop(workshop.source, self.options, hooks, self.cpu, workshop.tuned)

    def _start(self) -> None:
        with self.workshop.reading() as reading:
            self.signature, self.classes = self.workshop.signature, self.workshop.classes
            self.host_ops = self.signature.host_ops
            is_eager = self.classes.is_static or bool(self.options.bounds)
            for size_class in self.classes.reachable() if is_eager else ():
                self._prepare(size_class, reading)
        may_compile = self.signature.defaults or any(type(each) is Variants for each in self._programs.values())
        if self.options.bounds or (is_eager and not may_compile):
            self.workshop.source.set_aside()  # Only `save` will read it again.

    def _prepare(self, size_class: SizeClass, reading: Reading) -> None:
        workshop = self.workshop
        runners = functools.partial(workshop.runner, reading=reading)
        if self.options.bounds or workshop.source.holds_graphs:
            self._install(size_class, workshop.variations(size_class, reading), runners, are_all=True)
            return
        if not (plans := workshop.stored(size_class)):
            reading.take_turn()
            if size_class in self._programs:  # Another thread has compiled it meanwhile.
                return
            plans = workshop.compile(size_class, (), reading)
        self._install(size_class, {(): plans}, runners, are_all=False)

    def _install(self, size_class: SizeClass, variations: Variations, runners: Runners, *, are_all: bool) -> None:
        """Unless the variations `are_all` that there will be, a run may have others made."""
        program: Program | DeviceProgram | Variants | Refusal
        compiled = {answers: each for answers, each in variations.items() if isinstance(each, Plans)}
        refusals = {answers: each for answers, each in variations.items() if isinstance(each, Refusal)}
        if not (first := next(iter(compiled.values()), None)):
            program = refusals[()]
        elif first.routine is None:
            program = self._load(*first.stages[0], runners)
            if isinstance(program, Program):
                self.python_entry = runners("python_entry")
        else:
            staged = {answers: self._load_staged(each, runners) for answers, each in compiled.items()}
            if are_all:
                program = ForeseenVariants(staged, first.size_class, refusals, self._unforeseen())
            else:
                program = Variants(staged, first.size_class)
        self._programs.setdefault(size_class, program)

    def _unforeseen(self) -> Refusal:
        """What a request gets whose values lead to no variant."""
        lists = describe_values(listed_values(self.options.bounds, self.signature.inputs))
        return Refusal("input", f"the inputs have a value that `bounds` does not list: {lists}")

    def _load(self, plan: Plan, constants: list[Array], runners: Runners) -> Program | DeviceProgram:
        program: Program | DeviceProgram
        if self._residence and is_bundle(plan.image):
            from conrod.devices.program import DeviceProgram

            others = [each for each in self._constants.copy() if isinstance(each, DeviceProgram)]
            program = DeviceProgram(plan, constants, self._residence, others)
        else:
            program = Program(plan, constants, runners("runner"), self.options.threads, self._workspaces)
            if self._hooks.workspaces is not None:
                program.leave_workspaces_when_dropped()
        self._constants[program] = constants
        return program

    def _load_staged(self, plans: Plans, runners: Runners) -> StagedProgram:
        from conrod.runtime.staged import StagedProgram

        assert plans.routine
        stages = [self._load(plan, constants, runners) for plan, constants in plans.stages]
        for stage in stages:
            if isinstance(stage, Program):
                stage.leave_workspaces_when_dropped()
        if plans.fallback and not self._has_warned:
            self._has_warned = True
            warn_of_fallback(self.options.device, plans.fallback)
        program: StagedProgram
        if self._residence:
            from conrod.devices.staged import StagedDeviceProgram

            program = StagedDeviceProgram(plans.routine, stages, self._hooks.ran, self._residence)
        else:
            program = StagedProgram(plans.routine, stages, self._hooks.ran)
        self.host_ops = tuple(dict.fromkeys(self.host_ops + program.host_ops))
        return program


def warn_of_fallback(device: str, why: str) -> None:
    _log.warning("part of the model runs on the CPU, and not on %s: %s", device, why)


def _tune(model: Any, options: Options, hooks: Hooks) -> dict[str, str]:
    """Searches, and returns all the choices that are then stored."""
    from conrod.api.tuner import tune

    cpu, device = hooks.processor(), hooks.accelerator(options)
    with open_database(options, create=True) as database:
        report = tune(model, options, hooks, database)
        _log.info("tried %d schedules in %.0f seconds: %s", report.tried, report.seconds, report.race or "no winner")
        return choices_in(database, options, cpu, device.description if device else None)
