"""`OrtValue` and `IOBinding`. Values are in main memory, unless they were bound by an address on a GPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from conrod.compat.declarations import tensor_type
from conrod.compat.devices import is_available
from conrod.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from conrod.ir import Array, DType
from conrod.runtime.arguments import as_array, format_shape

if TYPE_CHECKING:
    from conrod.compat.onnxruntime.session import InferenceSession
    from conrod.devices.dlpack import AtAddress


class OrtValue:
    """A tensor, a sequence of tensors, or nothing. One that is made from a dense array shares its memory."""

    def __init__(self, content: Array | list[Array] | None) -> None:
        self._content = content

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """A value that is meant for another device is a copy, as it would be there."""
        return cls(np.array(numpy_obj, order="C", copy=None if device_type == "cpu" else True))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits, as elements of another type."""
        if (dtype := _dtype(onnx_element_type)).itemsize != data.itemsize:
            raise InvalidArgument(f"elements of type {data.dtype} cannot be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(as_array("the value", data))

    def numpy(self) -> Array:
        return self._tensor()

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if isinstance(self._content, list) and self._content:
            return f"seq({tensor_type(self._content[0].dtype)})"
        return tensor_type(self._tensor().dtype)

    def element_type(self) -> int:
        from conrod.frontends.onnx.tensors import code_of

        return code_of(DType.of(self._tensor().dtype))

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        new, old = np.asarray(data), self._tensor()
        if (new.dtype, new.size) != (old.dtype, old.size):
            raise InvalidArgument(f"the value has {old.size} elements of {old.dtype}, not {new.size} of {new.dtype}")
        self._overwrite(new.reshape(old.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def _tensor(self) -> Array:
        if not isinstance(self._content, np.ndarray):
            raise InvalidArgument("the value is not a tensor")
        return self._content

    def _overwrite(self, array: Array) -> None:
        self._tensor()[...] = array


class _CudaValue(OrtValue):
    """What it gives as an array is a copy."""

    def __init__(self, tensor: AtAddress) -> None:
        super().__init__(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))  # For its type and shape.
        self.tensor = tensor

    def numpy(self) -> Array:
        return self.tensor.read()

    def data_ptr(self) -> int:
        return self.tensor.address

    def device_name(self) -> str:
        return "cuda"

    def _overwrite(self, array: Array) -> None:
        self.tensor.write(array)


class IOBinding:
    """Inputs, and places for outputs, that stay from run to run. Bound memory is read and written in place."""

    def __init__(self, session: InferenceSession) -> None:
        self._input_names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, OrtValue | None] = {}  # None where each run makes the output anew.
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InvalidArgument(f"there is no input {name!r}: the model's inputs are {self._input_names}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, _at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._buffers[name], self._outputs[name] = None, OrtValue(None)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"the buffer for output {name!r} needs its element_type and its shape")
        else:
            self.bind_ortvalue_output(name, _at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not ortvalue.is_tensor():
            raise InvalidArgument(f"the value for output {name!r} is not a tensor")
        self._buffers[name] = self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.is_tensor() else each._content for each in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        _await_gpus(self._inputs.values())

    def synchronize_outputs(self) -> None:
        _await_gpus(self._buffers.values())

    def _arguments(self, device: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs for a model on this device, and the buffers that it may write in place.

        An output that overlaps an input, as a state that is fed back does, is copied there after the run.
        """
        inputs = {name: _lent(value, device) or unwrapped(value) for name, value in self._inputs.items()}
        arrays = [each for each in inputs.values() if isinstance(each, np.ndarray)]
        on_gpu = [each.tensor.borrowed for each in self._inputs.values() if _lent(each, device)]
        into: dict[str, Any] = {}
        for name, value in self._buffers.items():
            array = value.numpy() if value and value.device_name() == "cpu" else None
            if array is not None and not any(np.may_share_memory(array, each) for each in arrays):
                into[name] = array
            elif (tensor := _lent(value, device)) and not any(map(tensor.borrowed.overlaps, on_gpu)):
                into[name] = tensor
        return inputs, into

    def _receive(self, results: Sequence[Any], written: dict[str, Any]) -> None:
        for (name, buffer), result in zip(self._buffers.items(), results, strict=True):
            if buffer is None:
                self._outputs[name] = OrtValue(result)
            elif name not in written:
                self._outputs[name].update_inplace(result)


def unwrapped(value: Any) -> Any:
    if isinstance(value, OrtValue):
        return value.numpy() if value.is_tensor() else value._content
    return value


def _await_gpus(values: Iterable[Any]) -> None:
    """Conrod leaves no work pending, but the caller's own streams may."""
    for device in {value.tensor.device for value in values if isinstance(value, _CudaValue)}:
        with device.turn():
            device.finish_everyones()


def _lent(value: Any, device: str) -> AtAddress | None:
    """The tensor, if it is on this GPU."""
    return value.tensor if isinstance(value, _CudaValue) and device == f"cuda:{value.tensor.number}" else None


def _dtype(element_type: Any) -> np.dtype[Any]:
    """From NumPy's name for a type, or ONNX's number."""
    if not isinstance(element_type, int):
        dtype: np.dtype[Any] = np.dtype(element_type)
        return dtype
    from conrod.frontends.onnx.tensors import dtype_of

    return dtype_of(element_type).numpy


def _at_address(device_type: str, number: int, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    dtype, count = _dtype(element_type), math.prod(shape)
    if device_type != "cpu" and not (device_type == "cuda" and is_available(f"cuda:{number}")):
        raise InvalidArgument(f"nothing can be bound on {device_type}:{number}, as there is no such device")
    if dtype.hasobject or min(shape, default=0) < 0 or (count and address <= 0):
        raise InvalidArgument(f"there can be no {dtype}{format_shape(shape)} at the address {address:#x}")
    if not count:
        return OrtValue(np.empty(shape, dtype))
    if device_type == "cuda":
        from conrod.devices.dlpack import AtAddress

        return _CudaValue(AtAddress(number, address, dtype, tuple(map(int, shape))))
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))
