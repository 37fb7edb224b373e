"""Walks a model's nodes in order and adds each to a graph, inlining functions and decided branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from weakref import WeakSet

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.onnx.call import Call
from conrod.frontends.onnx.library import (
    DEEPEST_CALL,
    MOST_INLINED_NODES,
    Library,
    printable,
    standard_opset,
)
from conrod.frontends.onnx.namesakes import Namesakes
from conrod.frontends.onnx.operators import LOWERINGS
from conrod.frontends.onnx.registry import Results
from conrod.frontends.onnx.structure import Attribute, Body, Function, Opsets, SourceNode
from conrod.ir import Value
from conrod.ops import Builder


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Says where an error arose."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{culprit}: {error}") from error.__cause__
    except (ArithmeticError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as error:
        # There are more ways for a file to be wrong than there are checks, and NumPy finds some first.
        raise ModelError(f"{culprit}: it is not valid ({type(error).__name__}: {error})") from error


@dataclass(frozen=True)
class Scope:
    """What the nodes of one body can see. A function's input that the call left out is `None`."""

    values: ChainMap[str, Value | None]
    opsets: Opsets
    call_attributes: Mapping[str, Attribute] = field(default_factory=dict)
    caller: str | None = None
    depth: int = 0


class Lowerer:
    def __init__(self, build: Builder, library: Library, namesakes: Namesakes) -> None:
        self._build = build
        self._library = library
        self._namesakes = namesakes
        self._named = WeakSet(build.graph.inputs)
        self._inlined_nodes = 0

    def lower(self, body: Body, wanted: Sequence[str], scope: Scope) -> list[Value]:
        nodes = body.schedule(wanted, scope.values)
        self._library.require_support(nodes, scope.opsets)
        self._inlined_nodes += len(nodes) if scope.depth else 0
        if scope.depth > 2 * DEEPEST_CALL or self._inlined_nodes > MOST_INLINED_NODES:
            raise ModelError("functions and subgraphs nest too deeply, or expand to too many nodes")
        last_readers = {name: node for node in nodes for name in node.reads} | dict.fromkeys(wanted)
        for name, tensor in body.constants.items():
            if name in last_readers:
                with blaming(f"initialiser {name!r}"):
                    self._define(name, self._build.constant(tensor.array), scope)
        for node in nodes:
            with blaming(f"node {node.name!r} ({printable(node.operator)})"):
                outputs = [name if name and name in last_readers else "" for name in node.outputs]
                results = self._lower_node(node, outputs, scope)
                for name, result in zip_longest(outputs, results):
                    if name and result is None:
                        raise ModelError(f"the operator has no output to match {name!r}")
                    if name and result is not None:
                        self._define(name, result, scope)
            for name in node.reads:  # Folded constants can be large, so none is held longer than it must be.
                if last_readers[name] is node and name in body.producers:
                    scope.values.pop(name, None)
        values = [value for name in wanted if (value := scope.values[name]) is not None]
        if len(values) < len(wanted):
            raise ModelError("an output is an input that the call left out")
        return values

    def _define(self, name: str, value: Value, scope: Scope) -> None:
        scope.values[name] = value
        if scope.caller is None and value not in self._named:  # What passes through a node keeps its first name.
            value.name = name
            self._named.add(value)

    def _lower_node(self, node: SourceNode, outputs: Sequence[str], scope: Scope) -> Results:
        source = scope.caller or node.name
        self._build.sources = (source,)
        self._build.graph.guards.source = source
        inputs = [scope.values[name] if name else None for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            name: scope.call_attributes[attribute.refers_to] if attribute.refers_to else attribute
            for name, attribute in node.attributes.items()
            if not attribute.refers_to or attribute.refers_to in scope.call_attributes
        }

        def inline_branch(body: Body) -> list[Value]:
            if body.inputs:
                raise ModelError("a branch takes no inputs")
            inner = replace(scope, values=scope.values.new_child(), depth=scope.depth + 1)
            return self.lower(body, body.outputs, inner)

        def inline_function(function: Function) -> Results:
            body = function.body
            if len(inputs) > len(body.inputs):
                raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(body.inputs)}")
            arguments = ChainMap(dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False)))
            opsets = {**scope.opsets, **function.opsets}
            inner = Scope(arguments, opsets, {**function.defaults, **attributes}, source, scope.depth + 1)
            wanted = [name for name, outer in zip(body.outputs, outputs, strict=False) if outer]
            results = dict(zip(wanted, self.lower(body, wanted, inner), strict=True))
            return [results.get(name) for name in body.outputs]

        if function := self._library.local_function(node):
            return inline_function(function)
        opset = standard_opset(scope.opsets)
        if lowering := LOWERINGS.get(node.op_type):
            return lowering(Call(self._build, opset, attributes, outputs, self._namesakes, inline_branch), inputs)
        from conrod.frontends.onnx.definitions import standard_function

        return inline_function(standard_function(node, opset, attributes, inputs))
