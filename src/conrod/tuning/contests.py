"""Tells the faster from the slower on a noisy machine. Rivals take turns, and only neighbouring times are compared."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

Timer: TypeAlias = Callable[[], float]
"""Runs something once, and returns the seconds that it took."""

_FIRST_LAPS = 3
_FINALISTS = 3
_DUEL_PAIRS, _MOST_LOSSES = 32, 8  # An equal rival loses so few once in 286 duels.
_LEAST_GAIN = 0.01


class Pairs(NamedTuple):
    """The times of two rivals, in the order in which they were taken."""

    first: list[float]
    second: list[float]

    @property
    def ratio(self) -> float:
        """The first's time over the second's."""
        return statistics.median(a / b for a, b in zip(self.first, self.second, strict=True))

    def add(self, first: Timer, second: Timer) -> None:
        """They take turns to lead, as the one that follows may find the processor in another state."""
        turns = [(self.first, first), (self.second, second)]
        for times, timer in turns[:: -1 if len(self.first) % 2 else 1]:
            times.append(timer())


class Standings(NamedTuple):
    ratios: dict[str, float]  # Each one's time over the anchor's.
    finalists: list[str]  # The fastest first.
    anchor_seconds: float


def heats(timers: Mapping[str, Timer], anchor: str, holder: str, is_late: Callable[[], bool]) -> Standings:
    """Successive halving: the slower half drops out, and the rest run twice as often.

    The anchor and the holder of the title run throughout, since the others are judged against them.
    """
    times: dict[str, list[float]] = {name: [] for name in timers}
    running, laps = list(timers), _FIRST_LAPS
    while True:
        for lap in range(laps):
            for name in list(dict.fromkeys([*running, anchor, holder]))[:: -1 if lap % 2 else 1]:
                times[name].append(timers[name]())
            if is_late():
                break
        ratios = {name: Pairs(own, times[anchor][: len(own)]).ratio for name, own in times.items()}
        running.sort(key=ratios.__getitem__)
        if len(running) <= _FINALISTS or is_late():
            return Standings(ratios, running[:_FINALISTS], statistics.median(times[anchor]))
        running, laps = running[: max(len(running) // 2, _FINALISTS)], 2 * laps


def duel(challenger: Timer, holder: Timer, is_late: Callable[[], bool]) -> float | None:
    """The challenger's time over the holder's, if it is beyond doubt the faster.

    The times are fresh ones, since the best of many in the heats has mostly had luck there.
    """
    pairs = Pairs([], [])
    for _ in range(_DUEL_PAIRS):
        pairs.add(challenger, holder)
        if is_late() or sum(map(float.__ge__, *pairs)) > _MOST_LOSSES:
            return None
    return pairs.ratio if pairs.ratio <= 1 - _LEAST_GAIN else None
