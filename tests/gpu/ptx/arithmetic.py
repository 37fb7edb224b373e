"""What PTX's scalar instructions compute, on arrays with an element for each thread."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
    **dict.fromkeys(("tf32", "f16x2", "bf16x2"), np.dtype("u4")),
}
WORD, PREDICATE = TYPES["u32"], TYPES["pred"]

_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_COMPARISONS = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


class Meaning(NamedTuple):
    function: object
    operand_types: tuple


@functools.cache
def meaning(opcode):
    """None for an instruction that is more than arithmetic."""
    name, *words = opcode.split(".")
    if name != "cvt" and opcode.endswith("16x2"):
        return _in_pairs(meaning(opcode.removesuffix("x2")))
    types = [word for word in words if word in TYPES]
    modifiers = [word for word in words if word not in TYPES and word not in ("rn", "ftz", "approx")]
    if not types:
        return None
    kind = TYPES[types[-1]]
    if name == "cvt":
        found = Meaning(_conversion(*types, *modifiers), (kind, kind))
    elif name == "setp":
        found = Meaning(_comparison(*modifiers), (kind, kind))
    elif (key := ".".join([name, *modifiers])) in _FUNCTIONS:
        special = {
            "selp": (kind, kind, PREDICATE),
            "mad.wide": (kind, kind, _doubled(kind)),
            **dict.fromkeys(("shl", "shr", "bfe"), (kind, WORD, WORD)),
        }
        found = Meaning(_FUNCTIONS[key], special.get(key, (kind,) * 4))
    else:
        return None
    if "ftz" not in words:
        return found
    return found._replace(function=lambda *operands: _flushed(found.function(*map(_flushed, operands))))


def _in_pairs(single):
    def function(*words):
        halves = (np.ascontiguousarray(x).view(single.operand_types[0]) for x in np.broadcast_arrays(*words))
        return single.function(*halves).view(WORD)

    return single and Meaning(function, (WORD,) * 3)


def _flushed(x):
    return x * (np.abs(x) >= 2.0**-126) if x.dtype == np.float32 else x  # It keeps a NaN, and a zero's sign.


def _doubled(kind):
    return np.dtype(f"{kind.kind}{2 * kind.itemsize}") if kind.kind in "iu" and kind.itemsize < 8 else np.dtype(object)


def _comparison(name):
    if name in _COMPARISONS:
        return _COMPARISONS[name]
    return lambda a, b: _COMPARISONS[name.removesuffix("u")](a, b) | _COMPARISONS["nan"](a, b)


def _conversion(to, source, rounding=None):
    kind = TYPES[to]
    if to == "tf32":
        assert rounding == "rna"
        return lambda x: np.where(np.isfinite(x), (x.view(WORD) + 0x1000) & 0xFFFFE000, x.view(WORD))
    if to.endswith("x2"):
        return lambda high, low: np.stack(np.broadcast_arrays(low, high), 1).astype(TYPES[to[:-2]]).view(WORD)[:, 0]
    if rounding is None:
        return lambda x: x.astype(kind)
    whole = _ROUNDINGS[rounding]
    if kind.kind not in "iu":
        return whole
    limits = np.iinfo(kind)
    for_nan = np.array(1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0, np.uint64).astype(kind)

    def saturated(x):
        x = whole(x.astype(np.float64))
        ends = [for_nan, kind.type(limits.min), kind.type(limits.max)]
        return np.select([x != x, x <= limits.min, x >= limits.max], ends, x.astype(kind))

    return saturated


def _sum_and_error(a, b):
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _fma(a, b, c):
    """In float64 the product's error comes from halves of the factors, so all but a near tie is rounded once."""
    if a.dtype != np.float64:
        return (a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(a.dtype)
    upper_a, upper_b = ((x.view(np.int64) & -(1 << 27)).view(np.float64) for x in (a, b))
    product, lower_a, lower_b = a * b, a - upper_a, b - upper_b
    lost = upper_a * upper_b - product + upper_a * lower_b + lower_a * upper_b + lower_a * lower_b
    total, error = _sum_and_error(product, c)
    return np.where(np.isfinite(lost + error) & (lost + error != 0), total + (error + lost), total)


def _wide_product(a, b):
    return a.astype(_doubled(a.dtype)) * b.astype(_doubled(a.dtype))


def _quotient(a, b):
    """Dividing an integer by zero gives anything."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _shift(function):
    """A distance beyond the width counts as the width, and NumPy does likewise."""
    return lambda x, distance: function(x, np.minimum(distance, 8 * x.itemsize).astype(x.dtype))


_shift_left, _shift_right = _shift(np.left_shift), _shift(np.right_shift)


def _extract_bits(x, first, count):
    spare = 8 * x.itemsize - count
    return _shift_right(_shift_left(_shift_right(x, first), spare), spare)


def _insert_bits(field, x, first, count):
    mask = (np.ones_like(x) << count) - 1 << first
    return x & ~mask | field << first & mask


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


def _permute(low, high, selectors):
    result = 0
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (_joined(low, high) >> 8 * (selector & 7) & 0xFF).astype(WORD)
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


def _funnel(is_left, limit):
    def shift(low, high, distance):
        both, distance = _joined(low, high), limit(distance)
        return (both << distance >> 32 if is_left else both >> distance).astype(WORD)

    return shift


def _count_bits(function):
    return lambda x: np.array([function(each, 8 * x.itemsize) for each in x.tolist()], WORD)


_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "mul": np.multiply,
    "mul.lo": np.multiply,
    "mul.wide": _wide_product,
    "mul.hi": lambda a, b: (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype),
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.wide": lambda a, b, c: _wide_product(a, b) + c,
    "fma": _fma,
    "div": _quotient,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "min": np.fmin,
    "max": np.fmax,
    "min.NaN": np.minimum,
    "max.NaN": np.maximum,
    "min.relu": lambda a, b: np.maximum(np.minimum(a, b), 0),
    "max.relu": lambda a, b: np.maximum(np.maximum(a, b), 0),
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "selp": lambda a, b, is_first: np.where(is_first, a, b),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "shf.l.wrap": _funnel(True, lambda distance: distance & 31),
    "shf.r.wrap": _funnel(False, lambda distance: distance & 31),
    "shf.l.clamp": _funnel(True, lambda distance: np.minimum(distance, 32)),
    "shf.r.clamp": _funnel(False, lambda distance: np.minimum(distance, 32)),
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "prmt": _permute,
    "popc": _count_bits(lambda x, _: x.bit_count()),
    "clz": _count_bits(lambda x, bits: bits - x.bit_length()),
    "cvta.global": np.copy,
    "cvta.to.global": np.copy,
}
