"""A model's signature and its program for each size class: from memory, else from the cache, else compiled."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from conrod import system
from conrod.api.options import Hooks, Options
from conrod.api.signature import Signature
from conrod.api.size_classes import SizeClass, SizeClasses
from conrod.api.source import Source
from conrod.api.storage import RunnerKind, Storage
from conrod.api.tuned import open_database, stored_choices
from conrod.errors import ModelError, UnsupportedError
from conrod.hardware import named_cpu
from conrod.ir import Array
from conrod.plan.file import Document
from conrod.plan.image import Image
from conrod.plan.plan import Plan
from conrod.runtime import Program, Workspace
from conrod.runtime.constants import address_of
from conrod.store import Cache

if TYPE_CHECKING:
    from conrod.api.compiler import Compiler

_LEAST_COLLECTED_BYTES = 1 << 20  # In a large process, a full collection takes longer than compiling a small model.

_log = logging.getLogger("conrod")

# The compiler holds the GIL nearly throughout, so taking turns costs little. It has locks of its own, and LLVM's.
_compiler_lock = threading.RLock()
system.hold_across_fork(_compiler_lock.acquire, _compiler_lock.release)


class Catalogue:
    python_entry: Image  # It comes with the first program.

    def __init__(self, model: Any, options: Options, hooks: Hooks) -> None:
        self.options, self._hooks = options, hooks
        self.cpu = hooks.processor()
        self._tuned = _tune(model, options, hooks) if options.tune_seconds else stored_choices(options, self.cpu)
        self.cache_hit = not options.tune_seconds  # Until the model has to be read.
        self._storage = Storage(Cache())
        self._programs: dict[SizeClass, Program] = {}
        self._workspaces: list[Workspace] = []
        self._constant_bytes: dict[int, int] = {}  # By address, as size classes share constants.

        source = Source(model, self._storage.cache)
        self._source: Source | None = source
        with self._reading(source) as reading:
            self._hold_weights(reading)
            self._key = [source.digests, options.shapes, options.bounds, options.outputs]
            self.signature = self._signature(reading)
            self.classes = SizeClasses(self.signature.inputs, options.bounds, self.signature.can_tie)
            if self.classes.is_static or options.bounds:
                self._prepare_all(reading)
        if self._programs.keys() >= set(self.classes.reachable()):
            self._source = None

    def program(self, size_class: SizeClass) -> Program:
        source = self._source
        if size_class not in self._programs:
            assert source is not None
            with self._reading(source) as reading:
                self._prepare(size_class, reading)
        return self._programs[size_class]

    def memory_bytes(self) -> int:
        """Constants, and the arenas of calls that have ended."""
        return sum(self._constant_bytes.values()) + sum(each.needed_bytes for each in list(self._workspaces))

    @contextmanager
    def _reading(self, source: Source) -> Iterator[_Reading]:
        reading = _Reading(source, self.options, self._hooks)
        with reading.cleanup:
            yield reading
        if reading.forget():
            self.cache_hit = False

    def _hold_weights(self, reading: _Reading) -> None:
        source = reading.source
        if stored := self._storage.get("locations", source.own_digest):
            locations = stored[0]
            source.fetch_weights(locations)
        else:
            locations = reading.compiler().weights_locations
            self._storage.put("locations", source.own_digest, locations)
        source.hold_weights(locations)

    def _signature(self, reading: _Reading) -> Signature:
        if stored := self._storage.get("signature", self._key):
            return Signature.read(stored[0])
        signature = reading.compiler().signature()
        self._storage.put("signature", self._key, signature.describe())
        return signature

    def _prepare_all(self, reading: _Reading) -> None:
        reachable = self.classes.reachable()
        for size_class in reachable:
            try:
                self._prepare(size_class, reading)
            except UnsupportedError:
                # A model that works only while its sizes are tied is still of use: other requests get this error.
                if size_class != SizeClass.GENERAL or len(reachable) == 1:
                    raise

    def _prepare(self, size_class: SizeClass, reading: _Reading) -> None:
        key = [self._key, self.cpu.fingerprint(), self.options.threads, size_class.value, sorted(self._tuned.items())]
        found = None if self._hooks.observer else self._storage.plan(key)
        if found is None:
            reading.take_turn()
            if size_class in self._programs:  # Another thread has compiled it meanwhile.
                return
            found = self._compile(size_class, key, reading)
        plan, constants = found
        self.python_entry = self._runner("python_entry", reading)
        program = Program(plan, constants, self._runner("runner", reading), self.options.threads, self._workspaces)
        if self._programs.setdefault(size_class, program) is program:
            self._constant_bytes = self._constant_bytes | {
                address_of(each): each.nbytes for each in constants if each.size
            }

    def _compile(self, size_class: SizeClass, key: Document, reading: _Reading) -> tuple[Plan, list[Array]]:
        _log.info("compiling %s for the size class %r", reading.source.label, size_class.value)
        compiler, cache = reading.compiler(), self._storage.cache
        try:
            plan, constants, _ = compiler.compile(self.classes, size_class, self.cpu, cache, self._tuned)
        except (ModelError, UnsupportedError):
            if size_class != SizeClass.ONE or self.classes.is_static:
                raise
            # Sizes of 1 are too small for this model, which a plan with guards blames on the input.
            plan, constants, _ = compiler.compile(self.classes, SizeClass.SOME, self.cpu, cache, self._tuned)
        return plan, self._storage.put_plan(key, plan, constants)

    def _runner(self, kind: RunnerKind, reading: _Reading) -> Image:
        if stored := self._storage.runner(kind):
            return stored
        reading.take_turn()
        from conrod import runner

        build = runner.build if kind == "runner" else runner.build_python_entry
        image = build(named_cpu("generic"))  # It does no arithmetic, so one serves every instruction set.
        self._storage.put_runner(image, kind)
        return image


def _tune(model: Any, options: Options, hooks: Hooks) -> dict[str, str]:
    """Searches, and returns all the choices that are then stored."""
    from conrod.api.tuner import tune
    from conrod.tuning.database import Machine

    with open_database(options, create=True) as database:
        report = tune(model, options, hooks, database)
        _log.info("tried %d schedules in %.0f seconds: %s", report.tried, report.seconds, report.race or "no winner")
        return database.winners(Machine(report.hardware, report.threads))


class _Reading:
    """The compiler, which is opened only if it is needed, and for no longer than one request."""

    def __init__(self, source: Source, options: Options, hooks: Hooks) -> None:
        self.source, self._options, self._hooks = source, options, hooks
        self.cleanup = ExitStack()
        self._compiler: Compiler | None = None

    def take_turn(self) -> None:
        self.cleanup.enter_context(_compiler_lock)

    def compiler(self) -> Compiler:
        if self._compiler is None:
            self.take_turn()
            from conrod.api.compiler import open_compiler

            self._compiler = self.cleanup.enter_context(open_compiler(self.source, self._options, self._hooks))
        return self._compiler

    def forget(self) -> bool:
        """Frees the model and its graphs. Returns whether it had been read."""
        if self._compiler is None:
            return False
        self._compiler = None
        if self.source.nbytes >= _LEAST_COLLECTED_BYTES:
            gc.collect()  # Graphs are full of cycles.
            system.release_free_memory()
        return True
