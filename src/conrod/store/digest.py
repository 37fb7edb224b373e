"""The digest of a file's content, remembered so that a warm start need not read the file."""

import hashlib
import time

from conrod import system
from conrod.store.cache import Cache

_KIND = "digest"
_CHUNK_BYTES = 256 << 10
_SECOND_NS = 10**9


def digest_file(cache: Cache, fd: int) -> str:
    """The SHA-256 of an open regular file, in hexadecimal. The file's position stays where it is."""
    started_ns = time.time_ns()
    signature = system.file_signature(fd)
    key = repr(tuple(signature))
    if remembered := cache.get(_KIND, key):
        return remembered.decode()

    digest = hashlib.sha256()
    offset = 0
    while chunk := system.read_at(fd, offset, _CHUNK_BYTES):
        digest.update(chunk)
        offset += len(chunk)
    if _had_settled(signature, started_ns) and system.file_signature(fd) == signature:
        cache.put(_KIND, key, digest.hexdigest().encode())
    return digest.hexdigest()


def _had_settled(signature: system.FileSignature, when_ns: int) -> bool:
    """Whether any write after `when_ns` must change the signature.

    File times move in ticks, and a second write within one tick leaves them as they were. A tick is
    10 ms at most, or up to two seconds on file systems that keep only whole seconds.
    """
    margin_ns = 3 * _SECOND_NS if signature.ctime_ns % _SECOND_NS == 0 else _SECOND_NS // 10
    return when_ns - signature.ctime_ns > margin_ns
