"""The types that processors store but do not compute in: small floats and 4-bit integers.

No conversion here does arithmetic on a float32 denormal, so all are exact while denormals are flushed.
"""

from __future__ import annotations

from dataclasses import dataclass

from conrod.codegen import lang
from conrod.codegen.lang import Expr
from conrod.ir import DType

_FRACTION_BITS, _BIAS, _INFINITY, _NAN = 23, 127, 0x7F80_0000, 0x7FC0_0000  # Of float32.


@dataclass(frozen=True)
class _Format:
    """A float with fewer exponent bits than float32. Its codes are here without their sign."""

    bits: int
    fraction_bits: int
    has_infinity: bool = True

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def dropped_bits(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def nan(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def overflow(self) -> int:
        """The first code that is not finite."""
        return self.nan >> self.fraction_bits << self.fraction_bits if self.has_infinity else self.nan

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    def decode(self, stored: Expr) -> Expr:
        signed = stored.cast(DType.int32)
        code = signed & self.nan
        normal = (code << self.dropped_bits) + (_BIAS - self.bias << _FRACTION_BITS)
        denormal = (code.cast(DType.float32) * self.least).bitcast(DType.int32)
        bits = lang.select(code < 1 << self.fraction_bits, denormal, normal)
        bits = lang.select(code >= self.overflow, normal | _INFINITY, bits)
        return (bits | (signed ^ code) << 32 - self.bits).bitcast(DType.float32)

    def encode(self, x: Expr) -> Expr:
        size = lang.fabs(x)
        normal = _shift_to_even(size.bitcast(DType.int32) - (_BIAS - self.bias << _FRACTION_BITS), self.dropped_bits)
        aligned = size + self.least * 2**_FRACTION_BITS  # Its last place is worth the least denormal.
        denormal = aligned.bitcast(DType.int32) & self.nan
        is_denormal = size < self.least * 2**self.fraction_bits
        code = lang.select(is_denormal, denormal, lang.minimum(normal, self.overflow))
        sign = x.bitcast(DType.int32) >> 32 - self.bits & self.nan + 1
        return lang.select(x.ne(x), self.nan, code) | sign


_FORMATS = {
    DType.float16: _Format(16, 10),
    DType.float8_e5m2: _Format(8, 2),
    DType.float8_e4m3fn: _Format(8, 3, has_infinity=False),
}

WORKING_TYPES = {
    **dict.fromkeys((*_FORMATS, DType.bfloat16), DType.float32),
    DType.int4: DType.int8,
    DType.uint4: DType.uint8,
}


def storage_type(dtype: DType) -> DType:
    return DType.uint16 if dtype.itemsize == 2 else DType.uint8


def widen(stored: Expr, dtype: DType) -> Expr:
    if dtype.is_integer:
        return stored.cast(DType.int8) << 4 >> 4 if dtype.is_signed else stored & 15
    if dtype == DType.bfloat16:
        return (stored.cast(DType.uint32) << 16).bitcast(DType.float32)
    if dtype == DType.float16 and _converts_float16():
        return stored.bitcast(dtype).cast(DType.float32)
    return _FORMATS[dtype].decode(stored)


def narrow(value: Expr, dtype: DType) -> Expr:
    """Integers wrap. Floats round to the nearest, and overflow to infinity or, if the type has none, to NaN."""
    if dtype.is_integer:
        code = value & 15
    elif dtype == DType.bfloat16:
        code = lang.select(value.ne(value), _NAN >> 16, _shift_to_even(value.bitcast(DType.uint32), 16))
    elif dtype == DType.float16 and _converts_float16():
        code = value.cast(dtype).bitcast(DType.uint16)
    else:
        code = _FORMATS[dtype].encode(value)
    return code.cast(storage_type(dtype))


def round_to_odd(x: Expr) -> Expr:
    """A float64 as a float32 that then rounds to a narrower float as the float64 itself would."""
    bits, dropped = x.bitcast(DType.int64), (1 << 52 - _FRACTION_BITS) - 1
    sticky = (bits & dropped) + dropped  # Carries into the last bit kept, if any dropped bit is set.
    return ((bits | sticky) & ~dropped).bitcast(DType.float64).cast(DType.float32)


def _shift_to_even(bits: Expr, count: int) -> Expr:
    return bits + (bits >> count & 1) + ((1 << count - 1) - 1) >> count


def _converts_float16() -> bool:
    """Elsewhere LLVM would call the compiler's own library, which a process need not have."""
    cpu = lang.target()
    return cpu.arch == "aarch64" or "+f16c" in cpu.llvm_features.split(",")
