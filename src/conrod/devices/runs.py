"""A plan's launches for given sizes, and how little of them must be redone when a caller's tensors move."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias, TypeVar

from conrod.devices.interface import Address, Device, Launch
from conrod.devices.residence import Residence
from conrod.ir import Size, sizes
from conrod.plan.plan import Place, Plan, Step

_ALIGNMENT = 256  # Of the tensors that are copied in and out.
_MOST_RECORDINGS = 4  # Of a whole run. A library's allocator tends to alternate among a few addresses.
_FIRST_RENEWAL = 16  # After so many runs that had no room for theirs, and at each later power of two.

_T = TypeVar("_T")
Whereabouts: TypeAlias = tuple[int, ...]
"""For each input and output, the address at which it is used in place, or 0."""


class _Use(NamedTuple):
    """A launch's argument that points into a tensor which is used in place."""

    argument: int
    port: int
    offset: int


class Run:
    """It gets cheaper as it is repeated.

    At first each kernel is launched alone. With tensors in places that it has lately seen, it is one recording. With
    others, only the kernels that touch them are launched, and the stretches in between are recordings.
    """

    def __init__(
        self, steps: list[Step], launches: list[Launch], ports: list[Address], uses: dict[int, list[_Use]]
    ) -> None:
        self.steps, self.launches, self.ports = steps, launches, ports
        self.recordings: dict[Whereabouts, Callable[[], None]] = {}
        self._recorded: list[Launch] = []  # They keep their memory alive, so that no other takes its whereabouts.
        self.is_brief = False  # Whether it has been seen to be.
        self._refusals = 0
        self._uses = uses  # By launch.
        self._lately: deque[Whereabouts] = deque(maxlen=2 * _MOST_RECORDINGS)
        self._pieces: list[int | Callable[[], None]] = []

    @property
    def launches_held(self) -> int:
        return max(len(self.launches), len(self._recorded))

    def move(self, ports: Mapping[int, Address]) -> None:
        """The new places of the tensors that are used in place."""
        for number, uses in self._uses.items():
            kernel, groups, old, values = self.launches[number]
            addresses = list(old)
            for argument, port, offset in uses:
                memory, start = ports[port]
                addresses[argument] = Address(memory, start + offset)
            self.launches[number] = Launch(kernel, groups, tuple(addresses), values)

    def queue(self, device: Device, whereabouts: Whereabouts) -> None:
        """For whereabouts that have no recording, after `move`."""
        if self.launches and whereabouts in self._lately and self._has_room():
            self.recordings[whereabouts] = self._record(device, self.launches)
            self.recordings[whereabouts]()
            return
        if self._lately and not self._pieces:
            self._pieces = self._cut(device)
        self._lately.append(whereabouts)
        for piece in self._pieces or range(len(self.launches)):
            if isinstance(piece, int):
                device.launch(self.launches[piece])
            else:
                piece()

    def _has_room(self) -> bool:
        """For another recording. Those of old places give way, ever more seldom, in case they are still in use."""
        if len(self.recordings) == _MOST_RECORDINGS:
            self._refusals += 1
            if self._refusals < _FIRST_RENEWAL or self._refusals.bit_count() > 1:
                return False
            self.recordings, self._pieces, self._recorded = {}, [], []
        return True

    def _cut(self, device: Device) -> list[int | Callable[[], None]]:
        pieces: list[int | Callable[[], None]] = []
        for may_move, stretch in groupby(range(len(self.launches)), self._uses.__contains__):
            numbers = list(stretch)
            pieces += numbers if may_move else [self._record(device, [self.launches[n] for n in numbers])]
        return pieces

    def _record(self, device: Device, launches: Sequence[Launch]) -> Callable[[], None]:
        self._recorded += launches
        return device.record(tuple(launches))


class _Form(NamedTuple):
    """A step, whose sizes and places are numbers in a `Blueprint`'s tables."""

    step: Step
    kernel: Any
    groups: int
    places: list[int]
    flags: Address
    sizes: list[int]
    uses: list[tuple[int, int, int]]  # As `_Use`, for every input and output.


class Blueprint:
    """Lays out a plan's runs. Steps share most of their sizes and places, so each is worked out once."""

    def __init__(self, plan: Plan, kernels: Mapping[str, Any], constants: Sequence[Any], flags: Iterable[Address]):
        """`flags` has an address for each step."""
        size_numbers: dict[Size, int] = {}
        place_numbers: dict[Place, int] = {}
        size, place = partial(_number, size_numbers), partial(_number, place_numbers)
        self._first_ports = first_ports = {"input": 0, "output": len(plan.inputs)}

        def form(step: Step, flags: Address) -> _Form:
            outer = ((n, each) for n, each in enumerate(step.places) if each.kind in first_ports)
            uses = [(n, first_ports[each.kind] + each.number, size(each.offset)) for n, each in outer]
            places, values = list(map(place, step.places)), list(map(size, step.sizes))
            return _Form(step, kernels[step.kernel], size(step.tiles), places, flags, values, uses)

        self._forms = list(map(form, plan.steps, flags))
        self._buffers = [(size(each.nbytes), each.below) for each in plan.buffers]
        self._places = [(each.kind, each.number, size(each.offset)) for each in place_numbers]
        self._sizes, self._constants = list(size_numbers), list(map(Address, constants))

    def lay_out(self, residence: Residence, bindings: dict[str, int], ports: Sequence[Address | int]) -> Run:
        """Each input and output is given by its place, or by the bytes of its copy, which follows the buffers."""
        values = sizes.evaluate_shape(self._sizes, bindings)
        starts: list[int] = []
        ends: list[int] = []
        for nbytes, below in self._buffers:
            starts.append(max(map(ends.__getitem__, below), default=0))
            ends.append(starts[-1] + values[nbytes])
        end, offsets = max(ends, default=0), []
        for port in ports:
            offsets.append(math.ceil(end / _ALIGNMENT) * _ALIGNMENT)
            end = offsets[-1] + (port if isinstance(port, int) else 0)
        residence.make_room(end)

        in_arena = partial(Address, residence.arena)
        placed = [in_arena(at) if isinstance(port, int) else port for port, at in zip(ports, offsets, strict=True)]
        homes = {kind: placed[first:] for kind, first in self._first_ports.items()}
        homes |= {"buffer": list(map(in_arena, starts)), "constant": self._constants}
        addresses = []
        for kind, number, offset in self._places:
            home = homes[kind][number]
            addresses.append(Address(home.memory, home.offset + values[offset]) if values[offset] else home)

        forms = [form for form in self._forms if values[form.groups]]
        address, value = addresses.__getitem__, values.__getitem__
        launches = [
            Launch(x.kernel, value(x.groups), (*map(address, x.places), x.flags), tuple(map(value, x.sizes)))
            for x in forms
        ]
        uses: dict[int, list[_Use]] = {}
        for number, form in enumerate(forms):
            for argument, port, offset in form.uses:
                if not isinstance(ports[port], int):
                    uses.setdefault(number, []).append(_Use(argument, port, values[offset]))
        return Run([form.step for form in forms], launches, placed, uses)


def _number(numbers: dict[_T, int], thing: _T) -> int:
    return numbers.setdefault(thing, len(numbers))
