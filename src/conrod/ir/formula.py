"""Scalar expressions: what a pointwise operator computes for each element."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import ClassVar, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from conrod.ir.types import DType

Number: TypeAlias = int | float
T = TypeVar("T")


class Formula:
    """A node of an expression DAG. Nodes are interned, so equal formulas are the same object.

    `primitive` is "operand" (`value` is its position), "literal", or a name from `ops.scalars`.
    """

    __match_args__ = ("primitive", "args")
    _interned: ClassVar[WeakValueDictionary[Hashable, Formula]] = WeakValueDictionary()
    _lock: ClassVar = threading.Lock()

    primitive: str
    dtype: DType
    args: tuple[Formula, ...]
    value: Number

    def __new__(cls, primitive: str, dtype: DType, args: tuple[Formula, ...] = (), value: Number = 0) -> Formula:
        key = (primitive, dtype, args, repr(value))  # The text tells -0.0 from 0.0, and makes NaN equal itself.
        with cls._lock:
            formula = cls._interned.get(key)
            if formula is None:
                formula = cls._interned[key] = super().__new__(cls)
                formula.primitive, formula.dtype, formula.args, formula.value = primitive, dtype, args, value
        return formula

    @staticmethod
    def operand(position: int, dtype: DType) -> Formula:
        return Formula("operand", dtype, value=position)

    @staticmethod
    def literal(value: Number, dtype: DType) -> Formula:
        """The value of `dtype` nearest to `value`."""
        with np.errstate(all="ignore"):
            rounded = np.asarray(value).astype(dtype.numpy)
        return Formula("literal", dtype, value=float(rounded) if dtype.is_float else int(rounded))

    def walk(self) -> list[Formula]:
        """Every distinct node once, each after its arguments."""
        order: dict[Formula, None] = {}

        def visit(node: Formula) -> None:
            if node not in order:
                for arg in node.args:
                    visit(arg)
                order[node] = None

        visit(self)
        return list(order)

    def fold(self, step: Callable[[Formula, Sequence[T]], T]) -> T:
        """Evaluates bottom-up: `step` gets each distinct node with its arguments' results."""
        results: dict[Formula, T] = {}
        for node in self.walk():
            results[node] = step(node, [results[arg] for arg in node.args])
        return results[self]

    def substitute(self, operands: Sequence[Formula]) -> Formula:
        """This formula with operand `i` replaced by `operands[i]`."""

        def step(node: Formula, args: Sequence[Formula]) -> Formula:
            if node.primitive == "operand":
                return operands[int(node.value)]
            return Formula(node.primitive, node.dtype, tuple(args), node.value)

        return self.fold(step)

    @cached_property
    def operations(self) -> int:
        return sum(1 for node in self.walk() if node.args)

    def __repr__(self) -> str:
        uses = [arg for node in self.walk() for arg in node.args]
        shared: list[str] = []

        def step(node: Formula, args: Sequence[str]) -> str:
            if not node.args:
                return f"${node.value}" if node.primitive == "operand" else f"{node.value:.9g}"
            text = f"{node.dtype if node.primitive == 'cast' else node.primitive}({', '.join(args)})"
            if uses.count(node) < 2:
                return text
            shared.append(f"t{len(shared)} = {text}; ")
            return f"t{len(shared) - 1}"

        result = self.fold(step)
        return "".join(shared) + result
