"""The kernels that weigh the samples around a position."""

from __future__ import annotations

import math
from dataclasses import dataclass

from conrod.ir import Formula, Value
from conrod.ops import Builder
from conrod.ops.scalars import call


@dataclass(frozen=True)
class Kernel:
    """A triangle, or Keys' cubic with this `coefficient`. A `squeeze` below 1 widens it."""

    cubic: bool = False
    coefficient: float = -0.75
    squeeze: float = 1.0

    @property
    def taps(self) -> range:
        """The samples that can have a weight, counted from the last one at or before the position."""
        reach = math.ceil((2 if self.cubic else 1) / self.squeeze)
        return range(1 - reach, 1 + reach)

    def weight(self, build: Builder, tap: int, fraction: Value) -> Value:
        """The weight of a tap, for a position that lies `fraction` past tap 0."""
        return build.pointwise(
            lambda x: self._at(call("mul", call("abs", call("sub", x, tap)), self.squeeze)), fraction
        )

    def _at(self, distance: Formula) -> Formula:
        if not self.cubic:
            return call("max", call("sub", 1, distance), 0)
        a = self.coefficient
        near, far = _polynomial(distance, a + 2, -a - 3, 0, 1), _polynomial(distance, a, -5 * a, 8 * a, -4 * a)
        return call("select", call("le", 2, distance), 0, call("select", call("le", distance, 1), near, far))


def clamped(build: Builder, index: Value, last: Value) -> Value:
    return build.pointwise(lambda index, last: call("min", call("max", index, 0), last), index, last)


def is_inside(build: Builder, index: Value, last: Value) -> Value:
    return build.pointwise(lambda index, last: call("and", call("le", 0, index), call("le", index, last)), index, last)


def _polynomial(x: Formula, leading: float, *coefficients: float) -> Formula:
    result = Formula.literal(leading, x.dtype)
    for coefficient in coefficients:
        result = call("add", call("mul", result, x), coefficient)
    return result
