"""The folder that holds the cache's files: their names, and the bound on their total size."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_KIND = re.compile(r"[A-Za-z0-9_-]{1,64}")
_FILE_NAME = re.compile(rf"(?P<kind>{_KIND.pattern})\.[0-9a-f]{{64}}(?P<partial>\.[0-9a-f]{{16}}\.partial)?")
_ABANDONED_AFTER_NS = 3600 * 10**9  # A live writer renews its file's time with every block.


def entry_name(kind: str, key: str | bytes) -> str:
    """The file name for a key, which may be any text."""
    if not _KIND.fullmatch(kind):
        raise ValueError(f"a kind of cache entry is named with letters, digits, '_' and '-', unlike {kind!r}")
    data = key.encode(errors="surrogatepass") if isinstance(key, str) else key
    return f"{kind}.{hashlib.sha256(data).hexdigest()}"


def partial_name(name: str) -> str:
    """A name, unlike any other writer's, for an entry that is still being written."""
    return f"{name}.{os.urandom(8).hex()}.partial"


class StoredFile(NamedTuple):
    last_used_ns: int
    name: str
    kind: str
    size: int
    is_partial: bool


class Shelf:
    """Only ever lists or removes files with the names made above.

    Processes take no locks: a file that is removed stays whole for whoever has it open or mapped.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder = folder
        self.limit_bytes = limit_bytes
        self._bytes_until_scan = 0

    def create(self) -> None:
        for folder in (self.folder.parent, self.folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Private, since what it holds gets run.

    def files(self) -> list[StoredFile]:
        found = []
        with suppress(OSError), os.scandir(self.folder) as listing:
            for item in listing:
                with suppress(OSError):
                    if (match := _FILE_NAME.fullmatch(item.name)) and item.is_file(follow_symlinks=False):
                        status = item.stat()
                        is_partial = match["partial"] is not None
                        found.append(
                            StoredFile(status.st_mtime_ns, item.name, match["kind"], status.st_size, is_partial)
                        )
        return found

    def remove(self, name: str) -> bool:
        try:
            (self.folder / name).unlink()
        except OSError:
            return False
        return True

    def note_written(self, name: str, size: int) -> None:
        """Count a new entry, and make room if it may have taken the folder over its limit."""
        self._bytes_until_scan -= size
        if self._bytes_until_scan < 0:
            room = self.limit_bytes - self._evict(keep=name)
            # Other processes fill the same room unseen, so each takes only a little before it looks again.
            self._bytes_until_scan = min(room, self.limit_bytes // 64)

    def _evict(self, keep: str) -> int:
        """Remove abandoned files, and the least recently used ones if need be. Returns the bytes left."""
        entries = []
        for file in self.files():
            if not file.is_partial:
                entries.append(file)
            elif time.time_ns() - file.last_used_ns > _ABANDONED_AFTER_NS:
                self.remove(file.name)

        total = sum(file.size for file in entries)
        if total > self.limit_bytes:
            target = self.limit_bytes - self.limit_bytes // 16  # Or every write to a full cache would scan it.
            for file in sorted(entries):
                if total > target and file.name != keep:
                    self.remove(file.name)
                    total -= file.size
        return total
