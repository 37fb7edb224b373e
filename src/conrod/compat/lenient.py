"""A model that takes its inputs as loosely as other engines do, and knows how the file declares them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from conrod import api
from conrod.api.source import Source
from conrod.compat.declarations import Declaration, read_declarations
from conrod.errors import InputError, ModelError
from conrod.ir import Array
from conrod.store import Cache

_ONLY_ARRAYS = {np.ndarray}


class Unreadable(ModelError):
    """The bytes are not those of an ONNX model."""


class LenientModel:
    """`sizes` and `denoted_sizes` fix free sizes by their names and denotations. `weights` replace stored ones."""

    def __init__(
        self,
        model: Any,
        *,
        device: str = "cpu",
        threads: int | None = None,
        seed: int | None = None,
        sizes: Mapping[str, int] | None = None,
        denoted_sizes: Mapping[str, int] | None = None,
        weights: Mapping[str, Array] | None = None,
    ) -> None:
        cache = Cache()
        source: Any = Source(model, cache)
        try:
            self.declared = read_declarations(source, cache)
        except ModelError:
            try:
                api.compile(source)  # It says better what is wrong.
            except ModelError as error:
                raise Unreadable(str(error)) from None
            raise
        self.inputs = [_with_sizes(each, sizes or {}, denoted_sizes or {}) for each in self.declared.inputs]
        self._feedable = {each.name: each for each in (*self.inputs, *self.declared.overridable)}
        self._scalars = [each.name for each in self.inputs if each.shape == []]
        pairs = zip(self.inputs, self.declared.inputs, strict=True)
        shapes = {new.name: new.shape or () for new, old in pairs if new != old}
        source = _with_weights(source, weights) if weights else source
        self.model = api.compile(source, device=device, threads=threads, shapes=shapes, seed=seed)

    def converted(self, feeds: Mapping[str, Any], unwrap: Callable[[Any], Any] | None = None) -> Mapping[str, Any]:
        """The inputs as the model takes them."""
        if type(feeds) is dict and not self._scalars and set(map(type, feeds.values())) == _ONLY_ARRAYS:
            return feeds
        if not isinstance(feeds, Mapping):
            raise InputError(f"the inputs must be a dict of arrays by name, but they are a {type(feeds).__name__}")
        converted = {name: self._typed(name, unwrap(value) if unwrap else value) for name, value in feeds.items()}
        for name in self._scalars:
            if hasattr(tensor := converted.get(name, ()), "reshape") and tensor.shape == (1,):
                converted[name] = tensor.reshape(())
        return converted

    def _typed(self, name: str, value: Any) -> Any:
        """Python's own numbers and lists have no type, and so take the input's."""
        if not (declared := self._feedable.get(name)) or type(value) not in (list, tuple, bool, int, float, str):
            return value
        if "map(" in declared.type:
            return value
        try:
            if declared.is_tensor:
                return np.array(value, declared.dtype)
            return [each if isinstance(each, np.ndarray) else np.array(each, declared.dtype) for each in value]
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} cannot be read as a {declared.type}: {error}") from None


def _with_sizes(declared: Declaration, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> Declaration:
    if declared.shape is None or not declared.type.startswith("tensor("):
        return declared
    shape = [
        size if isinstance(size, int) else by_name.get(size or "", by_denotation.get(denotation.upper(), size))
        for size, denotation in zip(declared.shape, declared.denotations, strict=True)
    ]
    return declared._replace(shape=shape)


def _with_weights(source: Source, weights: Mapping[str, Array]) -> Any:
    import onnx

    from conrod.frontends.onnx.editing import bring_weights_inside, message_of

    model = message_of(source.read())
    for weight in model.graph.initializer:
        if weight.name in weights:
            new = onnx.numpy_helper.from_array(weights[weight.name], weight.name)
            if (new.data_type, new.dims) != (weight.data_type, weight.dims):
                raise InputError(f"the new value of the weight {weight.name!r} does not have its type and shape")
            weight.CopyFrom(new)
    bring_weights_inside(model, source.folder)
    return model
