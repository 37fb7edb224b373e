"""Plans a case of the solvers' table for a device, with any of the offers, and judges the results."""

import dataclasses
import random

import numpy as np
import pytest

from conrod.devices import Address
from conrod.devices.program import DeviceProgram
from conrod.devices.residence import Residence
from conrod.hardware import host_cpu
from conrod.ir import DType, TensorType
from conrod.plan.plan import Place, Port
from conrod.planning import gpu
from conrod.planning.fusion import fuse
from conrod.planning.names import problem_name
from conrod.planning.selection import Selector
from conrod.solvers.gpu import SOLVERS
from conrod.solvers.interface import Target
from tests.gpu.devices import Emulated
from tests.solvers.harness import Values, assert_agrees

_GUARD = 256
_TF32_TOLERANCE = 2 * 2.0**-10  # As for float16, which has as many bits.


def choices(graph, target):
    """Each way to overrule one layer's choice, by solver and kind of schedule."""
    selector, kinds = Selector(SOLVERS, target), {}
    for layer, decision in selector.decide(fuse(graph, retypes=True)).items():
        problem = problem_name(decision.reach, target)
        for choice in selector.every_choice(layer):
            tiling = getattr(choice.offer.schedule, "tiling", None)
            kind = choice.solver, tiling and (tiling.tile.engine, tiling.split > 1)
            if choice.name != decision.default.name:
                kinds.setdefault(kind, []).append({problem: choice.name})
    return kinds


def check(case, device, *, others=0, allows_tf32=False, most_bindings=None):
    """Runs the default plan, and so many `others` of each kind. Returns the solvers that ran."""
    graph, drawn = case.graph()
    target = Target(host_cpu(), typical=case.bindings[0], gpu=device.description, allows_tf32=allows_tf32)
    for node in graph.nodes:
        if reason := gpu.refusal(node, target):
            pytest.skip(f"it would run on the CPU: {reason}")
    rng, ran = random.Random(case.name), set()
    kinds = choices(graph, target).values() if others else ()
    feeds = list(dataclasses.replace(case, bindings=case.bindings[:most_bindings]).feeds(drawn))
    expected = [Values(bindings, arrays)[graph.outputs["y"]] for bindings, arrays in feeds]
    for tuned in [None, *(each for found in kinds for each in rng.sample(found, min(others, len(found))))]:
        run, solvers = _load(graph, target, tuned, device)
        ran |= solvers
        for (bindings, arrays), wanted in zip(feeds, expected, strict=True):
            what, result = f"{tuned} at {bindings}", run(list(arrays.values()))
            if allows_tf32:
                assert_close_in_tf32(result, wanted, what)
            else:
                assert_agrees(result, wanted, exact=case.exact, may_spread_nan="winograd" in solvers, what=what)
    return ran


def assert_close_in_tf32(actual, expected, what):
    typical = np.sqrt(np.mean(np.where(np.isfinite(expected), expected, 0) ** 2)) if expected.size else 0
    np.testing.assert_allclose(actual, expected, _TF32_TOLERANCE, 2 * _TF32_TOLERANCE * typical, err_msg=what)


def _load(graph, target, tuned, device):
    """The output lies between two guards. All three start as NaN, so that a stray or a missing write shows."""
    compilation = gpu.plan_for_gpu(graph, target, tuned=tuned)
    plan, (port,) = compilation.plan, compilation.plan.outputs
    shifted = lambda place: Place("output", 0, place.offset + _GUARD) if place.kind == "output" else place  # noqa: E731
    guarded = dataclasses.replace(
        plan,
        outputs=(Port("guarded", TensorType(DType.uint8, (port.type.nbytes + 2 * _GUARD,))), port),
        steps=tuple(dataclasses.replace(step, places=tuple(map(shifted, step.places))) for step in plan.steps),
    )
    residence = Residence(device)
    program = DeviceProgram(guarded, compilation.constants, residence)

    def run(inputs):
        shapes = [each.shape for each in inputs]
        if not isinstance(device, Emulated):  # Its new memory is poisoned already.
            program.execute(inputs, shapes)
        with device.turn():
            if residence.arena is not None:
                device.write(Address(residence.arena), np.full(residence.arena_bytes, 0xFF, np.uint8))
                device.finish()
        memory, unwritten = program.execute(inputs, shapes)
        assert (memory[:_GUARD] == 0xFF).all() and (memory[-_GUARD:] == 0xFF).all(), "a kernel wrote outside its output"
        return memory[_GUARD:-_GUARD].view(unwritten.dtype).reshape(unwritten.shape)

    return run, {step.solver for step in plan.steps}
