"""What every format offers once a model is read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from conrod.ir import DType, Graph, Shape


@dataclass(frozen=True)
class Declared:
    """An input or output as the file declares it.

    A free size is its name, or `None` if it has none. The shape is `None` if even the rank is open.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None


class SourceModel(Protocol):
    @property
    def inputs(self) -> tuple[Declared, ...]: ...

    @property
    def outputs(self) -> tuple[Declared, ...]: ...

    @property
    def metadata(self) -> dict[str, str]: ...

    @property
    def external_files(self) -> tuple[Path, ...]:
        """The other files that hold the model's weights."""

    def to_graph(self, input_shapes: Mapping[str, Shape], outputs: Sequence[str] | None = None) -> Graph:
        """A new graph for these shapes, one for every input. `outputs` may name any of the model's tensors.

        Graphs share the arrays of the weights, which are read-only.
        """
