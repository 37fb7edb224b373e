"""The pipeline from a model's bytes to a plan. A start that the cache serves never imports this."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from conrod import frontends, passes, planning
from conrod.api.options import Hooks, Options
from conrod.api.signature import Signature, TensorSpec, choose_inputs
from conrod.api.size_classes import SizeClass, SizeClasses
from conrod.api.source import Source
from conrod.errors import DeviceError, ModelError, UnsupportedError
from conrod.hardware import Cpu
from conrod.ir import Graph, Size, Value, sizes
from conrod.solvers.interface import Target
from conrod.store import Cache


@contextmanager
def open_compiler(source: Source, options: Options, hooks: Hooks) -> Iterator[Compiler]:
    try:
        with source.weights_folder() as folder:
            yield Compiler(source, folder, options, hooks)
    except MemoryError as error:
        raise DeviceError(f"there is not enough memory to compile {source.label}") from error
    except RecursionError as error:
        raise UnsupportedError(f"{source.label} is nested too deeply to be compiled") from error


class Compiler:
    """A model that has been read."""

    def __init__(self, source: Source, folder: Path | None, options: Options, hooks: Hooks) -> None:
        self._options, self._observer = options, hooks.observer
        self._check_weights = functools.partial(source.check_weights_read_from, folder)
        self._report = hooks.progress or (lambda activity, done, total: None)
        self._report("Reading the model", 0, 1)
        content = source.read()
        if source.is_remote:
            source.fetch_weights(_external_locations(content))
        self._model = frontends.read_model(content, folder=folder, label=source.label)
        self.weights_locations = [str(path.relative_to(folder or "")) for path in self._model.external_files]
        self._report("Reading the model", 1, 1)
        self._unused_graphs: dict[SizeClass, Graph] = {}

    def signature(self) -> Signature:
        """It builds a graph, and so raises whatever stands in the way of compiling the model."""
        inputs = choose_inputs(self._model.inputs, self._options)
        classes = SizeClasses(inputs, self._options.bounds, can_tie=True)
        size_class = SizeClass.ONE if classes.is_static else SizeClass.MANY
        try:
            graph = self._graph(classes, size_class)
        except ModelError as error:
            if classes.is_static:
                raise
            try:  # Exporters reuse names for sizes that differ.
                graph = self._graph(classes, size_class := SizeClass.GENERAL)
            except (ModelError, UnsupportedError):
                raise error from None
        self._unused_graphs[size_class] = graph
        outputs = tuple(self._output(name, value) for name, value in graph.outputs.items())
        self._check_weights()
        return Signature(inputs, outputs, dict(self._model.metadata), can_tie=size_class != SizeClass.GENERAL)

    def optimised(self, classes: SizeClasses, size_class: SizeClass) -> Graph:
        self._report("Optimising the graph", 0, 1)
        graph = self._unused_graphs.pop(size_class, None) or self._graph(classes, size_class)
        observe = functools.partial(self._observer.graph, size_class.value) if self._observer else None
        if observe:
            observe("import", graph)
        passes.optimise(graph, observe=observe)
        self._report("Optimising the graph", 1, 1)
        return graph

    def compile(
        self, classes: SizeClasses, size_class: SizeClass, cpu: Cpu, cache: Cache, tuned: Mapping[str, str]
    ) -> planning.Compilation:
        graph = self.optimised(classes, size_class)
        target = Target(cpu, self._options.threads, classes.typical(size_class))
        progress = functools.partial(self._report, "Compiling kernels")
        compilation = planning.plan_graph(graph, target, tuned=tuned, progress=progress, cache=cache)
        self._check_weights()
        if self._observer:
            self._observer.compilation(size_class.value, compilation, cpu)
        return compilation

    def _graph(self, classes: SizeClasses, size_class: SizeClass) -> Graph:
        return self._model.to_graph(classes.input_shapes(size_class), self._options.outputs)

    def _output(self, name: str, value: Value) -> TensorSpec:
        declared = self._declared_shapes.get(name) or ()

        def describe(axis: int, size: Size) -> int | str:
            """An input's size where it is one, else the model's own name for it, else the formula."""
            if isinstance(size, int):
                return size
            own_name = declared[axis] if len(declared) == value.rank else None
            is_input_size = isinstance(sizes.as_atom(size), sizes.Symbol)
            return own_name if isinstance(own_name, str) and not is_input_size else str(size)

        shape = tuple(describe(axis, size) for axis, size in enumerate(value.shape))
        return TensorSpec(name=name, dtype=value.dtype.numpy, shape=shape)

    @functools.cached_property
    def _declared_shapes(self) -> dict[str, tuple[int | str | None, ...] | None]:
        with suppress(ModelError, UnsupportedError):  # The fault may lie in an output that was not asked for.
            return {each.name: each.shape for each in self._model.outputs}
        return {}


def _external_locations(content: memoryview) -> list[str]:
    from conrod.frontends.onnx.locations import external_locations

    with suppress(ModelError):  # `read_model` says better what is wrong.
        return external_locations(content)
    return []
