"""Linked images are run for real: on this processor, and on AArch64 under QEMU where that is installed."""

import ctypes
import shutil
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from conrod import system
from conrod.codegen.linker import link
from conrod.errors import ConrodError, UnsupportedError
from conrod.hardware import host_cpu, named_cpu
from conrod.plan.image import Image

# Loads an image from standard input as Image.load does, and prints what one function makes of each argument.
# Usage: ENTRY_OFFSET (SLOT_OFFSET NAME_OR_OFFSET)... -- ARGUMENT...
AARCH64_LOADER = r"""
#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
enum { ROOM = 1 << 24 };
int main(int count, char **words) {
    char *image = mmap(0, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t size = fread(image, 1, ROOM, stdin);
    void *library = dlopen("libm.so.6", RTLD_NOW);
    long (*entry)(long) = (long (*)(long))(image + atol(words[1]));
    for (words += 2; strcmp(*words, "--"); words += 2)
        *(void **)(image + atol(words[0])) = isdigit(*words[1]) ? image + atol(words[1]) : dlsym(library, words[1]);
    mprotect(image, ROOM, PROT_READ | PROT_EXEC);
    __builtin___clear_cache(image, image + size);
    while (*++words) printf("%ld\n", entry(atol(*words)));
}
"""


def compile_for(cpu, source, reloc="pic"):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.llvm_cpu, features=cpu.llvm_features, reloc=reloc, codemodel="small"
    )
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    return machine.emit_object(module)


def build(cpu, *sources):
    return Image(*link([compile_for(cpu, source) for source in sources]))


def run_here(sources, arguments):
    loaded = build(host_cpu(), *sources).load()
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loaded.address_of("entry"))
    return [entry(argument) for argument in arguments]


@pytest.fixture(scope="module")
def run_emulated(tmp_path_factory):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    loader = tmp_path_factory.mktemp("aarch64") / "loader"
    subprocess.run(["aarch64-linux-gnu-gcc", "-xc", "-", "-o", loader], input=AARCH64_LOADER, text=True, check=True)

    def run(sources, arguments):
        image = build(named_cpu("neon"), *sources)
        slots = [word for name, slot in image.imports.items() for word in (slot, image.symbols.get(name, name))]
        words = map(str, [image.symbols["entry"], *slots, "--", *arguments])
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", loader, *words]
        result = subprocess.run(command, input=image.code, capture_output=True, check=True, timeout=60)
        return [int(line) for line in result.stdout.split()]

    return run


@pytest.fixture(params=["host", "qemu-aarch64"])
def run(request):
    return run_here if request.param == "host" else request.getfixturevalue("run_emulated")


def padding(name, size):
    """Constants that push what follows onto other pages, and into the high bits of every field."""
    return f"@{name} = constant [{size} x i8] zeroinitializer, align 1"


@pytest.mark.parametrize("gap", [1, 4000, 3_158_001])
@pytest.mark.parametrize("constants_first", [False, True])
def test_constants_of_every_width_in_another_object(run, gap, constants_first):
    constants = """
    @byte = hidden constant [2 x i8] [i8 0, i8 1], align 1
    @half = hidden constant i16 20, align 2
    @word = hidden constant i32 300, align 4
    @long = hidden constant i64 4000, align 8
    @pair = hidden constant <2 x i64> <i64 50000, i64 600000>, align 16
    """
    code = """
    @byte = external hidden constant [2 x i8], align 1
    @half = external hidden constant i16, align 2
    @word = external hidden constant i32, align 4
    @long = external hidden constant i64, align 8
    @pair = external hidden constant <2 x i64>, align 16
    define i64 @entry(i64 %lane) {
      %a8 = load i8, ptr getelementptr (i8, ptr @byte, i64 1)
      %b16 = load i16, ptr @half
      %c32 = load i32, ptr @word
      %d = load i64, ptr @long
      %both = load volatile <2 x i64>, ptr @pair
      %a = zext i8 %a8 to i64
      %b = zext i16 %b16 to i64
      %c = zext i32 %c32 to i64
      %e = extractelement <2 x i64> %both, i64 %lane
      %ab = add i64 %a, %b
      %cd = add i64 %c, %d
      %abcd = add i64 %ab, %cd
      %sum = add i64 %abcd, %e
      ret i64 %sum
    }"""
    sources = [padding("start", 2100), code, padding("gap", gap), constants]
    assert run(sources[::-1] if constants_first else sources, [0, 1]) == [54321, 604321]


