"""The real solvers on the bench, and their stored choices in the planner."""

import dataclasses

import numpy as np
import pytest

from conrod import ops
from conrod.api.direct import built_runner, run_compilation
from conrod.ir import DType, format_graph, sizes
from conrod.ops.interpreter import interpret
from conrod.planning import plan_graph
from conrod.planning.kernels import KernelLibrary
from conrod.runtime.constants import address_of
from conrod.solvers.cpu import SOLVERS
from conrod.tuning.memory import ColdWeights
from conrod.tuning.survey import Survey
from conrod.tuning.trial import Bench
from tests.tuning.support import TARGET, random_inputs


def weights(builder, *shape, seed=0):
    return builder.constant(np.random.default_rng(seed).standard_normal(shape, np.float32))


def window(size):
    return ops.Window((size, size), (1, 1), (1, 1), (size // 2,) * 2, (size // 2,) * 2)


def residual_convolution():
    builder = ops.Builder()
    x = builder.call("neg", builder.input("x", DType.float32, (1, 16, 8, 8)))
    builder.graph.outputs["y"] = builder.call(
        "add", builder.apply(ops.Conv(window(3)), x, weights(builder, 16, 16, 3, 3)), x
    )
    return builder.graph


def expansion():
    builder = ops.Builder()
    x = builder.apply(
        ops.Conv(window(1)), builder.input("x", DType.float32, (1, 8, 12, 12)), weights(builder, 32, 8, 1, 1)
    )
    builder.graph.outputs["y"] = builder.apply(ops.Conv(window(3), 32), x, weights(builder, 32, 1, 3, 3))
    return builder.graph


def product(rows=12, seed=0):
    """Of a slice of its input."""
    builder = ops.Builder()
    x = builder.narrow(builder.input(f"x{seed}", DType.float32, (rows, 40)), 1, 4, 32)
    builder.graph.outputs["y"] = builder.call(
        "max", builder.apply(ops.MatMul(), x, weights(builder, 32, 48, seed=seed)), 0
    )
    return builder.graph


def first_site(graph, target=TARGET):
    survey = Survey(graph, target, SOLVERS, {})
    return Bench(survey, target.typical, built_runner(), None, KernelLibrary(target)), survey.sites[0]


def one_of_each_kind(site):
    """The last, and so the least like the default."""
    return {(choice.solver, len(choice.layers)): name for name, choice in site.choices.items()}


@pytest.mark.parametrize(
    ("graph", "typical"),
    [(residual_convolution(), {}), (expansion(), {}), (product(), {}), (product(sizes.symbol("rows", 1)), {"rows": 9})],
    ids=["convolution", "two layers", "product", "free size"],
)
def test_choices_pass_the_bench_and_are_obeyed_by_the_planner(graph, typical):
    target, text = dataclasses.replace(TARGET, typical=typical), format_graph(graph)
    bench, site = first_site(graph, target)
    inputs = random_inputs(graph, typical)
    kernels = [plan_graph(graph, target).kernels]
    for (solver, _), name in one_of_each_kind(site).items():
        trial = bench.trial(site, name)
        assert bench.is_right(trial)
        assert trial.seconds() > 0

        compilation = plan_graph(graph, target, tuned={site.problem: name})
        assert solver in {step.solver for step in compilation.plan.steps}
        assert (compilation.kernels in kernels) == (name == site.default)
        kernels.append(compilation.kernels)
        (result,) = run_compilation(compilation, list(inputs.values()), threads=2)
        np.testing.assert_allclose(result, interpret(graph, inputs)["y"], atol=1e-2)
    assert format_graph(graph) == text


def test_fused_and_separate_layers_are_compared_whole():
    bench, site = first_site(expansion())
    kinds = one_of_each_kind(site)
    assert {length for _, length in kinds} == {1, 2}
    for name in kinds.values():
        computed = {node for each in bench.survey.excerpt(site, name, {}).calls for node in each.call.nodes}
        assert computed >= set(bench.survey.graph.nodes)


def test_a_choice_is_timed_with_its_padding_and_after_the_layer_before():
    bench, site = first_site(residual_convolution())
    excerpt = bench.survey.excerpt(site, one_of_each_kind(site)["convolution", 1], {})
    assert [each.call.nodes[0] for each in excerpt.before] == bench.survey.graph.nodes[:1]
    assert [each.call.solver for each in excerpt.calls][:2] == ["pad", "convolution"]


def test_choices_that_pack_alike_share_their_weights():
    bench, site = first_site(product())
    folds, panels = {}, {}
    for name, choice in site.choices.items():
        if choice.solver == "matmul":
            packed = bench.survey.excerpt(site, name, folds).calls[0].call.operands[1].value
            assert panels.setdefault(packed.shape, packed) is packed
    assert len(panels) < len(site.choices) - 1


@pytest.mark.parametrize("name", ["matmul: PackedMatMul(blocking=7)", "gone: Old()", "", "1 / 0"])
def test_a_choice_that_is_not_offered_is_ignored(name):
    graph = product()
    problem = first_site(graph)[1].problem
    assert plan_graph(graph, TARGET, tuned={problem: name}).kernels == plan_graph(graph, TARGET).kernels


def test_a_problem_has_one_name_whatever_its_weights_and_symbols():
    def name(rows, seed=0):
        return first_site(product(rows, seed), dataclasses.replace(TARGET, typical={"a": 16, "b": 16}))[1].problem

    # Stored results are found by this text, so a change to it orphans them.
    expected = "MatMul(float32[12,32], const float32[32,48]) then {max($0, 0)}() -> float32[12,48]"
    assert name(12) == name(12, seed=1) == expected
    assert name(sizes.symbol("a")) == name(sizes.symbol("b")) == expected.replace("[12,", "[~16,")


def test_cold_weights_do_not_recur_within_several_cache_sizes():
    cpu = dataclasses.replace(TARGET.cpu, l3_bytes=1 << 20)
    cold = ColdWeights(cpu)
    parts = [cold.take(100_000) for _ in range(200)]
    starts = sorted(map(address_of, parts[: 3 * cpu.l3_bytes // 100_000]))
    assert min(np.diff(starts)) >= 100_000
    assert {(len(part), address_of(part) % 64) for part in parts} == {(100_000, 0)}
    assert len(cold.take(8 << 20)) == 8 << 20
