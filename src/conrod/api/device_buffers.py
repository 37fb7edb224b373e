"""The caller's buffers on a device, for the outputs of a model that has several stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from conrod.api.signature import TensorSpec, is_tensor
from conrod.devices import dlpack
from conrod.devices.dlpack import Borrowed
from conrod.devices.interface import Device
from conrod.errors import InputError


class DeviceBuffers:
    """`positions` are those of their outputs. `others` has the rest of the buffers, and None in their places."""

    def __init__(
        self,
        device: Device,
        specs: Sequence[TensorSpec],
        buffers: Sequence[object | None],
        inputs: Sequence[tuple[TensorSpec, Any]],
    ) -> None:
        self._device, self.others = device, list(buffers)
        self.positions: dict[int, tuple[str, Borrowed]] = {}
        taken = [(spec, value) for spec, value in inputs if type(value) is Borrowed]
        for position, (spec, buffer) in enumerate(zip(specs, buffers, strict=True)):
            what = f"the buffer for output {spec.name!r}"
            if is_tensor(spec) and (borrowed := dlpack.borrow(device, what, spec.dtype, buffer)):
                for other, tensor in taken:
                    if borrowed.overlaps(tensor):
                        raise InputError(f"{what} overlaps that of {other.name!r}")
                taken.append((spec, borrowed))
                self.positions[position], self.others[position] = (what, borrowed), None

    def fill(self, outputs: list[Any]) -> None:
        """The buffers take their outputs' places."""
        for position, (what, borrowed) in self.positions.items():
            borrowed.require_shape(what, outputs[position].shape)
            dlpack.put(self._device, borrowed, outputs[position])
            outputs[position] = borrowed.owner
