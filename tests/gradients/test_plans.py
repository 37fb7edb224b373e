"""Backward graphs through the passes and the solvers, on every kind of device, against the float64 interpreter."""

import functools
import os

import pytest

from conrod import ops
from conrod.api.direct import load_compilation
from conrod.devices.program import DeviceProgram
from conrod.devices.residence import Residence
from conrod.hardware import host_cpu
from conrod.ir import DType
from conrod.ops.control import Control
from conrod.passes import optimise
from conrod.planning import gpu, plan_graph
from conrod.planning.stages import is_one_plan
from conrod.solvers.cpu import SOLVERS, recurrence
from conrod.solvers.interface import Target
from tests.codegen.harness import FULL, RUNNABLE
from tests.gpu import devices
from tests.gradients.cases import CASES, RECURRENT, layer, outputs_of
from tests.gradients.support import Study, relative_error
from tests.planning.support import assert_same_bits, run_both_ways
from tests.solvers.case import sample

os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")

TOLERANCES = {DType.float32: 2e-5, DType.float64: 1e-12}
STAGED = ("loop_that_data_ends", "determinant", "unique", "split_where")  # `test_models.py` runs such graphs.
PLANNED = [name for name in CASES if not name.startswith(STAGED)]
# Those whose gradients have kernels of their own.
ALWAYS = ["recurrent_with_every_option-gru", "recurrent-lstm", "alignments", "scan-3", "regions-max-0"]
ALWAYS_ON_DEVICES = ["recurrent_with_every_option-gru", "alignments", "gather_rows", "pool-max-ceilTrue"]
ONLY_ON_CPUS = (
    "sample",
    "regions",
    "fourier",
    "accumulate-logsumexp",
    "branch",
    "scan",
    "nested",
    "recurrent_layer_in",
)


def studied(name, dtype):
    b = Study(dtype)
    return b.differentiated(*outputs_of(name, b))[1], b.feeds


@functools.cache
def expected(name):
    return ops.interpret(*studied(name, DType.float64))


def assert_right(results, wanted, dtype):
    """The loss is left out, as its terms cancel."""
    for result, (output, exact) in [*zip(results, wanted.items(), strict=True)][1:]:
        assert relative_error(result, exact) <= TOLERANCES[dtype], output


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, DType.float32) for name in dict.fromkeys(ALWAYS + sample(PLANNED, 25))]
    + [(name, DType.float64) for name in sample(PLANNED, 8, "float64")],
    ids=str,
)
def test_a_plan_gives_the_gradients(name, dtype):
    graph, feeds = studied(name, dtype)
    assert is_one_plan(graph)
    cpu = sample(RUNNABLE, 1, name)[len(name) % len(RUNNABLE) if FULL else 0]
    assert_right(run_both_ways(plan_graph(optimise(graph), Target(cpu, 2)), feeds), expected(name), dtype)


def on_devices():
    names = [name for name in PLANNED if not name.startswith(ONLY_ON_CPUS)]
    for device in devices.CHOSEN:
        if device in ("sm_90a", "opencl", "opencl-gpu", "cuda"):
            always = ALWAYS_ON_DEVICES if device != "opencl" else []
            yield from (
                (name, device)
                for name in dict.fromkeys(always[: None if device == "sm_90a" else 2] + sample(names, 2, device))
            )


@pytest.mark.parametrize(("name", "device"), [*on_devices()])
def test_a_device_gives_the_gradients(name, device):
    device = devices.device(device)
    graph, feeds = studied(name, DType.float32)
    target = Target(host_cpu(), gpu=device.description)
    optimise(graph, halves=True)
    assert not any(isinstance(node.op, Control) for node in graph.nodes)
    assert {node.op.name: why for node in graph.nodes if (why := gpu.refusal(node, target))} == {}
    compilation = gpu.plan_for_gpu(graph, target)
    program = DeviceProgram(compilation.plan, compilation.constants, Residence(device))
    inputs = [*feeds.values()]
    assert_right(program.execute(inputs, [each.shape for each in inputs]), expected(name), DType.float32)


@pytest.mark.parametrize("name", ["gru", "lstm"])
def test_however_a_recurrence_is_shared_out_it_gives_the_same_bits(name):
    def results(threads, choose):
        b = Study(DType.float32)
        graph = b.differentiated(*layer(b, RECURRENT[name], 5, 7, 100, full=True))[1]
        cuts = []

        def chosen(each, _):
            offers = [*recurrence.offers(each, Target(host_cpu(), threads, thorough=True))]
            cuts.extend(offer.schedule.cut for offer in offers and [choose(offers, key=lambda x: x.schedule.cut.parts)])
            return [offer for offer in offers if offer.schedule.cut == cuts[-1]]

        wanted = ops.interpret(graph, b.feeds)
        compilation = plan_graph(optimise(graph), Target(host_cpu(), threads), solvers=SOLVERS | {"recurrence": chosen})
        program = load_compilation(compilation, threads=threads)
        runs = [program.run([*b.feeds.values()]) for _ in range(20)]
        assert_right(runs[0], wanted, DType.float32)
        return runs, {cut.parts for cut in cuts}

    (alone, *_), _ = results(1, min)
    for choose in (min, max):
        runs, parts = results(3, choose)
        assert (parts == {1}) == (choose is min)
        for run in runs:
            assert_same_bits(run, alone)
