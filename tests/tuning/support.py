"""A toy solver with numbered schedules, and a stopwatch that tells whatever times a test wants."""

from dataclasses import dataclass

import numpy as np

from conrod import ops
from conrod.api.direct import built_runner
from conrod.hardware import host_cpu
from conrod.ir import DType, Formula, sizes
from conrod.ops.scalars import call
from conrod.solvers.cpu.pointwise import Map
from conrod.solvers.interface import Offer, Operand, Schedule, Target
from conrod.tuning import search
from conrod.tuning.database import Machine

TARGET = Target(host_cpu(), threads=2)
MACHINE = Machine.of(TARGET.cpu, TARGET.threads)


@dataclass(frozen=True)
class Toy(Schedule):
    formula: Formula
    number: int
    flaw: str | None

    def emit(self, kernel, inputs, output):
        if self.flaw == "raises":
            raise ZeroDivisionError
        if self.flaw != "idle":
            Map(call("mul", self.formula, 1.001) if self.flaw == "inexact" else self.formula).emit(
                kernel, inputs, output
            )


def toy_solvers(count, flaws=None):
    def offers(layer, target):
        for number in range(count if target.thorough else 1):
            schedule = Toy(layer.op.formula, number, (flaws or {}).get(number))
            yield Offer(schedule, target.estimate(layer.result.elements), lambda _: list(map(Operand, layer.inputs)))

    return {"toy": offers}


def toy(number, flaw=None):
    return f"toy: Toy(number={number}{f', flaw={flaw!r}' if flaw else ''})"


def negations(*lengths):
    builder = ops.Builder()
    for number, length in enumerate(lengths):
        builder.graph.outputs[f"y{number}"] = builder.call("neg", builder.input(f"x{number}", DType.float32, [length]))
    return builder.graph


class FakeStopwatch(search.Stopwatch):
    """`trial_ms` maps a choice's name to its time, and `model_ms` a plan. Only what is timed moves the clock."""

    def __init__(self, trial_ms=lambda name: 1.0, model_ms=lambda plan: 1.0):
        self.time, self.timed = 0.0, []
        self._trial_ms, self._model_ms = trial_ms, model_ms

    def now(self):
        return self.time

    def trial(self, trial):
        self.timed.append((trial.site.problem, trial.name))
        return self._pass(self._trial_ms(trial.name))

    def model(self, program, inputs):
        return self._pass(self._model_ms(program.plan))

    def _pass(self, milliseconds):
        self.time += milliseconds / 1e3
        return milliseconds / 1e3


def random_inputs(graph, bindings=None):
    rng = np.random.default_rng(0)
    return {
        value.name: rng.standard_normal(sizes.evaluate_shape(value.shape, bindings or {}), np.float32)
        for value in graph.inputs
    }


def tune(graph, solvers, database, stopwatch, seconds=1000, target=TARGET, release="1"):
    setting = search.Setting(target, built_runner(), release, solvers=solvers, stopwatch=stopwatch)
    return search.tune(graph, random_inputs(graph, target.typical), setting, database, stopwatch.now() + seconds)
