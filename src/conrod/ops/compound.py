"""Operators that are no kernel. Each has any number of results, and is run by a machine that keeps the run's sizes.

A compound operator may *define* symbols: sizes that are known only once it has run.
"""

from __future__ import annotations

import hashlib
import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from conrod.errors import InputError, UnsupportedError
from conrod.ir import Array, Bindings, Graph, Guard, Guards, Node, Op, Shape, TensorType, TupleType, Value, sizes
from conrod.ir.containers import OpaqueType, is_native
from conrod.ir.sizes import Symbol

# Sizes that are read from data stop here. It means "to the end", and the sum of a few still fits a word.
FARTHEST = 1 << 60

Answers = tuple[str, ...]
"""What a graph was specialised on: the bytes of each value that it expects, in hexadecimal."""

AS_GUESSED = ""  # The answer to a question that the import guessed right.


class Machine(Protocol):
    """One run, in the interpreter or in the staged executor."""

    bindings: dict[str, int]
    entropy: tuple[int, int]  # The model's seed, and the number of this run.

    def call(self, body: Any, arguments: Sequence[Any]) -> list[Any]: ...


class Remote(ABC):
    """A tensor that may be on a device. Branches and loops hand it on, and fetch it only to look inside."""

    shape: tuple[int, ...]
    nbytes: int

    @abstractmethod
    def in_main_memory(self) -> Array: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.in_main_memory(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.in_main_memory())

    def __int__(self) -> int:
        return int(self.in_main_memory())


class Surprise(Exception):
    """The graph was made for other values. Those before `number` were as expected."""

    def __init__(self, number: int, answer: str) -> None:
        super().__init__(f"the graph is not specialised on the value of its guard {number}")
        self.number, self.answer = number, answer

    def corrected(self, answers: Answers, settled: int) -> Answers:
        """The answers that are now certain. This run has already found the first `settled`."""
        if self.number < settled:
            raise UnsupportedError("a value that decides a rank or an attribute does not come out the same twice")
        return (*answers[: self.number], *[AS_GUESSED] * (self.number - len(answers)), self.answer)


@dataclass(frozen=True, kw_only=True)
class Compound(Op):
    results: tuple[TensorType, ...] = field(default=(), repr=False)
    defines: tuple[Symbol, ...] = ()

    @abstractmethod
    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        """The results. Every symbol in `defines` is bound afterwards."""

    @property
    def is_native(self) -> bool:
        """Whether it can be steps of a plan."""
        return False

    @property
    def host_name(self) -> str | None:
        """Its name among a model's host ops, unless it only steers the run."""
        return None

    @property
    def has_effect(self) -> bool:
        return bool(self.defines)

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        return TupleType(self.results)

    def reference(self, inputs: Sequence[Array]) -> Array:
        raise AssertionError(f"{self.name} needs a machine")

    def bind(self, bindings: Bindings) -> Self:
        return self

    def conformed(self, values: Sequence[Any], bindings: dict[str, int]) -> list[Any]:
        """Values as the results, which binds their new sizes. Kernels trust these types, so each is checked."""
        name = self.host_name or self.name
        if len(values) != len(self.results):
            raise InputError(f"{name} gave {len(values)} results, and not {len(self.results)}")
        arrays = list(values)
        for position, kind in enumerate(self.results):
            if isinstance(kind, OpaqueType):
                continue
            if not isinstance(array := values[position], Remote):
                array = arrays[position] = np.require(array, kind.dtype.numpy, ("C", "A", "E"))
            fits = len(array.shape) == kind.rank
            for size, actual in zip(kind.shape, array.shape, strict=False):
                if not isinstance(size, int) and (symbol := sizes.as_atom(size)) in self.defines:
                    bindings[str(symbol)] = min(actual, size.bounds[1])
                fits = fits and sizes.evaluate(size, bindings) == actual
            if not fits:
                raise InputError(f"{name} gave a result of shape {list(array.shape)}, which is not {kind}")
        return arrays


@dataclass(frozen=True)
class Result(Op):
    """One of a compound operator's results."""

    position: int

    def infer(self, inputs: Sequence[TensorType], guards: Guards) -> TensorType:
        (whole,) = inputs
        assert isinstance(whole, TupleType)
        return whole.parts[self.position]

    def reference(self, inputs: Sequence[Any]) -> Any:
        return inputs[0][self.position]


