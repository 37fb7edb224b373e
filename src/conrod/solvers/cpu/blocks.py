"""Moves a block of a matrix between memory and vectors that run along its rows, however the matrix lies."""

from __future__ import annotations

from collections.abc import Sequence

from conrod.codegen import formulas, lang
from conrod.codegen.lang import Expr
from conrod.solvers.kernel import Tensor

MOST_INTERLEAVED = 6  # Sorting out n interleaved rows takes n - 1 shuffles for each.


def load_block(matrix: Tensor, height: int, lanes: int) -> list[Expr]:
    """The first `lanes` elements of each of the first `height` rows."""
    if _is_interleaved(matrix, height):
        stored = [(matrix.base + part * lanes).load(lanes) for part in range(height)]
        rows = [_picked(stored, range(row, height * lanes, height)) for row in range(height)]
    elif _is_transposed(matrix, height, lanes):
        rows = lang.transpose([(matrix.base + matrix.stride(1) * column).load(lanes) for column in range(lanes)])
    else:
        return [matrix.at(row).load(0, lanes) for row in range(height)]
    return [formulas.from_storage(row, matrix.dtype) for row in rows]


def store_block(matrix: Tensor, rows: Sequence[Expr]) -> None:
    height, lanes = len(rows), rows[0].lanes
    if not _is_interleaved(matrix, height):
        for row, vector in enumerate(rows):
            matrix.at(row).store(0, vector)
        return
    stored = [formulas.to_storage(row, matrix.dtype) for row in rows]
    for first in range(0, height * lanes, lanes):
        picks = [place % height * lanes + place // height for place in range(first, first + lanes)]
        (matrix.base + first).store(_picked(stored, picks))


def _is_interleaved(matrix: Tensor, height: int) -> bool:
    """Whether whole columns follow each other without a gap, as the pixels of a colour image do."""
    return matrix.layout.strides == (1, height) and height <= MOST_INTERLEAVED


def _is_transposed(matrix: Tensor, height: int, lanes: int) -> bool:
    return matrix.layout.strides[0] == 1 and matrix.layout.strides[1] not in (0, 1) and height == lanes


def _picked(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """A vector of lanes that are numbered through all of `vectors`."""
    lanes, result = len(picks), vectors[0]
    places = [pick % lanes for pick in picks]
    for number, vector in enumerate(vectors[1:], 1):
        merged = [lanes + pick % lanes if pick // lanes == number else places[i] for i, pick in enumerate(picks)]
        result, places = lang.shuffle(result, vector, merged), list(range(lanes))
    return result
