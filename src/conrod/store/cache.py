"""The disk cache. Whatever is wrong with it, a read misses and a write is dropped: nothing is raised."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from conrod import system
from conrod.errors import DeviceError
from conrod.store import entry
from conrod.store.shelf import Shelf, entry_name, partial_name

DEFAULT_LIMIT_BYTES = 8 << 30

_SUBFOLDER = "conrod-entries"  # The cache folder itself may be shared with other programs and users.

_log = logging.getLogger("conrod")
_shared_shelf = functools.lru_cache(maxsize=16)(Shelf)  # So that a new Cache does not mean a new scan.

_Payload = TypeVar("_Payload")


def cache_folder() -> Path | None:
    """CONROD_CACHE, else the user's cache folder, else nothing for a user with no home."""
    if setting := os.environ.get("CONROD_CACHE"):
        return Path(os.path.expanduser(setting))
    import platformdirs

    try:
        folder = platformdirs.user_cache_path("conrod", appauthor=False)
    except (OSError, KeyError, RuntimeError):
        return None
    return folder if folder.is_absolute() else None  # With no home, "~" stays as it is.


class KindUsage(NamedTuple):
    entries: int
    bytes: int


class Usage(NamedTuple):
    folder: Path | None
    limit_bytes: int
    kinds: Mapping[str, KindUsage]

    @property
    def entries(self) -> int:
        return sum(kind.entries for kind in self.kinds.values())

    @property
    def bytes(self) -> int:
        return sum(kind.bytes for kind in self.kinds.values())


class Cache:
    """Bytes stored under a kind (a plain word) and a key (any text), shared by threads and processes."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, limit_bytes: int = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = cache_folder() if folder is None else Path(folder)
        self.limit_bytes = limit_bytes
        self._shelf = None if self.folder is None else _shared_shelf(self.folder / _SUBFOLDER, limit_bytes)

    def get(self, kind: str, key: str | bytes) -> bytes | None:
        return self._load(entry_name(kind, key), entry.read)

    def map(self, kind: str, key: str | bytes) -> system.Pages | None:
        """An entry as read-only pages at a multiple of 2 MB. They outlive its eviction or replacement."""
        return self._load(entry_name(kind, key), entry.map_payload)

    def put(self, kind: str, key: str | bytes, data: entry.Chunk) -> bool:
        """Returns whether the entry was stored."""
        return self.put_pages(kind, key, [data])

    def put_pages(self, kind: str, key: str | bytes, chunks: Iterable[entry.Chunk]) -> bool:
        """Store the chunks end to end. If that fails, this returns False and may have consumed some of them."""
        name = entry_name(kind, key)
        if self._shelf is None:
            return False
        partial = self._shelf.folder / partial_name(name)
        try:
            self._shelf.create()
            with open(partial, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                entry.write(file, name, chunks)
                size = file.tell()
            if size > self.limit_bytes:
                _log.info("not caching %s: its %d bytes are more than the whole cache may hold", name, size)
                return False
            _mark_used(partial)
            partial.replace(self._shelf.folder / name)  # No fsync: the checksum finds what a crash tore.
        except OSError as error:
            _log.info("cannot cache %s: %s", name, error)
            return False
        finally:
            self._shelf.remove(partial.name)
        self._shelf.note_written(name, size)
        return True

    def usage(self) -> Usage:
        kinds: dict[str, KindUsage] = {}
        for file in self._shelf.files() if self._shelf else ():
            if not file.is_partial:
                entries, size = kinds.get(file.kind, (0, 0))
                kinds[file.kind] = KindUsage(entries + 1, size + file.size)
        return Usage(self.folder, self.limit_bytes, dict(sorted(kinds.items())))

    def clear(self) -> int:
        """Remove what Conrod wrote, and nothing else. Returns the bytes freed."""
        if self._shelf is None:
            return 0
        freed = sum(file.size for file in self._shelf.files() if self._shelf.remove(file.name))
        with suppress(OSError):
            self._shelf.folder.rmdir()
        return freed

    def _load(self, name: str, read: Callable[[BinaryIO, str], _Payload]) -> _Payload | None:
        if self._shelf is None:
            return None
        path = self._shelf.folder / name
        try:
            with open(path, "rb") as file:
                if not system.is_trusted_file(file.fileno()):
                    raise PermissionError("it belongs to another user")
                payload = read(file, name)
        except FileNotFoundError:
            _log.debug("%s is not in the cache", name)
            return None
        except (OSError, DeviceError, entry.DamagedEntry) as error:
            _log.info("ignoring the cached %s: %s", name, error)
            return None
        _mark_used(path)
        return payload


def _mark_used(path: Path) -> None:
    """Recency is the modification time, since access times are seldom kept."""
    now = time.time_ns()  # Finer than the file system's own clock.
    with suppress(OSError):
        os.utime(path, ns=(now, now))