def test_calls_between_objects_and_into_the_c_library(run):
    before = """
    declare i64 @labs(i64)
    define internal i64 @helper(i64 %x) noinline {
      %r = tail call i64 @labs(i64 %x) nobuiltin
      ret i64 %r
    }
    define i64 @magnitude(i64 %x) {
      %r = tail call i64 @helper(i64 %x)
      ret i64 %r
    }"""
    middle = """
    declare i64 @magnitude(i64)
    declare i64 @scaled_root(i64)
    define i64 @entry(i64 %x) {
      %positive = call i64 @magnitude(i64 %x)
      %r = tail call i64 @scaled_root(i64 %positive)
      ret i64 %r
    }"""
    after = """
    declare double @cbrt(double) nonlazybind
    define internal double @helper(double %x) noinline {
      %r = fmul double %x, 1000.001
      ret double %r
    }
    define i64 @scaled_root(i64 %x) {
      %real = sitofp i64 %x to double
      %root = call double @cbrt(double %real)
      %scaled = call double @helper(double %root)
      %r = fptosi double %scaled to i64
      ret i64 %r
    }"""
    assert run([before, padding("gap", 300_001), middle, after], [-27, 64]) == [3000, 4000]


@pytest.mark.parametrize("cases", [6, 300])
def test_jump_tables(run, cases):
    labels = " ".join(f"i64 {case}, label %case{case}" for case in range(cases))
    blocks = "\n".join(f"case{case}:\n%r{case} = mul i64 %x, {case * 7 + 3}\nret i64 %r{case}" for case in range(cases))
    source = f"""
    define i64 @entry(i64 %x) {{
      %case = sub i64 %x, 1000
      %opaque = freeze i64 %case
      switch i64 %opaque, label %other [{labels}]
    {blocks}
    other:
      ret i64 -1
    }}"""
    assert b".rodata" in compile_for(host_cpu(), source)
    expected = [(1000 + case) * (case * 7 + 3) for case in range(cases)]
    assert run([padding("gap", 5001), source], range(1000, 1001 + cases)) == [*expected, -1]


@pytest.mark.parametrize("width", ["i32", "i64"])
def test_tables_of_relative_offsets(run, width):
    def offset(name):
        difference = f"i64 sub (i64 ptrtoint (ptr @{name} to i64), i64 ptrtoint (ptr @table to i64))"
        return difference if width == "i64" else f"i32 trunc ({difference} to i32)"

    source = f"""
    declare hidden i64 @seven()
    declare hidden i64 @nine()
    @table = internal constant [2 x {width}] [{offset("seven")}, {offset("nine")}]
    define i64 @entry(i64 %index) {{
      %at = getelementptr {width}, ptr @table, i64 %index
      %offset = load {width}, ptr %at
      %function = getelementptr i8, ptr @table, {width} %offset
      %r = call i64 %function()
      ret i64 %r
    }}"""
    assert run(["define i64 @seven() { ret i64 7 }", source, "define i64 @nine() { ret i64 9 }"], [0, 1]) == [7, 9]


def test_addresses_of_the_images_own_symbols_can_be_handed_to_a_thread(run):
    worker = """
    @squares = constant [4 x i64] [i64 0, i64 1, i64 4, i64 9]
    define ptr @work(ptr %at) {
      %r = load ptr, ptr %at
      ret ptr %r
    }"""
    starter = """
    @squares = external constant [4 x i64]
    declare ptr @work(ptr)
    declare i32 @pthread_create(ptr, ptr, ptr, ptr)
    declare i32 @pthread_join(i64, ptr)
    define i64 @entry(i64 %index) {
      %cell = alloca i64
      %at = getelementptr i64, ptr @squares, i64 %index
      call i32 @pthread_create(ptr %cell, ptr null, ptr @work, ptr %at)
      %thread = load i64, ptr %cell
      call i32 @pthread_join(i64 %thread, ptr %cell)
      %r = load i64, ptr %cell
      ret i64 %r
    }"""
    assert run([starter, padding("gap", 70_001), worker], [2, 3]) == [4, 9]


