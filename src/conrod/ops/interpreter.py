"""Runs a graph on the operators' NumPy references. Slow, and the standard for what is right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from conrod.errors import InputError
from conrod.ir import Array, Bindings, DType, Graph, Op, Value, sizes


def apply_reference(op: Op, inputs: Sequence[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(op.reference(inputs)).astype(dtype.numpy, copy=False)


def bind_symbols(graph: Graph, feeds: Mapping[str, Array]) -> Bindings:
    bindings = {}
    for value in graph.inputs:
        for size, actual in zip(value.shape, feeds[value.name].shape, strict=True):
            if isinstance(symbol := sizes.as_atom(size), sizes.Symbol):
                bindings[symbol.name] = actual
    return bindings


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    bindings = bind_symbols(graph, feeds)
    for guard in graph.guards:
        if sizes.evaluate(guard.margin, bindings) < 0:
            raise InputError(guard.explain(bindings))
    arrays = {value: feeds[value.name] for value in graph.inputs}

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        arrays[node.output] = apply_reference(node.op.bind(bindings), [*map(read, node.inputs)], node.output.dtype)
    return {name: read(value) for name, value in graph.outputs.items()}
