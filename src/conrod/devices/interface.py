"""All that Conrod asks of an accelerator."""

from __future__ import annotations

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from conrod.errors import DeviceError
from conrod.hardware import Gpu, probed
from conrod.ir import Array
from conrod.plan.bundle import KernelCode


class Address(NamedTuple):
    memory: Any  # What `Device.allocate` returned.
    offset: int = 0  # In bytes.


class Launch(NamedTuple):
    """A kernel's arguments are its addresses, and then its sizes as int64.

    In OpenCL C an address is two arguments: the buffer, and the offset as int64.
    """

    kernel: Any  # What `Device.build` returned.
    groups: int
    addresses: tuple[Address, ...]
    sizes: tuple[int, ...]


class Device(ABC):
    """A device has one queue, which keeps its order. Any method may raise `DeviceError`.

    Conrod calls `build` from several threads at once, and the methods that follow it from one at a time.
    """

    def __init__(self, description: Gpu, *, declines: Iterable[str] = ()) -> None:
        """`declines` names the operators, such as "Softmax", whose steps are to run on the CPU."""
        self.description, self.declines = probed.steered_gpu(description), frozenset(declines)
        self._lock, self._process = threading.RLock(), os.getpid()

    @abstractmethod
    def build(self, code: KernelCode) -> Any:
        """Compiles a kernel."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Memory that is aligned to 64 bytes, and is freed when the result is."""

    @abstractmethod
    def write(self, to: Address, data: Array) -> None:
        """Queues a copy of a contiguous array, which stays as it is until `finish`."""

    @abstractmethod
    def read(self, into: Array, source: Address) -> None:
        """Queues a copy, which need not be there before `finish`."""

    @abstractmethod
    def launch(self, launch: Launch) -> None:
        """Queues a kernel."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all that was queued."""

    # A device may do the following faster.

    def allocate_flags(self, nbytes: int) -> Any:
        """Memory that kernels seldom write, and that is read after every run."""
        return self.allocate(nbytes)

    def copy(self, to: Address, source: Address, nbytes: int) -> None:
        """Queues a copy within the device."""
        self.read(data := np.empty(nbytes, np.uint8), source)
        self.finish()
        self.write(to, data)
        self.finish()

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that queues these kernels, for a run that will be repeated."""

        def replay() -> None:
            for launch in launches:
                self.launch(launch)

        return replay

    def nanoseconds(self, launches: Sequence[Launch]) -> list[int]:
        """Runs the kernels, and returns the time that each took."""
        times = []
        for launch in launches:
            self.finish()
            started = time.monotonic_ns()
            self.launch(launch)
            self.finish()
            times.append(time.monotonic_ns() - started)
        return times

    def turn(self) -> AbstractContextManager[Any]:
        """Conrod holds this while it uses the queue."""
        self._refuse_after_fork()
        return self._lock

    def _refuse_after_fork(self) -> None:
        """The child lacks the driver's threads, and would wait for them for ever."""
        if self._process != os.getpid():
            name = self.description.name
            raise DeviceError(f"{name} was opened before a fork, which drivers do not survive: spawn workers instead")
