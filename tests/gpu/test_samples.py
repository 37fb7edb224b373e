"""The graph fuzzer and the standard's node tests, on a device, and the benchmark set in a full run."""

import functools

import numpy as np
import pytest

import conrod
from benchmarks.models import FIRST_SET, BenchmarkModel
from conrod.inspect.bench import relative_error
from tests.codegen.harness import FULL
from tests.conformance import cases
from tests.conformance.failures import reason_for
from tests.conformance.test_node_tests import as_documented
from tests.fuzz.test_graphs import faults
from tests.gpu import devices

# They fail on CUDA, for the reason that docs/devices.md gives under "Precision".
ROUNDED_ON_TENSOR_CORES = [f"test_attention_4d_{name}" for name in ("fp16", "causal_fp16", "causal_fp16_expanded")]


@pytest.fixture
def on_the_device(device, monkeypatch):
    monkeypatch.setattr(conrod, "compile", functools.partial(conrod.compile, device=device))


def test_drawn_graphs_agree_with_the_reference(on_the_device):
    assert not faults("compiled", range(3000, 3100) if FULL else (3000, 3003, 3006, 3010, 5012, 6030))


@as_documented
@pytest.mark.skipif(not FULL, reason="making the cases takes several seconds, and each kernel is slow to build")
def test_node_tests_pass(on_the_device, device):
    pytest.importorskip("PIL")
    outcomes = {case.name: cases.judge(case) for case in cases.collect()[::8] if not reason_for(case.name)}
    failing = ROUNDED_ON_TENSOR_CORES if device == "cuda" else ()
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed and name not in failing} == {}


def error_of(name, **options):
    """Against the CPU, for a model of the benchmark set."""
    if not (model := BenchmarkModel(name)).is_built:
        pytest.skip("the model has not been built: run python -m benchmarks.models")
    inputs = dict(np.load(model.inputs_path))
    actual = conrod.compile(model.path, cpu_fallback=False, **options).run(inputs)
    expected = conrod.compile(model.path).run(inputs)
    print(name, options, error := np.max([relative_error(actual[output], expected[output]) for output in expected]))
    return error


@pytest.mark.skipif(not FULL, reason="it takes minutes")
@pytest.mark.parametrize("name", FIRST_SET)
def test_the_benchmark_set_agrees_with_the_cpu(device, name):
    if devices.is_emulated(device):
        pytest.skip("the emulator would take hours")
    assert error_of(name, device=device) < 1e-4


@pytest.mark.skipif(not FULL, reason="it takes minutes")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", FIRST_SET)
def test_the_benchmark_set_is_close_on_tensor_cores(device, name):
    assert error_of(name, device=device, precision="float16") < 8 * 2**-10
