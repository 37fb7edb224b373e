"""The format of one cache file: the payload, then a trailer with its length and checksum.

The payload comes first so that it can be mapped on a huge-page boundary. The checksum finds accidents,
such as a crash before the data reached the disk. The folder's permissions keep out forgeries.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from conrod import system

Chunk: TypeAlias = "bytes | bytearray | memoryview | np.ndarray[Any, Any]"

# Linux gives a file's cached data huge pages only where a single write covers a whole aligned one.
_BLOCK_BYTES = 2 << 20
_ROW_WORDS = 1024
_TRAILER = struct.Struct("<Q32s")


class DamagedEntry(Exception):
    """A file is not what was written under its name."""


class _Checksum:
    """SHA-256, with each whole block standing in as the row and column sums of its 64-bit words.

    That is several times faster than hashing the bytes. Damage is missed only if it cancels in every row
    and every column that it touches, which takes at least four changed words.
    """

    def __init__(self, name: str) -> None:
        self._hash = hashlib.sha256(f"{name}\0".encode())
        self._length = 0

    def add(self, block: memoryview) -> None:
        self._length += len(block)
        if len(block) < _BLOCK_BYTES:
            self._hash.update(block)
            return
        words = np.frombuffer(block, np.uint64).reshape(-1, _ROW_WORDS)
        for axis in (1, 0):
            self._hash.update(words.sum(axis=axis).data)

    def trailer(self) -> bytes:
        return _TRAILER.pack(self._length, self._hash.digest())


def write(file: BinaryIO, name: str, chunks: Iterable[Chunk]) -> None:
    checksum = _Checksum(name)
    for block in _blocks(chunks):
        checksum.add(block)
        file.write(block)
    file.write(checksum.trailer())


def read(file: BinaryIO, name: str) -> bytes:
    length, trailer = _read_trailer(file)
    payload = file.read(length)
    _verify(memoryview(payload), name, trailer)
    return payload


def map_payload(file: BinaryIO, name: str) -> system.Pages:
    length, trailer = _read_trailer(file)
    pages = system.map_file(file.fileno(), 0, length)
    # Checking through the mapping brings a cold file in on huge pages, which read() would not.
    _verify(pages.view, name, trailer)
    return pages


def _read_trailer(file: BinaryIO) -> tuple[int, bytes]:
    length = system.file_signature(file.fileno()).size - _TRAILER.size
    trailer = system.read_at(file.fileno(), max(length, 0), _TRAILER.size)
    if len(trailer) < _TRAILER.size or _TRAILER.unpack(trailer)[0] != length:
        raise DamagedEntry("its length is wrong")
    return length, trailer


def _verify(payload: memoryview, name: str, trailer: bytes) -> None:
    checksum = _Checksum(name)
    for start in range(0, len(payload), _BLOCK_BYTES):
        checksum.add(payload[start : start + _BLOCK_BYTES])
    if checksum.trailer() != trailer:
        raise DamagedEntry("its checksum is wrong")


def _blocks(chunks: Iterable[Chunk]) -> Iterator[memoryview]:
    """The same bytes as whole blocks and one last short one. Each is valid until the next is asked for."""
    staging = np.empty(_BLOCK_BYTES, np.uint8).data
    filled = 0
    for chunk in chunks:
        rest = _bytes_of(chunk)
        while rest:
            piece, rest = rest[: _BLOCK_BYTES - filled], rest[_BLOCK_BYTES - filled :]
            if len(piece) == _BLOCK_BYTES:
                yield piece
                continue
            staging[filled : filled + len(piece)] = piece
            filled = (filled + len(piece)) % _BLOCK_BYTES
            if not filled:
                yield staging
    yield staging[:filled]


def _bytes_of(chunk: Chunk) -> memoryview:
    # Going through NumPy admits strided and empty arrays, and types such as bfloat16 that have no buffer format.
    array = chunk if isinstance(chunk, np.ndarray) else np.asarray(memoryview(chunk))
    return array.ravel().view(np.uint8).data
