"""Piecewise polynomials whose coefficients are looked up in registers. They need AVX-512."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.codegen.maths import avx512
from conrod.codegen.maths.floats import ROUNDER, polynomial

_TERMS = 4


@dataclass(frozen=True)
class Pieces:
    """A function that dies away on `[0, end]`, as cubics. Piece `i` is centred on `i * width`, and the last is zero."""

    function: Callable[[float], float]
    width: float

    @property
    def end(self) -> float:
        return (avx512.TABLE_LENGTH - 1) * self.width

    def at(self, x: Expr) -> Expr:
        piece = lang.fma(x, 1 / self.width, ROUNDER)
        return polynomial(x, [avx512.look_up(table, piece) for table in self._tables])

    @cached_property
    def _tables(self) -> list[tuple[float, ...]]:
        rows = map(self._coefficients, range(avx512.TABLE_LENGTH - 1))
        return list(zip(*rows, [0.0] * _TERMS, strict=True))

    def _coefficients(self, piece: int) -> list[float]:
        """Interpolates at Chebyshev's nodes, which on so short a piece is within a few percent of minimax."""
        if piece == 0:  # Only its right half is used, and it should be exact at 0.
            nodes = [0.0, *((1 + node) / 4 * self.width for node in _chebyshev_nodes(_TERMS - 1))]
        else:
            nodes = [(piece + node / 2) * self.width for node in _chebyshev_nodes(_TERMS)]
        return _interpolate({x: self.function(x) for x in nodes})


def _chebyshev_nodes(count: int) -> list[float]:
    return sorted((math.cos(math.pi * (i + 0.5) / count) for i in range(count)), key=abs)


def _interpolate(points: dict[float, float]) -> list[float]:
    """Rounds the highest coefficient to float32, and fits the lower ones to what is left at all but the last point."""
    if not points:
        return []
    degree = len(points) - 1
    exact = math.fsum(y / math.prod(x - other for other in points if other != x) for x, y in points.items())
    highest = float(np.float32(exact))
    return [*_interpolate({x: points[x] - highest * x**degree for x in list(points)[:degree]}), highest]
