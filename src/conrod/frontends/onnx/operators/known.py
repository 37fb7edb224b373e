"""Reads the inputs that must be known before a run, because a shape or an attribute follows from them."""

from __future__ import annotations

from collections.abc import Iterable

from conrod.errors import ModelError, UnsupportedError
from conrod.frontends.onnx.call import Call
from conrod.ir import Array, Number, Shape, Size, Value, sizes
from conrod.ops.folding import LARGEST_SIZE_TENSOR, size_array

_LONGEST_LIST = 1 << 16


def known_array(value: Value, what: str) -> Array:
    if value.data is None:
        raise _unknown(value, what)
    return value.data


def known_number(value: Value, what: str) -> Number:
    array = known_array(value, what)
    if array.size != 1:
        raise ModelError(f"{what} must be one number, not {value.type}")
    return float(array.item()) if value.dtype.is_float else int(array.item())


def known_sizes(value: Value, what: str) -> Shape:
    """The elements of an integer tensor that is constant, or follows from the sizes of the inputs."""
    if value.data is not None and (value.dtype.is_float or value.data.size > _LONGEST_LIST):
        raise ModelError(f"{what} must be a short list of integers, not {value.type}")
    if value.data is not None and value.data.size > LARGEST_SIZE_TENSOR:
        return tuple(map(int, value.data.flat))
    if (array := size_array(value)) is None:
        raise _unknown(value, what)
    return tuple(array.flat)


def known_size(value: Value, what: str) -> Size:
    elements = known_sizes(value, what)
    if len(elements) != 1:
        raise ModelError(f"{what} must be one integer, not {value.type}")
    return elements[0]


def known_integers(value: Value, what: str) -> tuple[int, ...]:
    return fixed(known_sizes(value, what), what)


def fixed(shape: Iterable[Size], what: str) -> tuple[int, ...]:
    shape = tuple(shape)
    if not sizes.is_static(shape):
        raise UnsupportedError(f"{what} cannot depend on a free size, as {list(shape)} does; fix the input shapes")
    return sizes.static(shape)


def listed(node: Call, name: str, value: Value | None) -> tuple[int, ...] | None:
    """An optional list that older opsets give as an attribute, and newer ones as an input."""
    if value is not None:
        return known_integers(value, f"the {name}")
    return node.integers(name) if node.has(name) else None


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    counted = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(counted)) < len(counted):
        raise ModelError(f"an axis is repeated in {list(counted)}")
    return counted


def _unknown(value: Value, what: str) -> UnsupportedError:
    cause = "depends on runtime data" if _reads_an_input(value) else "depends on free sizes; fix the input shapes"
    return UnsupportedError(f"{what} must be known before a run, but the tensor {value.name!r} {cause}")


def _reads_an_input(value: Value) -> bool:
    seen, pending = {value}, [value]
    while pending:
        each = pending.pop()
        if each.data is None and each.producer is None:
            return True
        pending += set(each.operands) - seen
        seen.update(each.operands)
    return False
