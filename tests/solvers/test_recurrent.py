"""However a recurrent loop is cut up, and however many threads turn up for it, it gives the same bits."""

import pytest

from conrod import ops
from conrod.api.direct import load_compilation
from conrod.hardware import host_cpu
from conrod.planning import plan_graph
from conrod.planning.fusion import fuse
from conrod.solvers.cpu import SOLVERS, recurrent
from conrod.solvers.interface import Target
from tests.solvers.harness import Candidate, Values, assert_agrees
from tests.solvers.table import CASES

LARGE = [case for case in CASES if isinstance(case.make, ops.Recurrent) and case.symbolic and "large" in case.name]


@pytest.mark.parametrize("case", LARGE, ids=lambda case: case.name)
def test_a_team_gives_the_bits_of_a_lone_tile(case):
    alone, crowded = (Target(host_cpu(), threads, case.bindings[0], thorough=True) for threads in (1, 3))
    graph, drawn = case.graph()
    (layer,) = fuse(graph)
    bindings, feeds = next(case.feeds(drawn))
    values = Values(bindings, feeds)
    expected = Candidate("recurrent", next(recurrent.offers(layer, alone)), layer, alone, "plain").run(values)
    assert_agrees(expected, values[layer.output])

    team = max(recurrent.offers(layer, crowded), key=lambda offer: offer.schedule.parts)
    assert team.schedule.parts == 3
    assert Candidate("recurrent", team, layer, crowded, "plain").run(values).tobytes() == expected.tobytes()

    solvers = SOLVERS | {"recurrent": lambda each, _: [team] if each.op == layer.op else []}
    compilation = plan_graph(graph, crowded, solvers=solvers)
    for threads in (1, 2, 3):
        program = load_compilation(compilation, threads=threads)
        for _ in range(200):
            assert program.run(list(feeds.values()))[0].tobytes() == expected.tobytes()
