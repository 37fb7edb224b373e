"""Every offer of every solver, for every case of the table."""

import pytest

from conrod.hardware import host_cpu
from conrod.solvers.interface import Target
from tests.codegen.harness import CPUS, RUNNABLE, on_runnable_cpus
from tests.solvers.case import sample
from tests.solvers.harness import Values, assert_agrees, candidates
from tests.solvers.table import CASES


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@on_runnable_cpus
@over(CASES)
def test_every_offer_agrees_with_the_reference(case, cpu):
    graph, drawn = case.graph()
    offered = candidates(case, graph, Target(cpu, 2, case.bindings[0]))
    for bindings, feeds in case.feeds(drawn):
        values = Values(bindings, feeds)
        for candidate in offered:
            what = f"{candidate} at {bindings}"
            result = candidate.run(values)
            spreads = "winograd" in candidate.solver
            assert_agrees(result, values[candidate.output], exact=case.exact, may_spread_nan=spreads, what=what)
            for flush in ("start", "end"):
                assert candidate.run(values, flush).tobytes() == result.tobytes(), what
