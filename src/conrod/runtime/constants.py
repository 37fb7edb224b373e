"""Constants laid end to end, each on an aligned address."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from conrod import system
from conrod.ir import Array
from conrod.plan.plan import ALIGNMENT


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def is_in_place(constant: Array) -> bool:
    """Whether kernels can read it where it lies."""
    return not constant.size or (constant.flags.c_contiguous and address_of(constant) % ALIGNMENT == 0)


def chunks(constants: Iterable[Array]) -> Iterator[Array]:
    """The constants, and the padding after each."""
    for constant in constants:
        yield constant
        yield np.zeros(-constant.nbytes % ALIGNMENT, np.uint8)


def split(memory: memoryview, lengths: Sequence[int]) -> list[Array]:
    """The bytes of each constant, in memory that holds their `chunks`. They keep that memory alive."""
    whole = np.frombuffer(memory, np.uint8)
    return [whole[start : start + length] for start, length in zip(_starts(lengths), lengths, strict=False)]


def copy_into_place(constants: Sequence[Array]) -> list[Array]:
    lengths = [constant.nbytes for constant in constants]
    total = _starts(lengths)[-1]
    copies = split(system.allocate_pages(total, huge=total >= system.HUGE_PAGE_BYTES).view, lengths)
    for copy, constant in zip(copies, constants, strict=True):
        copy.view(constant.dtype).reshape(constant.shape)[...] = constant
    return copies


def _starts(lengths: Iterable[int]) -> list[int]:
    return list(accumulate((length + -length % ALIGNMENT for length in lengths), initial=0))
