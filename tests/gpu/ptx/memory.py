"""A GPU's memories, which object to what the hardware would punish."""

import mmap

import numpy as np

_SPACE_BYTES = 1 << 35
_NO_RESERVE = 0x4000  # Linux's flag, which Python names only from 3.13.
_INVALID, _VALID, _COMPUTED = range(3)
_NOBODY, _SEVERAL = -1, -2


class GlobalMemory:
    """Its addresses are the process's own. None is handed out twice, so a use after `free` is noticed."""

    def __init__(self):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self._maps = [mmap.mmap(-1, _SPACE_BYTES, flags) for _ in range(2)]
        self.bytes, self._states = (np.frombuffer(each, np.uint8) for each in self._maps)
        self._origin, self._end = self.bytes.ctypes.data, 0
        self.allocations = {}  # Sizes by address.

    def allocate(self, nbytes):
        """It starts as NaN."""
        start = (self._end // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        if start + nbytes > _SPACE_BYTES:
            raise MemoryError
        self._end, self.allocations[self._origin + start] = start + nbytes, nbytes
        self.bytes[start : self._end], self._states[start : self._end] = 0xFF, _VALID
        return self._origin + start

    def free(self, address):
        nbytes = self.allocations.pop(address)
        for each in self._maps:
            each.madvise(mmap.MADV_DONTNEED, address - self._origin, nbytes)  # They read as zeros again.

    def view(self, address, nbytes):
        part = slice(address - self._origin, address - self._origin + nbytes)
        assert 0 <= part.start <= part.stop <= self._end and self._states[part].all(), "a copy is out of bounds"
        return self.bytes[part]

    def places(self, addresses, nbytes):
        starts = addresses.astype(np.int64) - self._origin
        assert ((starts >= 0) & (starts + nbytes <= self._end)).all(), "an access is out of bounds"
        places = starts[:, None] + np.arange(nbytes)
        assert self._states[places].all(), "an access is out of bounds"
        return places

    def read(self, addresses, nbytes, *, is_early):
        """What `is_early` may overlap the last kernel."""
        places = self.places(addresses, nbytes)
        assert not (is_early and (self._states[places] == _COMPUTED).any()), "a read races with an earlier kernel"
        return self.bytes[places]

    def write(self, addresses, data, *, is_early):
        places = self.places(addresses, data.shape[1])
        assert not is_early, "a write races with an earlier kernel"
        self.bytes[places], self._states[places] = data, _COMPUTED


class LocalMemory:
    """That of every group. It remembers who has touched each byte since the last barrier."""

    def __init__(self, groups, nbytes):
        self.nbytes = nbytes
        self.bytes = np.zeros(groups * nbytes, np.uint8)
        self.is_defined = np.zeros(groups * nbytes, bool)
        self.is_awaited = np.zeros(groups * nbytes, bool)
        self.writer, self.reader = (np.full(groups * nbytes, _NOBODY, np.int32) for _ in range(2))
        self.is_remote = np.zeros(groups * nbytes, bool)

    def places(self, groups, addresses, nbytes):
        assert ((addresses >= 0) & (addresses + nbytes <= self.nbytes)).all(), "a local access is out of bounds"
        return (groups * self.nbytes + addresses)[:, None] + np.arange(nbytes)

    def read(self, places, threads):
        threads = threads.reshape(-1, *[1] * (places.ndim - 1))
        assert self.is_defined[places].all(), "local memory is read before it is written"
        assert not self.is_awaited[places].any(), "local memory is read before its copy was waited for"
        assert ((self.writer[places] == _NOBODY) | (self.writer[places] == threads)).all(), "a read races with a write"
        is_shared = (self.reader[places] != _NOBODY) & (self.reader[places] != threads)
        self.reader[places] = threads
        self.reader[places[is_shared | (self.reader[places] != threads)]] = _SEVERAL
        return self.bytes[places]

    def write(self, places, threads, data):
        threads = threads[:, None]
        assert not self.is_awaited[places].any(), "a write races with a copy"
        for others in (self.writer[places], self.reader[places]):
            assert ((others == _NOBODY) | (others == threads)).all(), "a write races with another access"
        self.writer[places] = threads
        assert (self.writer[places] == threads).all(), "two threads write one place"
        self.bytes[places], self.is_defined[places] = data, True

    def synchronise(self, *, across_groups=False):
        self.reader[:] = _NOBODY
        self.is_remote &= not across_groups
        self.writer[~self.is_remote] = _NOBODY
