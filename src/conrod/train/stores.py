"""Where a trainer keeps its numbers: each kind in one vector, in main memory or on the device."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from conrod import system
from conrod.ir import Array, DType

if TYPE_CHECKING:
    from conrod.devices import Device

ALIGNMENT = 64  # Elements. It suits every kernel, and the gaps stay zero under any optimiser.


class Span(NamedTuple):
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


class Roster:
    """The place of each tensor in such a vector."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: DType) -> None:
        self.shapes, self.dtype = dict(shapes), dtype
        self.spans: dict[str, Span] = {}  # Without the gaps.
        self.length = 0
        for name, shape in shapes.items():
            self.spans[name] = Span(self.length, math.prod(shape))
            self.length += -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT


class Store:
    """It starts as zeros. `whole` and `tensors` are views that a program on its device takes in place."""

    def __init__(self, roster: Roster, device: Device | None) -> None:
        self.roster, self._device = roster, device
        nbytes = roster.length * roster.dtype.itemsize
        if device:
            with device.turn():
                self._memory = device.allocate(nbytes + ALIGNMENT)
        else:
            self._memory = system.allocate_pages(nbytes, huge=nbytes >= system.HUGE_PAGE_BYTES).view
        self.span = Span(0, roster.length)
        self.whole = self.part(self.span)
        self.tensors = {name: self.view(roster.spans[name].start, shape) for name, shape in roster.shapes.items()}
        if device:
            self.clear()

    def view(self, start: int, shape: tuple[int, ...]) -> Any:
        dtype = self.roster.dtype
        if not self._device:
            return np.ndarray(shape, dtype.numpy, self._memory, start * dtype.itemsize)
        from conrod.devices.dlpack import Borrowed
        from conrod.devices.interface import Address

        return Borrowed.at(Address(self._memory, start * dtype.itemsize), shape, math.prod(shape) * dtype.itemsize)

    def part(self, span: Span) -> Any:
        return self.view(span.start, (span.length,))

    def fetch(self, span: Span) -> Array:
        """In main memory. It is a copy only for a device, so `deliver` any changes."""
        part: Array = self.part(span)
        if self._device:
            from conrod.devices import dlpack

            part = dlpack.fetch(self._device, part, self.roster.dtype.numpy)
        return part

    def deliver(self, span: Span, array: Array) -> None:
        """NumPy copies nothing if the array is that very part."""
        self._write(self.part(span), array)

    def read(self) -> dict[str, Array]:
        """Copies, which belong to the caller."""
        if not self._device:
            return {name: tensor.copy() for name, tensor in self.tensors.items()}
        from conrod.devices import dlpack

        return {name: dlpack.fetch(self._device, x, self.roster.dtype.numpy) for name, x in self.tensors.items()}

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Those that it holds, in their shapes."""
        for name in self.tensors.keys() & arrays.keys():
            self._write(self.tensors[name], arrays[name])

    def clear(self) -> None:
        self._write(self.whole, np.zeros((), self.roster.dtype.numpy))

    def _write(self, tensor: Any, array: Array) -> None:
        if not self._device:
            tensor[...] = array
            return
        from conrod.devices import dlpack

        dense = np.array(np.broadcast_to(array, tensor.shape), self.roster.dtype.numpy, order="C")
        dlpack.put(self._device, tensor, dense)
