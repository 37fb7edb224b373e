import functools

import numpy as np
import pytest

from conrod.codegen import maths
from conrod.hardware import named_cpu
from conrod.ir import DType
from conrod.ops.scalars import PRIMITIVES
from tests.codegen.harness import FULL, RUNNABLE, assembly, compile_map, link, on_runnable_cpus, write_map

F32 = DType.float32
TINY = 2.0**-126
UNARY = [name for name in maths.ERROR_BOUNDS if name != "power"]
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan], np.float32)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def body_of(name):
    return lambda *args: [getattr(maths, name)(*args)]


def inputs_of(name):
    return [F32] * (2 if name == "power" else 1)


@functools.cache
def compiled(name, cpu, lanes=None, flush=True):
    function = compile_map(body_of(name), inputs_of(name), [F32], cpu, lanes or cpu.lanes, flush)
    return lambda *args: function(*(np.asarray(arg, np.float32) for arg in args))[0]


def exact(name, *args):
    primitive = {"exp_nonpositive": "exp", "power": "pow"}.get(name, name)
    return PRIMITIVES[primitive].reference(*args)


def in_domain(name, x):
    is_denormal = (x != 0) & (np.abs(x) < TINY)
    return x[~(is_denormal | (x > 0) & (name == "exp_nonpositive"))]


def sample(size=40_000):
    """Floats of every size, more where the functions bend, and the neighbours of each place where a method changes."""
    random = np.random.default_rng(0)
    ends = [TINY, 2 * TINY, 2**-25, 0.5**0.5, 1, 2**0.5, 4, 10, 18, 87.33654, 87.68, 88, 88.72284, 89, 104, 2**22]
    ends += [3.4028235e38, 252.89821, *(np.pi / 2 * np.arange(1, 9)), *(np.log(2) / 2 * np.arange(1, 9))]
    near = (np.array(ends, np.float32).view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    anywhere = random.integers(0, 2**32, size, np.uint32).view(np.float32)
    parts = [SPECIAL, near, -near, anywhere, *(random.normal(0, spread, size) for spread in (0.5, 2.5, 50))]
    return np.concatenate([part.astype(np.float32).ravel() for part in parts])


def batches():
    yield sample()
    if FULL:
        for start in range(0, 2**32, 2**28):
            yield np.arange(start, start + 2**28, 127, np.uint32).view(np.float32)


def errors(result, expected, scale):
    """In the last places of `scale`. A wrong NaN or infinity gives a NaN or infinite error."""
    unit = 2 ** (np.floor(np.log2(np.clip(np.abs(scale, dtype=np.float64), TINY, 2.0**127))) - 23)
    is_same = (result == expected.astype(np.float32)) | (np.isnan(result) & np.isnan(expected))
    is_flushed = (result == 0) & (np.abs(expected) < TINY * (1 + 2**-21))
    return np.where(is_same | is_flushed, 0, np.abs(result - expected) / unit)


def test_every_function_states_its_error():
    assert set(maths.ERROR_BOUNDS) == set(maths.__all__) - {"ERROR_BOUNDS"}


@pytest.mark.parametrize("name", UNARY)
def test_errors_are_within_their_bounds(name):
    for batch in batches():
        x = in_domain(name, batch)
        expected = exact(name, x)
        for cpu in RUNNABLE:
            found = errors(compiled(name, cpu)(x), expected, x if "gelu" in name else expected)
            assert found.max(initial=0) <= maths.ERROR_BOUNDS[name], f"on {cpu.name} at {x[found.argmax()]!r}"


@on_runnable_cpus
@pytest.mark.parametrize("name", UNARY)
def test_special_values_are_exact(name, cpu):
    x = in_domain(name, SPECIAL)
    assert list(map(str, compiled(name, cpu)(x))) == list(map(str, exact(name, x).astype(np.float32)))


@on_runnable_cpus
def test_power_is_within_its_bound(cpu):
    random, size = np.random.default_rng(1), 5_000_000 if FULL else 30_000
    edges = np.array([*SPECIAL, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 2**24 - 1, 2**24, 2**31, 3e38, -3e38, TINY], np.float32)
    bases = np.exp(random.normal(0, 1, size) * 10 ** random.uniform(-6, 1.2, size)).astype(np.float32)
    x = np.concatenate([np.repeat(edges, len(edges)), bases, random.normal(0, 3, size)], dtype=np.float32)
    reaching_every_size = random.uniform(-95, 95, size) / np.log(bases)
    y = np.concatenate([np.tile(edges, len(edges)), reaching_every_size, random.integers(-9, 9, size)], dtype="f4")

    result, expected = compiled("power", cpu)(x, y), exact("power", x, y)
    assert errors(result, expected, expected).max() <= maths.ERROR_BOUNDS["power"]
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


@on_runnable_cpus
@pytest.mark.parametrize("flush", [False, True])
def test_masked_scores_weigh_exactly_nothing(cpu, flush):
    scores = [*-np.geomspace(87.7, 3.4e38, 5000), np.finfo(np.float32).min, -np.inf]
    assert not compiled("exp_nonpositive", cpu, flush=flush)(scores).any()


@on_runnable_cpus
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gates_are_shut_or_open_far_from_zero(name, cpu):
    x = np.geomspace(6, 3.4e38, 20_000, dtype=np.float32)
    assert not compiled(name, cpu)(-x).any()
    assert (compiled(name, cpu)(x) == x).all()


@on_runnable_cpus
@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid", "sin", "cos", "exp_nonpositive"])
def test_bounded_functions_never_pass_one(name, cpu):
    assert np.nanmax(np.abs(compiled(name, cpu)(in_domain(name, sample())))) == 1


@on_runnable_cpus
@pytest.mark.parametrize("name", ["exp", "gelu", "sin"])  # Between them, they have all that looks across lanes.
def test_lanes_do_not_change_a_result(name, cpu):
    x = sample(500)
    for lanes in (1, 2, 8, 32):
        np.testing.assert_array_equal(compiled(name, cpu, lanes)(x), compiled(name, cpu)(x))


@pytest.mark.parametrize("name", maths.ERROR_BOUNDS)
def test_neon_needs_the_c_library_only_for_huge_angles(name):
    image = link(write_map(body_of(name), inputs_of(name), [F32], named_cpu("neon"), 4))
    assert set(image.imports) == {name} & {"sin", "cos"}


@pytest.mark.parametrize(
    ("name", "cpu", "most"),
    [("exp_nonpositive", "avx512", 10), ("exp_nonpositive", "avx2", 12), ("gelu", "avx512", 12), ("gelu", "avx2", 14)],
)
def test_the_hottest_functions_stay_short(name, cpu, most):
    cpu = named_cpu(cpu)
    lines = assembly(write_map(body_of(name), [F32], [F32], cpu, cpu.lanes))
    moves = ("vmov", "vbroadcast", "vpbroadcast", "vxor", "vpxor", "vzeroupper")
    assert 0 < sum(line.startswith("v") and not line.startswith(moves) for line in lines) <= most
