"""Spares a search from writing the untuned model's kernels again and again."""

from __future__ import annotations

from collections.abc import Callable

from conrod.plan.image import Image
from conrod.planning.kernels import KernelLibrary, NamedKernel
from conrod.solvers.interface import Schedule, Target
from conrod.solvers.layouts import Layout
from conrod.store import Cache


class TimedLibrary(KernelLibrary):
    """Counts the time that goes on kernels, which planning the model a second time does not take again."""

    def __init__(self, target: Target, now: Callable[[], float]) -> None:
        super().__init__(target)
        self.seconds, self._now = 0.0, now

    def add(self, solver: str, schedule: Schedule, layouts: tuple[Layout, ...]) -> NamedKernel:
        started = self._now()
        kernel = super().add(solver, schedule, layouts)
        self.seconds += self._now() - started
        return kernel

    def compile(self, cache: Cache | None, progress: Callable[[int, int], None] | None) -> Image:
        started = self._now()
        image = super().compile(cache, progress)
        self.seconds += self._now() - started
        return image


class BorrowingLibrary(KernelLibrary):
    """Takes from the lender what that has written already."""

    def __init__(self, lender: KernelLibrary) -> None:
        super().__init__(lender.target)
        self._lender = lender

    def add(self, solver: str, schedule: Schedule, layouts: tuple[Layout, ...]) -> NamedKernel:
        if kernel := self._lender.written.get((schedule, layouts)):
            self.texts[kernel.name] = self._lender.texts[kernel.name]
        return kernel or super().add(solver, schedule, layouts)
