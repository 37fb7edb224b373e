"""The language's meaning, through each printer."""

import ctypes
import itertools
import mmap
import operator
import threading

import numpy as np
import pytest

from conrod.codegen import lang
from conrod.codegen.lang import Type
from conrod.codegen.tracing import current
from conrod.hardware import host_cpu
from conrod.ir import DType
from tests.codegen import harness

F32, I32, I64 = DType.float32, DType.int32, DType.int64


def kernel(device, *kinds):
    """Compiles the decorated generator. A list of a type stands for a pointer to it."""

    def compile_body(body):
        with lang.function("test", device.cpu) as function:
            body(*(lang.pointer_parameter(*kind) if isinstance(kind, list) else lang.parameter(kind) for kind in kinds))
        return device.load(function)

    return compile_body


@pytest.fixture
def function():
    with lang.function("test", host_cpu()) as function:
        yield function


# Control flow and variables


def test_loops_run_like_ranges(device):
    @kernel(device, [I64], I64, I64, I64)
    def pairs(out, start, stop, step):
        cursor = lang.Variable(out)
        for i in lang.loop(start, stop, step):
            for j in lang.loop(i):
                cursor.value.store(100 * i + j)
                cursor.value += 1
        cursor.value.store(-1)

    for bounds in [(0, 5, 1), (1, 8, 3), (-3, 4, 2), (4, 4, 1), (5, 2, 1), (2, 3, 9)]:
        out, expected = np.zeros(40, np.int64), [100 * i + j for i in range(*bounds) for j in range(i)]
        pairs(out, *bounds)
        assert list(out[: len(expected) + 1]) == [*expected, -1]


def test_variables_can_trade_values_in_a_loop(device):
    @kernel(device, [I64], I64)
    def fibonacci(out, n):
        a, b = lang.Variable(0), lang.Variable(1)
        for _ in lang.loop(n):
            a.value, b.value = b.value, a.value + b.value
        out.store(a.value)

    for n, expected in [(0, 0), (1, 1), (2, 1), (10, 55), (50, 12_586_269_025)]:
        fibonacci(out := np.zeros(1, np.int64), n)
        assert out[0] == expected


def test_forever_ends_by_leaving_or_finishing(device):
    @kernel(device, [I64], I64)
    def collatz(out, start):
        n, steps = lang.Variable(start), lang.Variable(0)
        with lang.forever():
            with lang.when((n.value % 2).eq(0)):
                n.value //= 2
            with lang.otherwise():
                with lang.when(n.value.eq(1)):
                    lang.leave()
                n.value = 3 * n.value + 1
            steps.value += 1
            with lang.when(steps.value > 100):
                lang.finish()
        out.store(steps.value)

    for start, expected in [(1, 0), (6, 8), (7, 16), (27, -1)]:
        collatz(out := np.full(1, -1, np.int64), start)
        assert out[0] == expected


def test_cases_specialise_their_body(device):
    @kernel(device, [I64], I64)
    def fill(out, count):
        for known in lang.cases(count, [0, 1, 3]):
            for i in range(known):
                (out + i).store(known)

    for count in (0, 1, 3):
        fill(out := np.zeros(4, np.int64), count)
        assert list(out) == [count] * count + [0] * (4 - count)


def test_the_prologue_is_in_scope_everywhere(device):
    @kernel(device, [I64], I64)
    def copy(out, n):
        for i in lang.loop(n):
            with current().in_prologue():
                first = out.load()
            (out + i).store(first + i + 1)
        (out + 3).store(first)

    copy(out := np.array([7, 0, 0, 0]), 2)
    assert list(out) == [8, 9, 0, 7]


# Memory


