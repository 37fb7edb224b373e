"""What a model takes and gives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from conrod.api.options import Options
from conrod.errors import InputError, UnsupportedError
from conrod.ir import DType
from conrod.plan.file import Document
from conrod.runtime.arguments import format_shape

if TYPE_CHECKING:
    from conrod.frontends import Declared


@dataclass(frozen=True, kw_only=True)
class TensorSpec:
    """An input or an output. A size that is known only at run time is a string."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str]
    can_tie: bool  # False if the model cannot be built with equal sizes for the free axes of one name.

    def describe(self) -> Document:
        def specs(specs: Iterable[TensorSpec]) -> Document:
            return [[spec.name, spec.dtype.name, spec.shape] for spec in specs]

        return [specs(self.inputs), specs(self.outputs), self.metadata, self.can_tie]

    @staticmethod
    def read(document: Document) -> Signature:
        def specs(items: Document) -> tuple[TensorSpec, ...]:
            return tuple(
                TensorSpec(name=name, dtype=DType[kind].numpy, shape=tuple(shape)) for name, kind, shape in items
            )

        inputs, outputs, metadata, can_tie = document
        return Signature(specs(inputs), specs(outputs), metadata, can_tie)


def axis_name(tensor: str, axis: int) -> str:
    """For a free size that has no name, or may not share the one that it has."""
    return f"{tensor}_dim{axis}"


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def choose_inputs(declared: Sequence[Declared], options: Options) -> tuple[TensorSpec, ...]:
    """The inputs as the model declares them, with the caller's shapes in place."""
    names = [each.name for each in declared]
    if unknown := [name for name in options.shapes if name not in names]:
        raise InputError(f"shapes names {unknown[0]!r}, but the model's inputs are {listed(names)}")
    inputs = tuple(_input(each, options.shapes.get(each.name, each.shape)) for each in declared)
    free = dict.fromkeys(size for spec in inputs for size in spec.shape if isinstance(size, str))
    if unknown := [name for name in options.bounds if name not in free]:
        raise InputError(f"bounds names {unknown[0]!r}, but the model's free sizes are {listed(free)}")
    return inputs


def _input(declared: Declared, shape: tuple[int | str | None, ...] | None) -> TensorSpec:
    name = declared.name
    if shape is None:
        raise UnsupportedError(f"the model does not declare the rank of input {name!r}: give its shape in `shapes`")
    if declared.shape is not None and len(shape) != len(declared.shape):
        raise InputError(
            f"input {name!r} has rank {len(declared.shape)}, with shape {format_shape(declared.shape)}, "
            f"but `shapes` gives it {format_shape(shape)}"
        )
    named = tuple(axis_name(name, axis) if size is None else size for axis, size in enumerate(shape))
    return TensorSpec(name=name, dtype=declared.dtype.numpy, shape=named)
