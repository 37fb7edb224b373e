"""MIOpenDriver's flags for convolutions, with its names and defaults. Every flag takes a value."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from conrod.errors import InputError, UnsupportedError


class Flag(NamedTuple):
    short: str
    default: str


def _by_axis(stem: str, shorts: str, default: str) -> dict[str, Flag]:
    return {f"{stem}_{axis}": Flag(short, default) for axis, short in zip("dhw", shorts, strict=True)}


# They ask for files, or for formats that only AMD's processors have, so only their defaults are accepted.
_UNSUPPORTED = {
    "pad_val": Flag("r", "0"),
    "tensor_vect": Flag("Z", "0"),
    "vector_length": Flag("L", "1"),
    "dump_output": Flag("o", "0"),
    "in_data": Flag("d", ""),
    "weights": Flag("e", ""),
    "in_bias": Flag("a", ""),
    "dout_data": Flag("D", ""),
    "in_cast_type": Flag("U", "-1"),
    "out_cast_type": Flag("T", "-1"),
    "wei_cast_type": Flag("R", "-1"),
}
_IGNORED = {"verification_cache": Flag("C", ""), "gpualloc": Flag("G", "0")}

FLAGS = {
    "spatial_dim": Flag("_", "2"),
    "mode": Flag("m", "conv"),
    "batchsize": Flag("n", "100"),
    "in_channels": Flag("c", "3"),
    "out_channels": Flag("k", "32"),
    "group_count": Flag("g", "1"),
    **_by_axis("in", "!HW", "32"),
    **_by_axis("fil", "@yx", "3"),
    **_by_axis("pad", "$pq", "0"),
    **_by_axis("conv_stride", "#uv", "1"),
    **_by_axis("dilation", "^lj", "1"),
    **_by_axis("trans_output_pad", "%YX", "0"),
    "pad_mode": Flag("z", "default"),
    "in_layout": Flag("I", ""),
    "fil_layout": Flag("f", ""),
    "out_layout": Flag("O", ""),
    "bias": Flag("b", "0"),
    "forw": Flag("F", "0"),
    "verify": Flag("V", "1"),
    "time": Flag("t", "1"),  # The one default that is not MIOpenDriver's.
    "iter": Flag("i", "10"),
    "wall": Flag("w", "0"),
    "search": Flag("s", "0"),
    "solution": Flag("S", "-1"),
    "printconv": Flag("P", "1"),
    **_IGNORED,
    **_UNSUPPORTED,
}
_SPELLINGS = {spelling: name for name, flag in FLAGS.items() for spelling in (f"--{name}", f"-{flag.short}")}
_LARGEST_NUMBER = 2**31 - 1


class Flags:
    """The values on one command line. Of a flag that is given twice, the last counts."""

    def __init__(self, words: Sequence[str]) -> None:
        self._values = {name: flag.default for name, flag in FLAGS.items()}
        for position in range(0, len(words), 2):
            spelling, *value = words[position : position + 2]
            if spelling not in _SPELLINGS:
                raise InputError(f"{spelling!r} is not one of MIOpenDriver's flags for convolutions")
            if not value:
                raise InputError(f"{spelling} needs a value")
            self._values[_SPELLINGS[spelling]] = value[0]
        for name, flag in _UNSUPPORTED.items():
            if self._values[name] != flag.default:
                raise UnsupportedError(f"{_label(name)} is not supported")

    def text(self, name: str) -> str:
        return self._values[name]

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """A flag without a default takes the first choice."""
        if (value := self._values[name] or choices[0]) not in choices:
            raise InputError(f"{_label(name)} must be {' or '.join(choices)}, but it is {value!r}")
        return value

    def number(self, name: str, least: int, most: int = _LARGEST_NUMBER) -> int:
        value = self._values[name]
        if not re.fullmatch(r"[-+]?[0-9]{1,18}", value) or not least <= int(value) <= most:
            raise InputError(f"{_label(name)} must be a whole number from {least} to {most}, but it is {value!r}")
        return int(value)

    def switch(self, name: str) -> bool:
        return self.number(name, 0) != 0

    def by_axis(self, stem: str, rank: int, least: int) -> tuple[int, ...]:
        """Only these axes are read: lines for two dimensions often carry a depth stride of 0."""
        return tuple(self.number(name, least) for name in axis_names(stem, rank))


def axis_names(stem: str, rank: int) -> list[str]:
    return [f"{stem}_{axis}" for axis in "dhw"[-rank:]]


def spell(values: Mapping[str, object]) -> str:
    """The flags that differ from their defaults, as words that no shell would change."""
    return " ".join(
        f"{f'-{flag.short}' if flag.short.isalpha() else f'--{name}'} {values[name]}"
        for name, flag in FLAGS.items()
        if name in values and str(values[name]) != flag.default
    )


def _label(name: str) -> str:
    return f"--{name} (-{FLAGS[name].short})"
