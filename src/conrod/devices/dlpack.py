"""Tensors that are on a device already: a trainer's, or those that another library holds on a CUDA device."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from conrod.devices.interface import Address, Device
from conrod.devices.registry import open_device
from conrod.errors import DeviceError, InputError
from conrod.ir import Array, DType
from conrod.runtime import arguments
from conrod.runtime.arguments import format_shape

if TYPE_CHECKING:
    from conrod.devices.cuda import Cuda

_CUDA, _CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1
_TENSOR = struct.Struct("<QiiiBBHQQQ")  # DLTensor: data, device, rank, type, shape, strides, offset.
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMES = {(6, 8): "bool", (10, 8): "float8_e4m3fn", (12, 8): "float8_e5m2"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    address: int
    shape: tuple[int, ...]
    nbytes: int
    owner: Any  # The caller's own object.
    capsule: Any  # Keeps the memory alive. It is never consumed, so it lets go of the tensor by itself.
    home: Address | None = None  # For one in memory that the device itself allocated.

    @staticmethod
    def at(home: Address, shape: tuple[int, ...], nbytes: int, lease: object = None) -> Borrowed:
        """A device need have no pointers, so each allocation is given a range of addresses that no other has."""
        return Borrowed((id(home.memory) << 64) + home.offset, shape, nbytes, None, lease, home)

    @property
    def place(self) -> Address:
        """It does not keep another library's tensor alive."""
        return self.home or Address(Borrowed(self.address, self.shape, self.nbytes, None, None))

    def overlaps(self, other: Borrowed) -> bool:
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)

    def require_shape(self, what: str, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise InputError(f"{what} must have shape {format_shape(shape)}, but has shape {format_shape(self.shape)}")


@dataclass(frozen=True)
class AtAddress:
    """A dense tensor on a CUDA device, of which the caller has given only the address."""

    number: int
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def borrowed(self) -> Borrowed:
        return Borrowed(self.address, self.shape, math.prod(self.shape) * self.dtype.itemsize, self, None)

    @property
    def device(self) -> Cuda:
        return cast("Cuda", open_device(f"cuda:{self.number}"))

    def reshape(self, shape: tuple[int, ...]) -> AtAddress:
        return replace(self, shape=shape)

    def read(self) -> Array:
        array: Array = fetch(self.device, self.borrowed, self.dtype)
        return array

    def write(self, array: Array) -> None:
        put(self.device, self.borrowed, array)


def borrow(device: Device, what: str, dtype: np.dtype[Any], value: Any) -> Borrowed | None:
    """None for a value that is not on a GPU. Work that its library has queued comes before the device's."""
    if type(value) is Borrowed:
        return value
    if type(value) is AtAddress:
        _require_on(device, what, value.number)
        if value.dtype != dtype:
            raise InputError(f"{what} must have type {dtype}, but has type {value.dtype}")
        return value.borrowed
    if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
        return None
    if borrowed := _plain_torch_tensor(device, dtype, value):
        return borrowed
    kind, number = value.__dlpack_device__()
    if kind not in (_CUDA, _CUDA_MANAGED):
        return None
    _require_on(device, what, number)
    try:
        capsule = value.__dlpack__(stream=_LEGACY_STREAM)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} is a {type(value).__name__} that cannot be read as an array: {error}") from error
    fields = _TENSOR.unpack(ctypes.string_at(_capsule_pointer(capsule, b"dltensor"), _TENSOR.size))
    data, _, _, rank, code, bits, lanes, shape_at, strides_at, offset = fields
    name = _NAMES.get((code, bits)) or f"{_KINDS.get(code, 'unknown')}{bits}"
    if lanes != 1 or name not in DType.__members__ or DType[name].numpy != dtype:
        raise InputError(f"{what} must have type {dtype}, but has type {name}")
    shape = _integers(shape_at, rank)
    if strides_at and 0 not in shape and not _is_dense(shape, _integers(strides_at, rank)):
        raise InputError(f"{what} is on the device, so it must be contiguous in row-major order")
    if getattr(value, "is_neg", bool)():  # DLPack loses a PyTorch view's pending negation.
        raise InputError(f"{what} is a negated view")
    return Borrowed(data + offset, shape, math.prod(shape) * dtype.itemsize, value, capsule)


def _require_on(device: Device, what: str, number: int) -> None:
    if number != getattr(device, "number", None) or not device.description.is_cuda:
        raise InputError(f"{what} is on cuda:{number}, and the model is on another device")


def _plain_torch_tensor(device: Device, dtype: np.dtype[Any], value: Any) -> Borrowed | None:
    """PyTorch's own export takes about as long as a small network. Anything unusual is still left to it."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or not value.is_cuda or value.dtype is not _torch_type(dtype):
        return None
    number, stream_of = value.get_device(), getattr(torch._C, "_cuda_getCurrentRawStream", None)
    is_plain = value.layout is torch.strided and value.is_contiguous() and not (value.is_neg() or value.requires_grad)
    if not is_plain or number != getattr(device, "number", None) or not stream_of or stream_of(number):
        return None
    return Borrowed(value.data_ptr(), tuple(value.shape), value.nbytes, value, None)


@functools.cache
def _torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name, None)


def as_input(device: Device, name: str, dtype: np.dtype[Any], value: Any) -> Array | Borrowed:
    return borrow(device, f"input {name!r}", dtype, value) or arguments.as_input(name, dtype, value)


def in_main_memory(device: Device, name: str, dtype: np.dtype[Any], value: Any) -> Any:
    """An input that cannot be used in place. Anything but a tensor on the device is left as it is."""
    return fetch(device, borrow(device, f"input {name!r}", dtype, value) or value, dtype)


def fetch(device: Device, value: Any, dtype: np.dtype[Any]) -> Any:
    """The value in main memory."""
    if not isinstance(value, Borrowed):
        return value
    array = empty_array(value.shape, dtype)
    with device.turn():
        if array.size:
            device.read(array, value.place)
        device.finish()
    return array


def put(device: Device, to: Borrowed, value: Array | Borrowed) -> None:
    with device.turn():
        if value.nbytes and isinstance(value, Borrowed):
            device.copy(to.place, value.place, value.nbytes)
        elif value.nbytes:
            device.write(to.place, np.ascontiguousarray(value))
        device.finish()


def empty_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise DeviceError(f"cannot get memory for the outputs: {error}") from error


def _integers(address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", ctypes.string_at(address, 8 * count)) if count else ()


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    span = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != span:
            return False
        span *= size
    return True
