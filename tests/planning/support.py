"""Plans small graphs, and checks what the plans compute."""

import numpy as np

from conrod import ops
from conrod.api.direct import run_compilation
from conrod.hardware import host_cpu
from conrod.ir import DType, sizes
from conrod.passes import optimise
from conrod.planning import plan_graph
from conrod.solvers.interface import Target
from tests.passes.support import Case

TOLERANCE = 1e-5  # Of an element's own size plus that of the largest.


class Planned(Case):
    """Its symbols are typically at the sizes that it was made with."""

    def weights(self, *shape):
        depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
        return self.constant(self.normal(shape) / np.float32(max(depth, 1) ** 0.5))

    def compiled(self, *outputs, cpu=None, threads=2, optimised=False):
        self.graph.outputs = {f"y{position}": value for position, value in enumerate(outputs)}
        if optimised:
            optimise(self.graph)
        return plan_graph(self.graph, Target(cpu or host_cpu(), threads, self.bindings))

    def checked(self, *outputs, also_at=(), **options):
        """The plan, once it has given the right results at the typical sizes and at each of `also_at`."""
        compilation = self.compiled(*outputs, **options)
        for feeds in (self.feeds, *map(self.feeds_at, also_at)):
            assert_right(run_both_ways(compilation, feeds), ops.interpret(self.graph, feeds))
        return compilation.plan

    def feeds_at(self, bindings):
        shapes = {x.name: sizes.evaluate_shape(x.shape, self.bindings | bindings) for x in self.graph.inputs}
        return {name: self.normal(shape).astype(self.feeds[name].dtype) for name, shape in shapes.items()}


def run_both_ways(compilation, feeds, threads=2):
    """Guard bytes show a stray write, and the arena shows buffers that overlap."""
    guarded = run_compilation(compilation, list(feeds.values()), threads=threads, guarded=True)
    assert_same_bits(run_compilation(compilation, list(feeds.values()), threads=threads), guarded)
    return guarded


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        assert (result.shape, result.tobytes()) == (other.shape, other.tobytes())


def assert_right(results, expected):
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), name
        if DType.of(wanted.dtype).is_float:
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(result, wanted, TOLERANCE, TOLERANCE * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(result, wanted, name)
