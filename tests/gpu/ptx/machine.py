"""Runs a kernel's PTX in NumPy, many threads in lockstep.

It checks every access for bounds and alignment, and local memory for races and for reads of what was never written.
An asynchronous copy lands only when it is waited for.
"""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tests.gpu.ptx import arithmetic, cooperation
from tests.gpu.ptx.arithmetic import PREDICATE, TYPES
from tests.gpu.ptx.memory import LocalMemory
from tests.gpu.ptx.reading import Kernel, Loop, Place

_THREADS_AT_ONCE = 8192
_UNWRITTEN = 0xA5A5A5A5A5A5A5A5  # What a register holds at first. LLVM copies such ones, so reading is no fault.
_ACCESS = re.compile(r"(ld|st)\.(param|global|const|shared)(?:\.nc)?(?:\.v(\d))?\.(\w+)")


class Shape(NamedTuple):
    groups: int
    threads: int
    local_bytes: int
    cluster: int


class Module:
    """A kernel, with its tables in memory."""

    def __init__(self, text, memory):
        self.kernel, self.memory = Kernel(text), memory
        self.tables = {name: memory.allocate(len(data)) for name, data in self.kernel.tables.items()}
        for name, data in self.kernel.tables.items():
            memory.view(self.tables[name], len(data))[:] = np.frombuffer(data, np.uint8)

    def unload(self):
        for address in self.tables.values():
            self.memory.free(address)

    def run(self, shape, arguments):
        at_once = max(_THREADS_AT_ONCE // shape.threads // shape.cluster, 1) * shape.cluster
        with np.errstate(all="ignore"):
            for first in range(0, shape.groups, at_once):
                Machine(self, shape._replace(groups=min(at_once, shape.groups - first)), first, arguments).run()


@functools.cache
def _constant(bits, dtype):
    return np.array([bits % 2**64], np.uint64).astype(_unsigned(dtype)).view(dtype)


def _unsigned(dtype):
    return dtype if dtype == PREDICATE else TYPES[f"u{8 * dtype.itemsize}"]


class Machine:
    """Some of a launch's groups. A register is an unsigned array with an element for each thread, or one for all."""

    def __init__(self, module, shape, first_group, arguments):
        self._kernel, self.memory, self.shape = module.kernel, module.memory, shape
        self.local = LocalMemory(shape.groups, shape.local_bytes)
        self.everyone = np.arange(shape.groups * shape.threads)
        self.group, thread = np.divmod(self.everyone, shape.threads)
        self.active, self._are_all_active = np.ones(len(self.everyone), bool), True
        self.is_early = self._kernel.awaits_earlier_kernels
        self._cooperation = cooperation.Instructions(self)
        self._arguments = dict(zip(self._kernel.parameters, arguments, strict=True))
        self._registers = {"%tid.x": thread.astype(np.uint32), "%ctaid.x": (self.group + first_group).astype(np.uint32)}
        self._registers |= {name: _constant(at, TYPES["u64"]) for name, at in module.tables.items()}
        self._registers["local_memory"] = _constant(0, TYPES["u64"])
        self._waiting = defaultdict(bool, {self._kernel.entry: self.active})

    def run(self):
        self._run(self._kernel.body)
        assert not self._waiting
        self._cooperation.check_all_has_ended()

    def require_together(self, count):
        """Runs of so many threads are active as one."""
        together = self.active.reshape(-1, min(count, self.shape.threads))
        assert (together.all(1) == together.any(1)).all(), f"only some of {count} threads reach this"

    def read(self, operand, dtype=None):
        """A wider register is cut to the type."""
        if isinstance(operand, int):
            return _constant(operand, dtype or TYPES["u32"])
        if isinstance(operand, Place):
            base = self.read(operand.base)
            return (base + _constant(operand.offset, base.dtype)).astype(np.int64)
        if (bits := self._registers.get(operand)) is None:
            bits = _constant(_UNWRITTEN, self._type_of(operand))
        return bits if dtype is None else bits.astype(_unsigned(dtype), copy=False).view(dtype)

    def read_for_all(self, operand, dtype=None):
        """With a row for each thread, and a column for each register."""
        columns = [self.read(each, dtype) for each in (operand if isinstance(operand, list) else [operand])]
        return np.stack([np.broadcast_to(each, self.everyone.shape) for each in columns], 1)

    def write(self, operand, value):
        """A wider register extends the sign of a signed type. A list of registers takes the columns."""
        if isinstance(operand, list):
            for name, column in zip(operand, np.ascontiguousarray(value.T), strict=True):
                self.write(name, column)
        elif operand != "_":
            bits = value if value.dtype.kind in "iub" else value.view(_unsigned(value.dtype))
            bits = bits.astype(self._type_of(operand), copy=False)
            is_whole = self._are_all_active or operand not in self._registers
            self._registers[operand] = bits if is_whole else np.where(self.active, bits, self._registers[operand])

    def _type_of(self, register):
        bits = self._kernel.register_bits[register.rstrip("0123456789")]
        return PREDICATE if bits == 1 else TYPES[f"u{bits}"]

    def _run(self, body):
        for part in body:
            if isinstance(part, Loop):
                while not part.blocks.isdisjoint(self._waiting):
                    self._run(part.body)
            elif part in self._waiting:
                self._run_block(part)

    def _run_block(self, block):
        self.active = left = self._waiting.pop(block)
        self._are_all_active = left.all()
        for opcode, operands in block.instructions:
            self._execute(opcode, operands)
        for predicate, is_negated, target in block.jumps:
            taking = left & (self.read(predicate) != is_negated) if predicate else left
            left = left & ~taking
            if target and taking.any():
                self._waiting[target] = self._waiting[target] | taking

    def _execute(self, opcode, operands):
        if meaning := arithmetic.meaning(opcode):
            self.write(operands[0], meaning.function(*map(self.read, operands[1:], meaning.operand_types)))
        elif access := _ACCESS.fullmatch(opcode):
            (self._load if access[1] == "ld" else self._store)(access[2], int(access[3] or 1), access[4], *operands)
        elif opcode.startswith("mov.") and operands[1] != "%clock":
            self._move(TYPES[opcode[4:]], *operands)
        else:
            self._cooperation.execute(opcode, operands)

    def _move(self, dtype, to, source):
        """A list packs or unpacks, with the lowest bits first."""
        if isinstance(source, list):
            parts = self.read_for_all(source, TYPES[f"u{8 * dtype.itemsize // len(source)}"])
            self.write(to, parts.view(dtype)[:, 0])
        elif isinstance(to, list):
            self.write(to, self.read_for_all(source, dtype).view(f"u{dtype.itemsize // len(to)}"))
        else:
            self.write(to, self.read(source, dtype))

    def _addresses(self, place, nbytes):
        addresses = np.broadcast_to(self.read(place), self.everyone.shape)[self.active]
        assert not (addresses % nbytes).any(), "an access is misaligned"
        return addresses

    def _load(self, space, lanes, kind, to, place):
        dtype = TYPES[kind]
        if space == "param":
            return self.write(to, _constant(self._arguments[place.base] >> 8 * place.offset, dtype))
        addresses = self._addresses(place, nbytes := lanes * dtype.itemsize)
        if space == "shared":
            places = self.local.places(self.group[self.active], addresses, nbytes)
            data = self.local.read(places, self.everyone[self.active])
        else:
            data = self.memory.read(addresses, nbytes, is_early=self.is_early)
        values = np.zeros((len(self.everyone), lanes), dtype)
        values[self.active] = data.view(dtype)
        self.write(to if isinstance(to, list) else [to], values)

    def _store(self, space, lanes, kind, place, source):
        data = self.read_for_all(source, TYPES[kind])[self.active].view(np.uint8)
        addresses = self._addresses(place, lanes * TYPES[kind].itemsize)
        if space == "shared":
            places = self.local.places(self.group[self.active], addresses, data.shape[1])
            self.local.write(places, self.everyone[self.active], data)
        else:
            assert space == "global"
            self.memory.write(addresses, data, is_early=self.is_early)
