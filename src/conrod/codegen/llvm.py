"""Turns LLVM IR into machine code. This is the only module that imports LLVM."""

import functools
import threading

import llvmlite.binding as llvm

from conrod.hardware import Cpu

VERSION = ".".join(map(str, llvm.llvm_version_info))
OPTIONS = {"opt": 2, "reloc": "pic", "codemodel": "small"}

_lock = threading.Lock()  # A target machine compiles one module at a time.


def to_object(text: str, cpu: Cpu) -> bytes:
    """An ELF object, fit for `linker.link`."""
    with _lock, _parse(text) as module:
        return bytes(_machine(cpu).emit_object(module))


def to_assembly(text: str, cpu: Cpu) -> str:
    with _lock, _parse(text) as module:
        return str(_machine(cpu).emit_assembly(module))


def _parse(text: str) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())  # Its constants are freed with it.
    module.verify()  # LLVM would abort the process on invalid IR.
    return module


@functools.cache
def _machine(cpu: Cpu) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.llvm_cpu, features=cpu.llvm_features, **OPTIONS
    )
