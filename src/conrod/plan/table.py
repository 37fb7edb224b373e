"""A plan as the runner reads it: a frame of words, and three small programs that fill the frame in."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from conrod.ir import Guard, Size, sizes
from conrod.plan.plan import Place, Plan, Step
from conrod.plan.records import MOST_TILES, Frame, Opcode, StepRecord

TINY_WORK = 500_000  # Operations plus bytes moved: some microseconds.

_FUNCTIONS = {"floordiv": Opcode.FLOORDIV, "min": Opcode.MIN, "max": Opcode.MAX, "broadcast": Opcode.BROADCAST}


@dataclass(frozen=True)
class Table:
    """Every integer field but those of `words` and the programs is a position in the frame."""

    words: array[int]  # A new frame.

    # The loader sets these and each step's kernel,
    frame: int  # The frame's own address.
    constants: tuple[int, ...]
    symbols: dict[str, int]
    # and this program works out the sizes. It stops at a guard that fails, or at a size that overflows.
    measure: array[int]
    guards: dict[int, Guard]  # By the number of the instruction.
    arena_bytes: int
    output_shapes: tuple[tuple[int, ...], ...]

    # Given the arena's address, this program fills in the steps,
    arena: int
    place: array[int]

    # and this one the arguments that change with each run. A port holds the address of a pointer to its data.
    ports: range  # The inputs, then the outputs.
    attach: array[int]


def step_record(number: int) -> int:
    return Frame.STEPS + number * StepRecord.WORDS


def tabulate(plan: Plan) -> Table:
    registers = _Registers(step_record(len(plan.steps)))
    (frame, arena), zero = registers.reserve(2), registers.size(0)
    ports = registers.reserve(len(plan.inputs) + len(plan.outputs))
    constants = registers.reserve(len(plan.constant_bytes))
    guards = {registers.require(guard.margin): guard for guard in plan.guards}

    starts: list[int] = []
    ends: list[int] = []
    for buffer in plan.buffers:
        starts.append(registers.greatest(ends[number] for number in buffer.below))
        ends.append(registers.apply(Opcode.ADD, starts[-1], registers.size(buffer.nbytes)))

    place, attach = array("q"), array("q")

    def locate(argument: int, where: Place) -> None:
        offset = registers.size(where.offset)
        if where.kind == "buffer":
            place.extend((Opcode.ADD, argument, arena, registers.apply(Opcode.ADD, starts[where.number], offset)))
        elif where.kind == "constant":
            place.extend((Opcode.ADD, argument, constants[where.number], offset))
        else:
            port = ports[where.number + (len(plan.inputs) if where.kind == "output" else 0)]
            attach.extend((Opcode.FOLLOW, argument, port, offset))

    for number, step in enumerate(plan.steps):
        record, arguments = step_record(number), registers.reserve(len(step.places) + len(step.sizes))
        registers.words[record + StepRecord.IS_TINY] = _is_tiny(step)
        registers.require(MOST_TILES - step.tiles)
        place.extend((Opcode.ADD, record + StepRecord.TILES, registers.size(step.tiles), zero))
        place.extend((Opcode.ADD, record + StepRecord.ARGUMENTS, frame, registers.size(8 * arguments.start)))
        place.extend((Opcode.ADD, record + StepRecord.CONTEXT, frame, registers.size(8 * Frame.CONTEXT)))
        for argument, where in zip(arguments, step.places, strict=False):
            locate(argument, where)
        for argument, size in zip(arguments[len(step.places) :], step.sizes, strict=True):
            place.extend((Opcode.ADD, argument, registers.size(size), zero))

    return Table(
        words=registers.words,
        frame=frame,
        constants=tuple(constants),
        symbols=registers.symbols,
        measure=registers.program,
        guards=guards,
        arena_bytes=registers.greatest(ends),
        output_shapes=tuple(tuple(map(registers.size, port.type.shape)) for port in plan.outputs),
        arena=arena,
        place=place,
        ports=ports,
        attach=attach,
    )


def _is_tiny(step: Step) -> bool:
    """A step that states no work may take any time."""
    flops, moved = step.flops, step.bytes_moved
    return step.tiles == 1 and isinstance(flops, int) and isinstance(moved, int) and 0 < flops + moved <= TINY_WORK


class _Registers:
    """Gives each size a word of the frame, and writes the program that works them out. Nothing is worked out twice."""

    def __init__(self, reserved: int) -> None:
        self.words = array("q", bytes(8 * reserved))
        self.program = array("q")
        self.symbols: dict[str, int] = {}
        self._sizes: dict[Size, int] = {}
        self._results: dict[tuple[int, int, int], int] = {}
        self._known: dict[int, int] = {}

    def reserve(self, count: int) -> range:
        self.words.extend([0] * count)
        return range(len(self.words) - count, len(self.words))

    def size(self, size: Size) -> int:
        if size not in self._sizes:
            self._sizes[size] = self._integer(size) if isinstance(size, int) else self._polynomial(size)
        return self._sizes[size]

    def require(self, margin: Size) -> int:
        """Returns the number of the instruction."""
        register = self.size(margin)
        self.program.extend((Opcode.REQUIRE, register, register, register))
        return len(self.program) // Opcode.WORDS - 1

    def greatest(self, registers: Iterable[int]) -> int:
        """Of sizes that are not negative."""
        registers = list(registers)
        known = self.size(max((self._known[each] for each in registers if each in self._known), default=0))
        return self._combine(Opcode.MAX, [known, *(each for each in registers if each not in self._known)])

    def apply(self, opcode: int, a: int, b: int) -> int:
        if opcode == Opcode.ADD and a in self._known and b in self._known:
            total = self._known[a] + self._known[b]
            if _fits(total):
                return self.size(total)
        if (opcode, a, b) not in self._results:
            (self._results[opcode, a, b],) = self.reserve(1)
            self.program.extend((opcode, self._results[opcode, a, b], a, b))
        return self._results[opcode, a, b]

    def _combine(self, opcode: int, registers: Iterable[int]) -> int:
        return reduce(lambda a, b: self.apply(opcode, a, b), registers)

    def _integer(self, value: int) -> int:
        if not _fits(value):  # Whatever needs it overflows.
            return self.apply(Opcode.MULTIPLY, self.size(2**62), self.size(4))
        (register,) = self.reserve(1)
        self.words[register] = self._known[register] = value
        return register

    def _polynomial(self, size: sizes.SizeExpr) -> int:
        def term(monomial: sizes.Monomial, factor: int) -> int:
            scale = [] if monomial and factor == 1 else [self.size(factor)]
            return self._combine(Opcode.MULTIPLY, [*map(self._atom, monomial), *scale])

        return self._combine(Opcode.ADD, [term(*each) for each in size.terms])

    def _atom(self, atom: sizes.Atom) -> int:
        if isinstance(atom, sizes.Apply):
            return self.apply(_FUNCTIONS[atom.function], self.size(atom.left), self.size(atom.right))
        if atom.name not in self.symbols:
            (self.symbols[atom.name],) = self.reserve(1)
        return self.symbols[atom.name]


def _fits(value: int) -> bool:
    return -(2**63) <= value < 2**63
