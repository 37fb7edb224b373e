import sys

import numpy as np

from conrod import ops
from conrod.ir import sizes, verify
from conrod.passes import PIPELINE, optimise
from conrod.passes.driver import rewriting
from tests.passes.support import Case


def test_observe_sees_every_pass_under_its_own_name():
    case = Case()
    case.graph.outputs = {"y": case.call("exp", case.tensor(3))}
    seen = []
    assert optimise(case.graph, observe=lambda name, graph: seen.append(name)) is case.graph
    assert seen == [each.name for each in PIPELINE]
    assert len(set(seen)) == len(seen)


def test_dead_and_common_code_is_removed():
    case = Case()
    x = case.tensor(2, 5)
    case.apply(ops.CumSum(0), x)
    twins = [case.apply(ops.Softmax(1), case.call("add", x, case.constant(np.arange(5, dtype="f")))) for _ in range(2)]
    assert case.optimised(*twins) == ["Pointwise", "Softmax"]


def test_constants_that_differ_in_one_element_stay_apart():
    case = Case()
    x, table = case.tensor(1000), np.arange(1000, dtype=np.float32)
    other = table.copy()
    other[501] = -1
    assert case.optimised(*(case.call("add", x, case.constant(each)) for each in (table, other))) == ["Pointwise"] * 2


def test_a_fused_node_is_credited_with_its_sources_and_keeps_the_last_name():
    case = Case()
    x = case.tensor(1, 2, 5, 5)
    steps = {
        "conv": lambda x: case.conv(x, 3),
        "bias": lambda x: case.call("add", x, case.weights(3, 1, 1)),
        "dropout": lambda x: case.apply(ops.Dropout(0.5), x),
        "relu": lambda x: case.call("max", x, 0),
    }
    for source, step in steps.items():
        case.sources = (source,)
        x = step(x)
        x.name = f"{source}:0"
    case.optimised(x)
    assert [(node.sources, node.output.name) for node in case.graph.nodes] == [
        (("conv",), "conv:0"),
        (("bias", "dropout", "relu"), "relu:0"),
    ]


def test_an_input_keeps_its_name_when_it_becomes_the_output():
    case = Case()
    y = case.call("mul", case.tensor(3), 1)
    y.name = "product"
    assert case.optimised(y) == []
    assert case.graph.outputs["y0"].name == "x0"


def test_rules_that_undo_each_other_still_end():
    def swap(rewriter, y):
        return rewriter.apply(ops.Softmax(1 - y.op.axis), *y.operands)

    case = Case()
    case.graph.outputs = {"y": case.apply(ops.Softmax(0), case.tensor(1, 1))}
    rewriting(swap)(case.graph)
    verify(case.graph)
    assert case.operators == ["Softmax"]


def test_a_rule_that_gives_up_leaves_no_trace():
    def give_up(rewriter, y):
        rewriter.reshape(y.operands[0], (7,))

    def change_the_shape(rewriter, y):
        return rewriter.reshape(y.operands[0], (7,))

    def grow_a_size_without_end(rewriter, y):
        (size,) = rewriter.call("abs", *y.operands).shape
        while True:
            size *= y.shape[0]

    case = Case(n=7)
    x = case.tensor(sizes.symbol("n"))
    case.graph.outputs = {"y": case.call("exp", x)}
    rewriting(give_up, change_the_shape, grow_a_size_without_end)(case.graph)
    verify(case.graph)
    assert (case.operators, len(x.users), list(case.graph.guards)) == (["Pointwise"], 1, [])


def test_a_graph_may_be_deeper_than_the_stack():
    case = Case()
    x = case.apply(ops.CumSum(0), case.tensor(2, 3))
    names = [f"node{depth}" for depth in range(2 * sys.getrecursionlimit())]
    for depth, name in enumerate(names):
        case.sources = (name,)
        x = case.reshape(x, x.shape[::-1]) if depth % 2 else case.apply(ops.Dropout(0.1), x)
    assert case.optimised(case.reshape(x, (6,))) == ["CumSum", "Reshape"]
    assert {source for node in case.graph.nodes for source in node.sources} == set(names)
