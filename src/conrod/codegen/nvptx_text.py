"""Prints a GPU kernel as LLVM IR for NVIDIA's target.

Pointers are printed without their address spaces, which LLVM infers. All local arrays lie in the one block whose
size a launch gives, as only that may pass 48 KiB.
"""

from __future__ import annotations

import itertools

from conrod.codegen import llvm_text
from conrod.codegen.llvm_text import spell
from conrod.codegen.syntax import Assembly, Function, Instruction, Type
from conrod.errors import UnsupportedError
from conrod.ir import DType

TRIPLE = "nvptx64-nvidia-cuda"

_LOCAL = "@local_memory = external addrspace(3) global [0 x i8], align 1024"
_REGISTERS = {DType.float32: "f", DType.uint32: "r", DType.uint64: "l"}
_THREADS_WITH_ALL_REGISTERS = 256  # A group has 65,536 registers, and a thread at most 255.


def print_kernel(function: Function) -> str:
    module = llvm_text.Module()
    body = _Printer(module, function).text()
    nbytes = function.local_offsets()[None]
    shape = f"; {function.threads} threads with {nbytes} bytes of local memory, in clusters of {function.cluster}"
    lines = [shape, f'target triple = "{TRIPLE}"', _LOCAL, *module.tables, body, *module.declarations.values()]
    return "\n".join([*lines, *_bound_on_threads(function), ""])


def _bound_on_threads(function: Function) -> list[str]:
    """Only a group that might not get its registers states its size.

    An assembler that knows the size spills a few values to fit one more group, even if local memory has no room for it.
    """
    if function.threads <= _THREADS_WITH_ALL_REGISTERS:
        return []
    # This is the spelling before LLVM 21. Later ones translate it.
    return ["!nvvm.annotations = !{!0}", f'!0 = !{{ptr @{function.name}, !"maxntidx", i32 {function.threads}}}']


class _Printer(llvm_text.FunctionPrinter):
    def _head(self, parameters: str) -> str:
        attributes = 'convergent nounwind "denormal-fp-math-f32"="preserve-sign,preserve-sign"'
        return f"define ptx_kernel void @{self._function.name}({parameters}) {attributes} {{"

    def _print_instruction(self, instruction: Instruction) -> None:
        match instruction.op:
            case "barrier":
                self._print_assembly(Instruction("assembly", None, (), Assembly("bar.sync 0;", is_pure=False)))
            case "assembly":
                self._print_assembly(instruction)
            case "array" if instruction.type.space == "local":
                block = self._value("addrspacecast ptr addrspace(3) @local_memory to ptr")
                offset = self._function.local_offsets()[instruction]
                self._names[instruction] = self._value(f"getelementptr i8, ptr {block}, i32 {offset}")
            case "broadcast_table":
                name, kind = f"@table{len(self._module.tables)}", spell(Type(instruction.type.dtype))
                content = ", ".join(f"{kind} {number}" for number in instruction.detail)
                array = f"[{len(instruction.detail)} x {kind}] [{content}]"
                self._module.tables.append(f"{name} = internal addrspace(4) constant {array}, align 64")
                self._names[instruction] = self._value(f"addrspacecast ptr addrspace(4) {name} to ptr")
            case "call" if not instruction.detail.startswith("llvm."):
                raise UnsupportedError(f"the function {instruction.detail} is not available on CUDA")
            case _:
                super()._print_instruction(instruction)

    def _print_assembly(self, instruction: Instruction) -> None:
        """LLVM knows only scalar operands here, so each lane is one."""
        assembly, result = instruction.detail, instruction.result
        numbers = itertools.count()

        def placeholders(lanes: int) -> str:
            listed = ", ".join(f"${next(numbers)}" for _ in range(lanes))
            return f"{{{listed}}}" if lanes > 1 else listed

        results = placeholders(result.lanes) if result else ""
        constraints = [f"={_REGISTERS[result.dtype]}"] * result.lanes if result else []
        operands, spelt = [], []
        for position, arg in enumerate(instruction.args):
            register, scalars = self._scalars(arg)
            is_tied = assembly.updates and position == 0
            constraints += map(str, range(len(scalars))) if is_tied else [register] * len(scalars)
            operands += scalars
            spelt.append(placeholders(len(scalars)))

        scalar = spell(Type(result.dtype)) if result else "void"
        returned = f"{{{', '.join([scalar] * result.lanes)}}}" if result and result.lanes > 1 else scalar
        text = assembly.template.format(*spelt, result=results)
        effect, attributes = ("", "") if assembly.is_pure else ("sideeffect ", " convergent")
        limits = ",".join(constraints + ["~{memory}"] * (not assembly.is_pure))
        call = f'call {returned} asm {effect}"{text}", "{limits}"({", ".join(operands)}){attributes}'
        if result is None:
            self._lines.append(f"  {call}")
            return
        name = self._value(call)
        if result.lanes > 1:
            members, name = name, "poison"
            for lane in range(result.lanes):
                member = self._value(f"extractvalue {returned} {members}, {lane}")
                name = self._value(f"insertelement {spell(result)} {name}, {scalar} {member}, i32 {lane}")
        self._names[instruction] = name

    def _scalars(self, value: Instruction) -> tuple[str, list[str]]:
        """The kind of register that takes the value, and its lanes with their types."""
        dtype, lanes, space = value.type
        if space:
            number, integer, register = (3, "i32", "r") if space == "local" else (1, "i64", "l")
            pointer = self._value(f"addrspacecast {self._typed(value)} to ptr addrspace({number})")
            return register, [f"{integer} {self._value(f'ptrtoint ptr addrspace({number}) {pointer} to {integer}')}"]
        if lanes == 1:
            return _REGISTERS[dtype], [self._typed(value)]
        members = (self._value(f"extractelement {self._typed(value)}, i32 {lane}") for lane in range(lanes))
        return _REGISTERS[dtype], [f"{spell(Type(dtype))} {member}" for member in members]
