"""The memory that the plans of one model share on its device."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

from conrod.devices.dlpack import Borrowed
from conrod.devices.interface import Address, Device
from conrod.errors import DeviceError

if TYPE_CHECKING:
    from conrod.devices.runs import Run

SLACK_BYTES = 64  # A load whose result is dropped may touch the start of an empty tensor.

_LARGEST_ALLOCATION = 1 << 48
# A recorded launch takes some of the device's memory, so runs are kept by their launches, within these counts.
_MOST_LAUNCHES, _FEWEST_RUNS, _MOST_RUNS = 8192, 16, 256


class _Block(NamedTuple):
    nbytes: int
    serial: int  # It breaks ties, so that like runs get like addresses.
    memory: Any


class _Lease:
    def __init__(self, block: _Block, idle: list[_Block]) -> None:
        self._block, self._idle = block, idle

    def __del__(self) -> None:
        self._idle.append(self._block)


class Residence:
    """Only the holder of the device's turn may touch the arena and the runs."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arena: Any = None
        self.runs: dict[object, Run] = {}  # The last is the latest to be used. All point into the arena.
        self.arena_bytes = 0
        self._idle: list[_Block] = []  # They have held tensors between stages.
        self._serials = itertools.count()

    @property
    def nbytes(self) -> int:
        return self.arena_bytes + sum(block.nbytes for block in self._idle.copy())

    def make_room(self, nbytes: int) -> None:
        """For another run, which needs so large an arena."""
        if self.arena is None or nbytes > self.arena_bytes:
            roomy = _with_room(nbytes, has_grown=self.arena is not None)
            self.device.finish()
            self.runs, self.arena, self.arena_bytes = {}, None, 0
            self.arena, self.arena_bytes = self.device.allocate(roomy + SLACK_BYTES), roomy
        runs = self.runs
        launches = sum([run.launches_held for run in runs.values()])
        while len(runs) >= (_FEWEST_RUNS if launches > _MOST_LAUNCHES else _MOST_RUNS):
            launches -= runs.pop(next(iter(runs))).launches_held

    def lend(self, shape: tuple[int, ...], nbytes: int) -> Borrowed:
        """Memory for a tensor, for as long as the result lives. There are never more blocks than were lent at once."""
        with self.device.turn():
            idle = self._idle
            if block := min([each for each in idle.copy() if each.nbytes >= nbytes], default=None):
                idle.remove(block)
            else:
                roomy = _with_room(nbytes, has_grown=bool(idle))
                if idle:
                    idle.remove(max(idle.copy()))
                    self.runs = {}  # They would keep it alive.
                block = _Block(roomy, next(self._serials), self.device.allocate(roomy + SLACK_BYTES))
        return Borrowed.at(Address(block.memory), shape, nbytes, _Lease(block, idle))


def _with_room(nbytes: int, *, has_grown: bool) -> int:
    """Sizes that have grown will again."""
    if nbytes > _LARGEST_ALLOCATION:
        raise DeviceError("for these inputs, the model's tensors are too large for any memory")
    return nbytes + nbytes // 4 * has_grown
