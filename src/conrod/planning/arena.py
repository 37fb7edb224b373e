"""Packs buffers into one arena, so that those which are never live together share memory.

Offsets are found for typical sizes. What the plan keeps of them is only which buffer lies above which, and that
stacking is sound at every size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from conrod.ir import Size, sizes
from conrod.plan.plan import ALIGNMENT, Buffer, Step


class Lifetime(NamedTuple):
    first: int
    last: int


def lifetimes(steps: Sequence[Step]) -> dict[int, Lifetime]:
    """For each buffer that is used, the first and last step that touch it."""
    spans: dict[int, Lifetime] = {}
    for time, step in enumerate(steps):
        for place in step.places:
            if place.kind == "buffer":
                spans[place.number] = Lifetime(spans[place.number].first if place.number in spans else time, time)
    return spans


def stack(
    nbytes: Sequence[Size], spans: dict[int, Lifetime], estimate: Callable[[Size], int]
) -> tuple[tuple[Buffer, ...], dict[int, int]]:
    """The buffers from the bottom up, and the new number of each."""
    aligned = {number: sizes.round_up(nbytes[number], ALIGNMENT) for number in spans}
    typical = {number: estimate(size) for number, size in aligned.items()}
    rivals = _rivals(spans)
    offsets = min(
        (_place(typical, rivals, best_fit=best_fit) for best_fit in (False, True)),
        key=lambda offsets: max((offsets[number] + typical[number] for number in offsets), default=0),
    )
    renumbered = {old: new for new, old in enumerate(sorted(offsets, key=offsets.__getitem__))}
    buffers = tuple(
        Buffer(aligned[old], tuple(sorted(renumbered[rival] for rival in rivals[old] if renumbered[rival] < new)))
        for old, new in renumbered.items()
    )
    return buffers, renumbered


def check(buffers: Sequence[Buffer], steps: Sequence[Step]) -> None:
    """Proves, from the finished plan alone, that no two live buffers overlap at any size."""
    beneath: list[int] = []  # Sets of buffers, as bits.
    for number, buffer in enumerate(buffers):
        if any(other >= number for other in buffer.below):
            raise AssertionError(f"buffer {number} rests on one that is placed after it")
        beneath.append(0)
        for other in buffer.below:
            beneath[number] |= beneath[other] | 1 << other
    for number, rivals in _rivals(lifetimes(steps)).items():
        for rival in rivals:
            if rival < number and not beneath[number] >> rival & 1:
                raise AssertionError(f"buffers {rival} and {number} are live together and may overlap")


def _rivals(spans: dict[int, Lifetime]) -> dict[int, list[int]]:
    """For each buffer, the others that are live at some time when it is."""
    rivals: dict[int, list[int]] = {}
    live: list[int] = []
    for number in sorted(spans, key=spans.__getitem__):
        live = [other for other in live if spans[other].last >= spans[number].first]
        rivals[number] = list(live)
        for other in live:
            rivals[other].append(number)
        live.append(number)
    return rivals


def _place(nbytes: dict[int, int], rivals: dict[int, list[int]], *, best_fit: bool) -> dict[int, int]:
    """Largest first, each in the tightest gap that holds it, or else in the lowest."""
    offsets: dict[int, int] = {}
    for number in sorted(nbytes, key=lambda each: -nbytes[each]):
        gaps, top = [], 0
        for start, size in sorted((offsets[rival], nbytes[rival]) for rival in rivals[number] if rival in offsets):
            if start - top >= nbytes[number]:
                gaps.append((start - top if best_fit else 0, top))
            top = max(top, start + size)
        offsets[number] = min(gaps)[1] if gaps else top
    return offsets
