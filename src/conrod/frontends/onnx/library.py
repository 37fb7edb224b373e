"""Finds what defines a node's operator: a function in the model, a lowering, or the standard's own function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.onnx.messages import FunctionProto
from conrod.frontends.onnx.operators import LOWERINGS
from conrod.frontends.onnx.structure import (
    STANDARD_DOMAIN,
    Function,
    Opsets,
    SourceNode,
    read_domain,
    read_function,
)
from conrod.frontends.onnx.tensors import ExternalData, text

OLDEST_OPSET, NEWEST_OPSET = 7, 29
DEEPEST_CALL = 32
MOST_INLINED_NODES = 200_000
_NODES_NAMED = 3


class Library:
    def __init__(self, functions: Iterable[FunctionProto], external: ExternalData) -> None:
        self._functions = {
            (read_domain(each.domain), text(each.name), text(each.overload)): read_function(each, external)
            for each in functions
        }

    def local_function(self, node: SourceNode) -> Function | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def require_support(self, nodes: Sequence[SourceNode], opsets: Opsets) -> None:
        """Raises one error that lists every operator that `nodes` lack."""
        # A branch that is never taken may hold anything, so subgraphs count only once the model is lost anyway.
        if _Survey(self, nodes, opsets, subgraphs=False).missing:
            missing = _Survey(self, nodes, opsets, subgraphs=True).missing
            lines = "".join(f"\n  {printable(each)}: {_some_of(missing[each])}" for each in sorted(missing))
            count = "an operator that is" if len(missing) == 1 else f"{len(missing)} operators that are"
            raise UnsupportedError(f"the graph uses {count} not supported:{lines}")


def standard_opset(opsets: Opsets) -> int:
    if (opset := opsets.get(STANDARD_DOMAIN)) is None:
        raise ModelError("no opset is declared for the standard operators; the file may be truncated")
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {opset} is not supported; convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET}"
            " with onnx.version_converter"
        )
    return opset


class _Survey:
    """Walks nodes and the functions that they call, noting the names of the nodes of each missing operator."""

    def __init__(self, library: Library, nodes: Sequence[SourceNode], opsets: Opsets, *, subgraphs: bool) -> None:
        self.missing: dict[str, list[str]] = defaultdict(list)
        self._library = library
        self._subgraphs = subgraphs
        self._inlined_sizes: dict[Function, int] = {}
        if self._visit(nodes, opsets, 0) > len(nodes) + MOST_INLINED_NODES:
            raise ModelError(f"the functions expand to more than {MOST_INLINED_NODES:,} nodes")

    def _visit(self, nodes: Sequence[SourceNode], opsets: Opsets, depth: int) -> int:
        """Returns how many nodes there are once functions are inlined."""
        count = len(nodes)
        for node in nodes:
            if function := self._library.local_function(node):
                if depth >= DEEPEST_CALL:
                    raise ModelError(f"the function {node.operator!r} calls itself, or calls nest too deeply")
                if function not in self._inlined_sizes:
                    inner = {**opsets, **function.opsets}
                    self._inlined_sizes[function] = self._visit(function.body.nodes, inner, depth + 1)
                count += self._inlined_sizes[function]
            elif node.domain != STANDARD_DOMAIN or not _is_supported(node.op_type, standard_opset(opsets)):
                self.missing[node.operator].append(node.name)
            for body in node.bodies if self._subgraphs else ():
                count += self._visit(body.nodes, opsets, depth + 1)
        return count


def _is_supported(op_type: str, opset: int) -> bool:
    if op_type in LOWERINGS:
        return True
    from conrod.frontends.onnx.definitions import has_standard_function

    return has_standard_function(op_type, opset)


def printable(name: str) -> str:
    return name if name and name.isprintable() else repr(name)


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {', '.join(map(repr, names[:_NODES_NAMED]))}{more}"
