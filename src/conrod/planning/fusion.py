"""Groups a graph's nodes into layers: an operator, with the pointwise node after it as its epilogue."""

from __future__ import annotations

from conrod import ops
from conrod.ir import Formula, Graph, Node
from conrod.solvers.interface import Layer

_ANCHORS = (ops.Conv, ops.ConvTranspose, ops.MatMul, ops.Normalize, ops.Softmax, ops.Pool, ops.Reduce, ops.Gather)


def fuse(graph: Graph) -> list[Layer]:
    """The layers in an order in which they can run: each stands where its last node stood."""
    anchors: dict[Node, Node] = {}
    for node in graph.nodes:
        user = graph.sole_user(node.output) if isinstance(node.op, _ANCHORS) else None
        if user and isinstance(user.op, ops.Pointwise) and user.output.type == node.output.type:
            anchors.setdefault(user, node)
    absorbed = set(anchors.values())
    layers = [
        _with_epilogue(anchors[node], node) if node in anchors else plain_layer(node)
        for node in graph.nodes
        if node not in absorbed
    ]

    starting_at = {layer.nodes[0]: layer for layer in layers}
    for layer in layers:
        user = graph.sole_user(layer.output)
        if user in starting_at and user.inputs[0] is layer.output and layer.output not in user.inputs[1:]:
            layer.follower = starting_at[user]
    return layers


def plain_layer(node: Node) -> Layer:
    return Layer(node.op, node.inputs, node.output, nodes=(node,))


def _with_epilogue(anchor: Node, pointwise: Node) -> Layer:
    assert isinstance(pointwise.op, ops.Pointwise)
    operands = list(dict.fromkeys((anchor.output, *pointwise.inputs)))
    renumbered = [Formula.operand(operands.index(value), value.dtype) for value in pointwise.inputs]
    epilogue = pointwise.op.formula.substitute(renumbered)
    return Layer(anchor.op, anchor.inputs, pointwise.output, epilogue, tuple(operands[1:]), (anchor, pointwise))
