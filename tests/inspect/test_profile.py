import json
from dataclasses import astuple

import pytest

from conrod.inspect.profile import summarise, typical_run
from conrod.inspect.trace import write_trace
from conrod.plan.plan import Step
from conrod.runtime import StepTime

STEPS = [("pool", ("first",)), ("matmul", ("second", "third")), ("matmul", ())]


def run_of(*microseconds):
    """Each step does 6,000 flops and moves 3,000 bytes, and starts a microsecond after the last has ended."""
    run, now = [], 10**15
    for (solver, nodes), length in zip(STEPS, microseconds, strict=True):
        step = Step("kernel", 1, (), (), (), solver, "description", nodes, 0, 0)
        run.append(StepTime(step, now, now + 1000 * length, 1, 6000, 3000))
        now += 1000 * (length + 1)
    return run


RUNS = [run_of(1, 3, 900), run_of(2, 2, 6), run_of(1, 50, 5)]


def test_steps_take_their_medians_and_solvers_their_sums():
    profile = summarise(RUNS)
    assert [step.seconds for step in profile.steps] == pytest.approx([1e-6, 3e-6, 6e-6])
    assert astuple(profile.steps[1])[:6] == pytest.approx((3e-6, 0.3, 6000, 3000, 2, 1))
    assert [(each.solver, each.steps) for each in profile.solvers] == [("matmul", 2), ("pool", 1)]
    assert [each.share for each in profile.solvers] == pytest.approx([0.9, 0.1])
    assert astuple(profile.total) == pytest.approx((1e-5, 1, 18000, 9000, 1.8, 0.9))


@pytest.mark.parametrize("run", [[], run_of(0, 0, 0)])
def test_no_time_gives_no_rates(run):
    total = summarise([run]).total
    assert (total.share, total.gflop_per_second, total.gb_per_second) == (0, 0, 0)


def test_the_trace_is_the_typical_run_in_microseconds(tmp_path):
    write_trace(tmp_path / "trace.json", typical_run(RUNS))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(each["name"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"]
    assert spans == [("first", 0, 1), ("second", 2, 50), ("matmul", 53, 5)]
