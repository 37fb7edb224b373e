"""ONNX's element types, and its tensors as arrays, wherever their bytes are kept."""

from __future__ import annotations

import math
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.impostors import identify_impostor
from conrod.frontends.onnx.messages import TensorProto
from conrod.ir import Array, DType
from conrod.ops.builder import LARGEST_RANK, LARGEST_TENSOR_BYTES

_DTYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.bool,
    TensorProto.INT4: DType.int4,
    TensorProto.INT8: DType.int8,
    TensorProto.INT16: DType.int16,
    TensorProto.INT32: DType.int32,
    TensorProto.INT64: DType.int64,
    TensorProto.UINT4: DType.uint4,
    TensorProto.UINT8: DType.uint8,
    TensorProto.UINT16: DType.uint16,
    TensorProto.UINT32: DType.uint32,
    TensorProto.UINT64: DType.uint64,
    TensorProto.FLOAT8E4M3FN: DType.float8_e4m3fn,
    TensorProto.FLOAT8E5M2: DType.float8_e5m2,
    TensorProto.BFLOAT16: DType.bfloat16,
    TensorProto.FLOAT16: DType.float16,
    TensorProto.FLOAT: DType.float32,
    TensorProto.DOUBLE: DType.float64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_TYPED_FIELDS = {
    DType.float32: "float_data",
    DType.float64: "double_data",
    DType.int64: "int64_data",
    DType.uint32: "uint64_data",
    DType.uint64: "uint64_data",
}


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not the code of an element type")
    raise UnsupportedError(f"tensors of type {TensorProto.DataType.Name(code).lower()} are not supported")


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


def text(field: str | bytes) -> str:
    """A string field as text: protobuf hands back bytes where it is not valid UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


class ExternalData:
    """The files beside a model that hold its weights. Each is mapped once, when first read."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._contents: dict[Path, memoryview | None] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self._contents)

    def locate(self, location: str) -> Path:
        if self._folder is None:
            raise ModelError(f"weights are kept in the file {location!r}, so the model must be given by its path")
        # Links are followed on purpose: download caches are made of them.
        relative = PurePosixPath(location)
        if relative.is_absolute() or ".." in relative.parts:
            raise ModelError(f"the weights file {location!r} lies outside the model's folder")
        path = self._folder / relative
        if path not in self._contents:
            try:
                found = path.is_file()
            except OSError:
                found = False
            if not found:
                raise ModelError(f"the weights file {location!r} is missing from {str(self._folder)!r}")
            self._contents[path] = None
        return path

    def read(self, path: Path, offset: int, length: int) -> memoryview:
        if (content := self._contents[path]) is None:
            try:
                content = np.memmap(path, mode="r").data if path.stat().st_size else memoryview(b"")
            except OSError as error:
                raise ModelError(f"the weights file {str(path)!r} cannot be read: {error.strerror}") from None
            self._contents[path] = content
        if offset + length > len(content):
            problem = identify_impostor(content) or f"truncated: it has {len(content):,} bytes of {offset + length:,}"
            raise ModelError(f"the weights file {str(path)!r} is {problem}")
        return content[offset : offset + length]


class StoredTensor:
    """A tensor in a model, decoded when first needed. `payload` stands in for the message's `raw_data`."""

    def __init__(self, proto: TensorProto, external: ExternalData, payload: memoryview | None = None) -> None:
        self._proto = proto
        self._external = external
        self._payload = payload
        self._entries = {text(entry.key): text(entry.value) for entry in proto.external_data}
        is_external = proto.data_location == TensorProto.EXTERNAL
        self._path = external.locate(self._entries.get("location", "")) if is_external else None

    @cached_property
    def array(self) -> Array:
        dtype, shape = dtype_of(self._proto.data_type), tuple(self._proto.dims)
        if len(shape) > LARGEST_RANK or min(shape, default=0) < 0:
            raise ModelError(f"{list(shape[: LARGEST_RANK + 1])} is not a valid shape")
        if math.prod(filter(None, shape)) > LARGEST_TENSOR_BYTES:
            raise ModelError(f"the shape {list(shape)} is too large")
        count = math.prod(shape)
        needed = (count * dtype.bits + 7) // 8
        content = self._content(dtype, needed)
        if len(content) != needed:
            raise ModelError(f"{dtype}{list(shape)} takes {needed:,} bytes, but {len(content):,} are stored")
        array = _decode(content, dtype, count).reshape(shape)
        array.flags.writeable = False
        return array

    def _content(self, dtype: DType, needed: int) -> memoryview:
        if self._path:
            return self._external.read(self._path, self._number("offset", 0), self._number("length", needed))
        if self._payload is not None:
            return self._payload
        if self._proto.HasField("raw_data"):
            return memoryview(self._proto.raw_data)
        if dtype in _TYPED_FIELDS:
            field = _TYPED_FIELDS[dtype]
            stored = np.array(getattr(self._proto, field), np.uint64 if field == "uint64_data" else dtype.numpy)
            return stored.astype(dtype.numpy, copy=False).view(np.uint8).data
        # The other types keep their bits in the low end of 32-bit integers.
        return np.array(self._proto.int32_data, np.int32).astype(f"u{dtype.itemsize}").view(np.uint8).data

    def _number(self, key: str, default: int) -> int:
        entry = self._entries.get(key, str(default))
        if not (entry.isascii() and entry.isdigit() and len(entry) < 20):
            raise ModelError(f"the {key} of its external data is {entry!r}, which is not a count of bytes")
        return int(entry)


def _decode(content: memoryview, dtype: DType, count: int) -> Array:
    if dtype == DType.bool:
        return np.asarray(np.frombuffer(content, np.uint8) != 0)
    if dtype.bits == 4:
        pairs = np.frombuffer(content, np.uint8)
        return np.stack([pairs & 0xF, pairs >> 4], -1).reshape(-1)[:count].view(dtype.numpy)
    array = np.frombuffer(content, dtype.numpy)
    return array if array.flags.aligned else array.copy()