@dataclass(frozen=True, kw_only=True)
class ReadSizes(Compound):
    """Defines a symbol for each element of an integer tensor."""

    what: str

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        for symbol, element in zip(self.defines, inputs[0].ravel().tolist(), strict=True):
            size = machine.bindings[symbol.name] = min(max(int(element), -FARTHEST), FARTHEST)
            if not symbol.lower <= size <= symbol.upper:
                raise InputError(f"{self.what} must be from {symbol.lower} to {symbol.upper}, not {element}")
        return ()


@dataclass(frozen=True, kw_only=True)
class WriteSizes(Compound):
    """`Sizes`, for a reader on the host."""

    elements: Shape

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        (kind,), elements = self.results, sizes.evaluate_shape(self.elements, machine.bindings)
        return [np.array(elements, np.int64).astype(kind.dtype.numpy, copy=False).reshape(sizes.static(kind.shape))]


@dataclass(frozen=True, kw_only=True)
class Expect(Compound):
    """A value guard: all later nodes, and all but the first `guards` guards, assume that its input holds `answer`.

    One without an answer ends a graph that was cut short.
    """

    number: int
    answer: str | None
    guards: int
    what: str

    @property
    def has_effect(self) -> bool:
        return True

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        if (found := inputs[0].tobytes().hex()) != self.answer:
            raise Surprise(self.number, found)
        return ()


@dataclass(frozen=True, kw_only=True)
class Require(Compound):
    """Checks the guards that no plan is at hand to check."""

    guards: tuple[Guard, ...]

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        for guard in self.guards:
            guard.check(machine.bindings)
        return ()


@dataclass(frozen=True, kw_only=True)
class RandomKey(Compound):
    """A uint64 that differs by seed, run and `stream`. The seed is the model's, unless it has one of its own."""

    stream: int
    seed: float | None

    def run(self, inputs: Sequence[Any], machine: Machine) -> Sequence[Any]:
        seed, run = machine.entropy
        text = f"{seed if self.seed is None else self.seed} {run} {self.stream}"
        return [np.array(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()), np.uint64)]


class GuardQueue:
    """A graph's guards. Each is due once its sizes are defined, and the value guards that it assumes have held."""

    def __init__(self, graph: Graph) -> None:
        compounds = [node.op for node in graph.nodes if isinstance(node.op, Compound)]
        undefined = {symbol for op in compounds for symbol in op.defines}
        self._ends = [len(graph.guards), *(op.guards for op in reversed(compounds) if isinstance(op, Expect))]
        self._guards = list(graph.guards)
        self._symbols = [sizes.symbols_in(guard) for guard in self._guards]
        self._awaited = [used & undefined for used in self._symbols]
        self._ready = [number for number, awaited in enumerate(self._awaited) if not awaited]  # A heap.
        self._waiters: defaultdict[Symbol, list[int]] = defaultdict(list)
        for number, awaited in enumerate(self._awaited):
            for symbol in awaited:
                self._waiters[symbol].append(number)
        # Each is filed under the symbol that it waited for longest, which is seldom one that many share.
        self._last_awaited: dict[int, Symbol] = {}
        self._taken: defaultdict[Symbol | None, list[int]] = defaultdict(list)

    def passed(self, op: Compound) -> None:
        for symbol in op.defines:
            for number in self._waiters.pop(symbol, ()):
                self._awaited[number].remove(symbol)
                if not self._awaited[number]:
                    self._last_awaited[number] = symbol
                    heapq.heappush(self._ready, number)
        if isinstance(op, Expect):
            self._ends.pop()

    def take_due(self) -> list[Guard]:
        due = []
        while self._ready and self._ready[0] < self._ends[-1]:
            due.append(self._guards[number := heapq.heappop(self._ready)])
            self._taken[self._last_awaited.get(number)].append(number)
        return due

    def taken_about(self, symbols: set[Symbol]) -> list[Guard]:
        """Those taken so far that speak of no other symbols."""
        numbers = sorted(number for key in (None, *symbols) for number in self._taken.get(key, ()))
        return [self._guards[number] for number in numbers if self._symbols[number] <= symbols]


def needs_host(node: Node) -> bool:
    """Whether it can be no part of a plan. A `Result` goes wherever its operator does."""
    if isinstance(node.op, Compound):
        return not node.op.is_native
    values = (*node.inputs, node.output)
    return not isinstance(node.op, Result) and not all(is_native(value.type) for value in values)


def results_of(node: Node) -> list[Value | None]:
    """`None` stands for one that nothing reads."""
    if not isinstance(node.op, Compound):
        return [node.output]
    read = {user.op.position: user.output for user in node.output.users if isinstance(user.op, Result)}
    return [read.get(position) for position in range(len(node.op.results))]
