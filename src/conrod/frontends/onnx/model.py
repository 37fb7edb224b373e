"""An ONNX model that has been read, and can be turned into a graph for any input shapes."""

from __future__ import annotations

import difflib
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from conrod.errors import InputError, ModelError, UnsupportedError
from conrod.frontends.onnx.library import Library
from conrod.frontends.onnx.lowering import Lowerer, Scope, blaming
from conrod.frontends.onnx.messages import ModelProto, TensorShapeProto, ValueInfoProto
from conrod.frontends.onnx.namesakes import MeantToBeEqual, Namesakes, find_namesakes
from conrod.frontends.onnx.structure import read_graph, read_opsets
from conrod.frontends.onnx.tensors import ExternalData, dtype_of, text
from conrod.frontends.onnx.wire import parse_model
from conrod.frontends.source import Declared
from conrod.ir import Graph, Shape, Size, Value, sizes
from conrod.ir.sizes import Symbol
from conrod.ops import Builder


def read_onnx(source: memoryview | ModelProto, folder: Path | None, label: str) -> OnnxModel:
    # Not by class: some builds of protobuf make a second one when the `onnx` package is imported after all.
    if not isinstance(source, memoryview) and getattr(source, "DESCRIPTOR", None) is not ModelProto.DESCRIPTOR:
        raise ModelError(f"{label} is a {type(source).__name__}, which is not a kind of model that can be read")
    with blaming(label):
        proto, payloads = parse_model(source) if isinstance(source, memoryview) else (source, {})
        return OnnxModel(proto, payloads, ExternalData(folder), label)


class OnnxModel:
    def __init__(
        self, proto: ModelProto, payloads: Mapping[int, memoryview], external: ExternalData, label: str
    ) -> None:
        if not proto.HasField("graph"):
            raise ModelError("there is no graph: the file is truncated, or is not an ONNX model")
        if not proto.opset_import:
            raise ModelError("no opset is declared: the file is truncated, or older than ONNX 1.0")
        if proto.graph.sparse_initializer:
            raise UnsupportedError("sparse initialisers are not supported")
        self._label = label
        self._graph = proto.graph
        self._opsets = read_opsets(proto.opset_import)
        self._body = read_graph(proto.graph, external, payloads)
        self._library = Library(proto.functions, external)
        if repeated := [name for name, count in Counter(self._body.inputs).items() if count > 1]:
            raise ModelError(f"two inputs are named {repeated[0]!r}")
        self.metadata = {text(entry.key): text(entry.value) for entry in proto.metadata_props}
        self.external_files = external.files
        self.inputs = tuple(
            self._declare(each, "input") for each in proto.graph.input if text(each.name) not in self._body.constants
        )

    @cached_property
    def outputs(self) -> tuple[Declared, ...]:
        # Late, so that a model with an output of an unsupported type can still give its other tensors.
        untyped = [text(each.name) for each in self._graph.output if not _has_type(each)]
        inferred = self.to_graph(self._declared_shapes(), untyped).outputs if untyped else {}
        with blaming(self._label):
            declared = (
                Declared(name, inferred[name].dtype, None)
                if (name := text(each.name)) in inferred
                else self._declare(each, "output")
                for each in self._graph.output
            )
            return tuple({each.name: each for each in declared}.values())

    def to_graph(self, input_shapes: Mapping[str, Shape], outputs: Sequence[str] | None = None) -> Graph:
        if absent := [each.name for each in self.inputs if each.name not in input_shapes]:
            raise InputError(f"no shape is given for the input {absent[0]!r}")
        with blaming(self._label):
            wanted = self._body.outputs if outputs is None else [self._known(name) for name in outputs]
            if not wanted:
                raise ModelError("the graph has no outputs") if outputs is None else InputError("no output is chosen")
            namesakes = find_namesakes(self.inputs, input_shapes)
            merged: dict[Symbol, Size] = {}
            while True:
                try:
                    return self._lower(input_shapes, wanted, merged, namesakes)
                except MeantToBeEqual as request:
                    merged |= {symbol: namesakes.pop(symbol) for symbol in list(request.replacements)}

    def _lower(
        self, shapes: Mapping[str, Shape], wanted: Sequence[str], merged: Namesakes, namesakes: Namesakes
    ) -> Graph:
        build, scope = Builder(), Scope(ChainMap(), self._opsets)
        for each in self.inputs:
            with blaming(f"input {each.name!r}"):
                scope.values[each.name] = _add_input(build, each, shapes[each.name], merged)
        values = Lowerer(build, self._library, namesakes).lower(self._body, wanted, scope)
        build.graph.outputs = dict(zip(wanted, values, strict=True))
        build.graph.remove_dead_nodes()
        return build.graph

    def _known(self, name: str) -> str:
        if name not in self._body.names:
            close = difflib.get_close_matches(str(name), sorted(self._body.names))
            hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise InputError(f"{self._label} has no tensor named {name!r}{hint}")
        return name

    def _declare(self, info: ValueInfoProto, role: str) -> Declared:
        name, tensor = text(info.name), info.type.tensor_type
        try:
            with blaming(f"{role} {name!r}"):
                if (kind := info.type.WhichOneof("value")) not in (None, "tensor_type"):
                    raise UnsupportedError(f"values of {kind.replace('_', ' ')} are not supported")
                shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
                return Declared(name, dtype_of(tensor.elem_type), shape)
        except UnsupportedError as error:
            try:
                self._library.require_support(self._body.nodes, self._opsets)
            except UnsupportedError as missing:
                raise UnsupportedError(f"{error}, and {missing}") from None
            raise

    def _declared_shapes(self) -> dict[str, Shape]:
        if any(each.shape is None for each in self.inputs):
            raise ModelError(f"{self._label} declares neither the types of its outputs nor the ranks of its inputs")
        return {
            each.name: tuple(
                size if isinstance(size, int) else sizes.symbol(f"s{position}_{axis}", 1)
                for axis, size in enumerate(each.shape or ())
            )
            for position, each in enumerate(self.inputs)
        }


def _add_input(build: Builder, declared: Declared, shape: Shape, merged: Namesakes) -> Value:
    """Adds an input of the caller's shape, and returns it with the merged symbols replaced."""
    value = build.input(declared.name, declared.dtype, shape)
    replaced = tuple(sizes.substitute(size, merged) for size in value.shape)
    for axis, (size, namesake) in enumerate(zip(value.shape, replaced, strict=True)):
        name = repr(declared.name).replace("{", "{{").replace("}", "}}")
        complaint = f"axis {axis} of the input {name} has size {{}}, but another axis of the same name has size {{}}"
        build.graph.guards.equal(size, namesake, complaint)
    return build.reshape(value, replaced)


def _has_type(info: ValueInfoProto) -> bool:
    return info.type.WhichOneof("value") not in (None, "tensor_type") or bool(info.type.tensor_type.elem_type)


def _declared_size(dimension: TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return text(dimension.dim_param) or None