@pytest.fixture
def fenced_page():
    """A page of bytes, after which nothing can be read or written."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    return pages[: mmap.PAGESIZE]


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 1), (F32, 16), (I64, 4), (DType.uint16, 8), (DType.int8, 32)])
def test_masks_touch_only_their_lanes_at_every_tail(device, fenced_page, dtype, lanes):
    @kernel(device, [dtype], [dtype], I64, I64)
    def double(x, seen, start, count):
        value = (x + start).load(lanes, count)
        seen.store(value)
        (x + start).store(value * 2, count)

    x = fenced_page.view(dtype.numpy)
    for count in range(-1, lanes + 3):
        inside = min(max(count, 0), lanes)
        start, seen = len(x) - inside, np.ones(lanes, dtype.numpy)
        x[:start], x[start:] = 99, range(1, inside + 1)
        double(x, seen, start, count)
        assert list(seen) == [*range(1, inside + 1), *[0] * (lanes - inside)]
        assert list(x[start - 1 :]) == [99, *range(2, 2 * inside + 1, 2)]


def test_known_counts_mask_too(device):
    @kernel(device, [F32], [F32])
    def copy(x, out):
        for count in range(10):
            (out + 16 * count).store(x.load(8, count), count)
            (out + 16 * count + 8).store(x.load(8, count))

    copy(x := np.arange(1, 9, dtype=np.float32), out := np.full((10, 2, 8), -1, np.float32))
    inside = np.arange(8) < np.arange(10)[:, None]
    assert (out[:, 0] == np.where(inside, x, -1)).all()
    assert (out[:, 1] == np.where(inside, x, 0)).all()


def test_arrays_tables_and_addresses(device):
    @kernel(device, [F32], I64)
    def pick(out, i):
        copy, table = lang.array(F32, 4), lang.table([0.1, -np.inf, 2.5, 1e30], F32)
        table.prefetch()
        out.prefetch(2)
        copy.store(table.load(4) * 2)
        lang.select_pointer(i < 2, out, (out.address + 4).as_pointer(F32)).store((copy + i).load())
        (out.cast(DType.uint8) + 11).store(0x40)

    for i, expected in enumerate([[0.2, 0, 2], [-np.inf, 0, 2], [0, 5, 2], [0, 2e30, 2]]):
        pick(out := np.zeros(3, np.float32), i)
        assert (out == np.array(expected, np.float32)).all()


def test_half_floats_load_store_and_cast(device):
    if isinstance(device, harness.Native) and device.cpu.name == "generic" and device.cpu.arch == "x86_64":
        pytest.skip("SSE2 cannot convert float16: formulas do it with integers")

    @kernel(device, [DType.float16])
    def third(x):
        x.store((x.load(4).cast(F32) / lang.constant(3, DType.float16).cast(F32)).cast(DType.float16))

    third(x := np.array([1, -7, 6e-5, np.inf], np.float16))
    assert (x == np.array([1, -7, 6e-5, np.inf], np.float16) / 3).all()


@pytest.mark.parametrize("dtype", [I32, I64])
def test_atomics_return_the_value_before(device, dtype):
    @kernel(device, [dtype], [dtype])
    def steps(word, seen):
        word.atomic_store(5)
        results = [word.atomic_add(-2), word.compare_and_swap(4, 9), word.compare_and_swap(3, 8), word.atomic_load()]
        for i, result in enumerate(results):
            (seen + i).store(result)

    steps(np.zeros(1, dtype.numpy), seen := np.zeros(4, dtype.numpy))
    assert list(seen) == [5, 3, 3, 8]


def test_threads_lose_no_atomic_update():
    @kernel(harness.Native("generic"), [I64])
    def count(words):
        for _ in lang.loop(500_000):
            words.atomic_add(1)
            with lang.forever():
                seen = (words + 1).atomic_load()
                with lang.when((words + 1).compare_and_swap(seen, seen + 1).eq(seen)):
                    lang.leave()

    words = np.zeros(2, np.int64)
    threads = [threading.Thread(target=count, args=[words]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(words) == [2_000_000] * 2


# Across lanes


def test_shuffles_pick_any_lanes(device):
    random = np.random.default_rng(0)
    shuffles = [(lanes, random.integers(0, 2 * lanes, size)) for lanes in (2, 8, 32) for size in (2, 3, 12, 32)]

    @kernel(device, [I32], [I32])
    def shuffle(x, out):
        for row, (lanes, picks) in enumerate(shuffles):
            (out + 32 * row).store(lang.shuffle(x.load(lanes), (x + lanes).load(lanes), picks.tolist()))

    shuffle(np.arange(64, dtype=np.int32), out := np.zeros((len(shuffles), 32), np.int32))
    for row, (_, picks) in zip(out, shuffles, strict=True):
        assert list(row[: len(picks)]) == list(picks)


def test_lanes_splats_and_bitcasts(device):
    @kernel(device, [I32], [DType.uint8], [I64])
    def rearrange(x, as_bytes, as_words):
        vector = x.load(8)
        vector = vector.with_lane(1, vector.lane(6)) + vector.lane(2)
        as_bytes.store(vector.bitcast(DType.uint8))
        as_words.store(vector.bitcast(I64))

    x = np.arange(8, dtype=np.int32) * -0x1234567
    rearrange(x, as_bytes := np.zeros(32, np.uint8), as_words := np.zeros(4, np.int64))
    assert as_bytes.tobytes() == as_words.tobytes() == (x[[0, 6, 2, 3, 4, 5, 6, 7]] + x[2]).tobytes()


@pytest.mark.parametrize("lanes", [1, 2, 4, 16])
def test_transposing_and_reducing(device, lanes):
    @kernel(device, [F32], [F32], [F32])
    def rearrange(x, transposed, sums):
        rows = [(x + lanes * row).load(lanes) for row in range(lanes)]
        for i, column in enumerate(lang.transpose(rows)):
            (transposed + lanes * i).store(column)
            (sums + i).store(lang.across(operator.add, rows[i]))

    x = by_halves = np.random.default_rng(0).normal(size=(lanes, lanes)).astype(np.float32)
    rearrange(x, transposed := np.zeros_like(x), sums := np.zeros(lanes, np.float32))
    while by_halves.shape[1] > 1:
        by_halves = np.add(*np.split(by_halves, 2, axis=1))
    assert (transposed == x.T).all()
    assert (sums == by_halves[:, 0]).all()


# Calls


def test_functions_call_each_other_and_the_c_library():
    with lang.function("square", host_cpu(), Type(I64)) as square:
        n = lang.parameter(I64)
        lang.finish(n * n)
    with lang.function("main", host_cpu(), Type(I64)) as main:
        n = lang.call("square", Type(I64), lang.call("labs", Type(I64), lang.parameter(I64)) + 1)
        lang.finish(lang.call(lang.function_address("square"), Type(I64), n))
    assert harness.load(main, square)(-2) == 81


# What happens while the kernel is written


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint32], ids=str)
def test_folding_agrees_with_running(dtype):
    rules = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, operator.lt]
    rules += [operator.ge, lang.Expr.eq, lang.Expr.ne, lang.minimum, lang.maximum]
    numbers = [0, 1, -1, 128]
    cases = list(itertools.product(rules, range(4), range(4)))

    @kernel(harness.Native("generic"), [dtype], [dtype])
    def three_ways(x, out):
        known, loaded = [lang.constant(n, dtype) for n in numbers], [(x + i).load() for i in range(4)]
        for row, (rule, i, j) in enumerate(cases):
            for column, (a, b) in enumerate([(loaded, loaded), (known, loaded), (known, known)]):
                (out + (3 * row + column)).store(rule(a[i], b[j]).cast(dtype))

    three_ways(np.array(numbers).astype(dtype.numpy), out := np.zeros((len(cases), 3), dtype.numpy))
    assert out.any()
    assert (out == out[:, :1]).all()


def test_known_sizes_leave_no_code(function):
    n, x = lang.parameter(I64), lang.pointer_parameter(F32)
    assert all(same is n for same in (n * 1, 0 + n, n // 1, n << 0, lang.select(True, n, 0)))
    assert x + n * 0 is x + n % 1 is x
    assert lang.known_integer(lang.ceildiv(7, 2)) == 4
    assert list(lang.loop(3, 3)) == []
    assert [lang.known_integer(i) for i in lang.loop(2, 5, 8)] == [2]
    assert list(lang.either(lang.as_expr(1) < 2)) == [True]
    assert function.body.statements == []


def test_floats_are_never_simplified(function):
    x = lang.parameter(F32)
    assert [(x + 0).op, (x * 0).op] == ["add", "mul"]  # These are not `x` at -0, or 0 at infinity.
    assert lang.constant(0.0, F32) is not lang.constant(-0.0, F32)


def test_equal_values_are_shared_but_loads_are_not(function):
    n, x = lang.parameter(I64), lang.pointer_parameter(F32)
    with lang.when(n > 0):
        inner = n + 1
        assert n + 1 is inner
    assert n + 1 is not inner
    assert x.load() is not x.load()


def test_misuse_is_caught_where_it_is_written(function):
    n, x = lang.parameter(I64), lang.parameter(F32)
    with lang.when(n > 0):
        inner = n + 1
    with pytest.raises(AssertionError, match="after its block ended"):
        inner + 1
    with pytest.raises(AssertionError, match="do not mix"):
        n + x
    with pytest.raises(TypeError, match="not known until the kernel runs"):
        bool(n > 0)
