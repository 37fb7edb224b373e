import numpy as np
import pytest

from conrod import ops
from conrod.ir import DType, TensorType, format_graph, sizes, verify
from conrod.ir.verifier import InvalidGraph

N = sizes.symbol("n")


@pytest.fixture
def graph():
    build = ops.Builder()
    x = build.input("x", DType.float32, (N, 2))
    build.sources = ("first",)
    shifted = build.call("add", x, build.constant([1, 2], DType.float32))
    build.sources = ()
    build.graph.outputs = {"y": build.apply(ops.Concat(1), shifted, shifted)}
    return build.graph


def test_the_text_of_a_graph(graph):
    assert format_graph(graph).splitlines() == [
        "input %0: float32[n, 2] 'x'",
        "%1: float32[n, 2] = Pointwise<formula=add($0, $1)>(%0, float32[2] [1.0, 2.0])  # 'first'",
        "%2: float32[n, 4] = Concat<axis=1>(%1, %1)",
        "output 'y' = %2",
    ]


def test_names_cannot_break_the_lines_of_the_text(graph):
    graph.inputs[0].name = "x\n\x1b[2J"
    assert format_graph(graph).splitlines()[0] == r"input %0: float32[n, 2] 'x\n\x1b[2J'"


def test_a_node_that_reads_a_value_twice_is_its_sole_user_unless_it_is_an_output(graph):
    first, second = graph.nodes
    assert graph.sole_user(first.output) is second
    graph.outputs["shifted"] = first.output
    assert graph.sole_user(first.output) is None


def test_replacing_a_value_reaches_nodes_and_outputs_and_leaves_dead_code(graph):
    (x,), (first, second) = graph.inputs, graph.nodes
    graph.outputs["shifted"] = first.output
    graph.replace_uses(first.output, x)
    graph.remove_dead_nodes()
    verify(graph)
    assert (graph.nodes, second.inputs, graph.outputs["shifted"], list(x.users)) == ([second], (x, x), x, [second])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda graph: graph.nodes.reverse(), "before it is defined"),
        (lambda graph: graph.nodes[0].detach(), "missing from its input's users"),
        (lambda graph: graph.nodes.pop(), "output 'y' reads a value before"),
        (lambda graph: graph.nodes.append(graph.nodes[1]), "does not own its result"),
        (lambda graph: ops.Builder().call("exp", graph.inputs[0]), "a user outside the graph"),
        (lambda graph: setattr(graph.nodes[1].output, "type", TensorType(DType.float32, (N, 5))), "but its result is"),
        (lambda graph: setattr(graph.nodes[0].inputs[1], "data", np.zeros(2)), "not of its type"),
    ],
)
def test_the_verifier_finds(graph, damage, complaint):
    verify(graph)
    damage(graph)
    with pytest.raises(InvalidGraph, match=complaint):
        verify(graph)


def test_binding_reaches_sizes_in_nested_attributes():
    def conv(before):
        return ops.Conv(ops.Window((3,), (1,), (1,), (before,), (0,)), groups=2)

    assert conv(N // 2).bind({"n": 7}) == conv(3)
