"""Checks what a caller passes, and brings it into one hashable spelling."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from conrod.errors import InputError
from conrod.ir import Array, Shape, Value
from conrod.ops import Window
from conrod.runtime.arguments import as_array, format_shape

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]]

_LARGEST_NUMBER = 2**31 - 1
_REALS = (float, np.integer, np.floating)
_T = TypeVar("_T", bound=str)


def array(name: str, value: object, least_rank: int = 0) -> Array:
    result = as_array(name, value)
    if result.ndim < least_rank:
        raise InputError(f"{name} must have rank {least_rank} or more, but has shape {format_shape(result.shape)}")
    return result


def integer(name: str, value: Any, least: int, most: int = _LARGEST_NUMBER) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, but it is {value!r}")
    return int(value)


def real(name: str, value: Any, least: float = -math.inf) -> float:
    is_finite = abs(value) < 2**1023 if isinstance(value, int) else isinstance(value, _REALS) and np.isfinite(value)
    if isinstance(value, bool) or not is_finite or value < least:
        raise InputError(f"{name} must be a finite number{' that is not negative' * (least == 0)}, but it is {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but it is {value!r}")
    return bool(value)


def constants(constant_weights: Any, *names: str) -> tuple[str, ...]:
    return names if flag("constant_weights", constant_weights) else ()


def choice(name: str, value: _T, choices: Collection[str]) -> _T:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}")
    return value


def axis(value: Any, rank: int) -> int:
    return integer("axis", value, -rank, rank - 1) % rank


def per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, each, least) for each in _spread(name, value, rank))


def shape(name: str, value: Any, rank: int) -> tuple[int, ...]:
    if not _is_sequence(value):
        raise InputError(f"{name} must be a tuple of {rank} sizes, but it is {value!r}")
    return per_axis(name, value, rank, 0)


def window(size: tuple[int, ...], stride: PerAxis, padding: Padding, dilation: PerAxis) -> Window:
    rank = len(size)
    if 0 in size:
        raise InputError(f"a filter cannot have the size {format_shape(size)}")
    before, after = zip(*(per_axis("padding", each, 2, 0) for each in _spread("padding", padding, rank)), strict=True)
    return Window(size, per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1), before, after)


def require_shape(name: str, value: Value, wanted: Shape) -> None:
    if value.shape != wanted:
        raise InputError(f"{name} must have shape {format_shape(wanted)}, but has shape {format_shape(value.shape)}")


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _spread(name: str, value: Any, count: int) -> Sequence[Any]:
    """One item stands for all."""
    items = list(value) if _is_sequence(value) else [value] * count
    if len(items) != count:
        raise InputError(f"{name} must have {count} items, but it is {value!r}")
    return items