def test_a_strong_definition_beats_weak_ones():
    weak = "define weak i64 @entry(i64 %x) {{ ret i64 {} }}".format
    assert run_here([weak(1), weak(2)], [0]) == [1]
    assert run_here([weak(1), "define i64 @entry(i64 %x) { ret i64 3 }", weak(2)], [0]) == [3]


def test_layout():
    image = build(
        host_cpu(),
        "@odd = constant i8 1\n@hidden = internal constant i8 2",
        "@wide = constant i8 3, align 512\ndeclare void @abort()\ndefine void @f() { call void @abort() ret void }",
        "declare void @abort()\ndefine void @g() { call void @abort() ret void }",
    )
    assert set(image.symbols) == {"odd", "wide", "f", "g"}
    assert image.symbols["wide"] % 512 == image.symbols["f"] % 64 == image.symbols["g"] % 64 == 0
    assert image.code[image.symbols["wide"]] == 3
    assert list(image.imports) == ["abort"]
    assert image.imports["abort"] % 8 == 0
    assert link([]) == (b"", {}, {})


@pytest.mark.parametrize("target", ["avx2", "neon"])
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("@x = global i32 1", {}, r"\.data.*writable"),
        ("@x = global i32 0", {}, r"\.bss.*writable"),
        ("@x = common global i32 0", {}, "'x'.*writable"),
        ("declare void @f()\n@x = constant ptr @f", {}, "tables of addresses"),
        ("declare void @f()\n@x = constant ptr @f", {"reloc": "static"}, "'f'.*not position-independent"),
        ("@x = constant i8 1, align 8192", {}, "more than a page"),
        ("@x = external thread_local global i8\ndefine ptr @f() { ret ptr @x }", {}, r"relocation \d+ against 'x'"),
    ],
)
def test_what_an_image_cannot_hold_is_refused(target, source, options, message):
    with pytest.raises(UnsupportedError, match=message):
        link([compile_for(named_cpu(target), source, **options)])


def test_a_target_that_an_instruction_cannot_name_is_refused():
    reader = "@x = external hidden constant i64, align 8\ndefine i64 @f() { %r = load i64, ptr @x\nret i64 %r }"
    with pytest.raises(UnsupportedError, match=r"LDST64.*misaligned"):
        build(named_cpu("neon"), padding("odd", 1) + padding("x", 8), reader)

    far = "ptrtoint (ptr getelementptr inbounds (i8, ptr @x, i64 4000000000) to i64)"
    table = f"@table = hidden constant i32 trunc (i64 sub (i64 {far}, i64 ptrtoint (ptr @table to i64)) to i32)"
    with pytest.raises(UnsupportedError, match=r"PREL32.*out of its reach"):
        build(named_cpu("neon"), f"@x = external hidden constant i8\n{table}", padding("x", 1))


def test_bad_objects_are_named():
    source = "define void @f() { ret void }"
    good = compile_for(named_cpu("avx2"), source)
    for objects, message in [
        ([good, good], "'f' is defined twice"),
        ([good, compile_for(named_cpu("neon"), source)], "different processors"),
        ([good[:18] + b"\xf3\0" + good[20:]], "machine 243"),
        ([good[:-10]], "truncated"),
        ([b"text" * 100], "not a 64-bit"),
        ([b""], "too few"),
    ]:
        with pytest.raises(ConrodError, match=message):
            link(objects)


def test_loading_names_what_is_missing():
    with pytest.raises(system.MissingFunction, match="nowhere"):
        build(host_cpu(), "declare void @nowhere()\ndefine void @f() { call void @nowhere() ret void }").load()
    loaded = build(host_cpu(), "define void @f() { ret void }").load()
    with pytest.raises(ConrodError, match="'g'"):
        loaded.address_of("g")
    loaded.close()
    with pytest.raises(ConrodError, match="closed"):
        loaded.address_of("f")


def test_an_image_runs_in_a_process_without_llvm():
    source = "declare i64 @labs(i64)\ndefine i64 @f(i64 %x) { %r = call i64 @labs(i64 %x) nobuiltin\nret i64 %r }"
    script = f"""
import ctypes, sys
from conrod.plan.image import Image
loaded = Image(*{link([compile_for(host_cpu(), source)])!r}).load()
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(loaded.address_of("f"))(-5), "llvmlite" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["5", "False"]
