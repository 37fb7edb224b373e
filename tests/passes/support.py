"""Builds small graphs, optimises them, and checks that no pass changes what they compute."""

import numpy as np

from conrod import ops
from conrod.ir import DType, sizes, verify
from conrod.passes import optimise

LOWEST = float(np.finfo(np.float32).min)
AWKWARD = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.7, -2.5, 3e38, 1e-30], np.float32)


class Case(ops.Builder):
    """A graph under construction, with an array for each of its inputs."""

    def __init__(self, seed=0, **bindings):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.bindings = bindings
        self.feeds = {}

    def given(self, array, shape=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array = np.asarray(array)
        return self.input(name, DType.of(array.dtype), array.shape if shape is None else shape)

    def normal(self, shape):
        return self.random.standard_normal(sizes.evaluate_shape(shape, self.bindings)).astype(np.float32)

    def tensor(self, *shape):
        return self.given(self.normal(shape), shape)

    def flags(self, *shape):
        return self.given(self.normal(shape) > -0.5, shape)

    def weights(self, *shape):
        return self.constant(self.normal(shape))

    def matmul(self, a, b):
        return self.apply(ops.MatMul(), a, b)

    def linear(self, x, width):
        return self.call("add", self.matmul(x, self.weights(x.shape[-1], width)), self.weights(width))

    def conv(self, x, channels, *, size=3, padding=0, groups=1):
        filters = self.weights(channels, x.shape[1] // groups, size, size)
        return self.apply(ops.Conv(window(size, padding=padding), groups), x, filters)

    def reduce(self, kind, x, *axes):
        return self.apply(ops.Reduce(kind, axes), x)

    def optimised(self, *outputs, exact=False, noise=0.0):
        """Optimises the graph, checks it after every pass, and returns the names of its operators.

        `noise` is the absolute error that rounding may leave in results that cancel.
        """
        graph = self.graph
        graph.outputs = {f"y{position}": value for position, value in enumerate(outputs)}
        types = [value.type for value in outputs]
        expected = ops.interpret(graph, self.feeds)

        def check(name, graph):
            verify(graph)
            assert [value.type for value in graph.outputs.values()] == types, name
            assert all(node.output.users or graph.is_output(node.output) for node in graph.nodes), name
            for output, result in ops.interpret(graph, self.feeds).items():
                assert_same(result, expected[output], exact, noise, f"{output} after {name}")

        optimise(graph, observe=check)
        return self.operators

    @property
    def operators(self):
        return [node.op.name for node in self.graph.nodes]

    @property
    def work(self):
        """The operators that are not views."""
        return [node.op.name for node in self.graph.nodes if not isinstance(node.op, ops.View)]

    @property
    def formulas(self):
        return [repr(node.op.formula) for node in self.nodes(ops.Pointwise)]

    def nodes(self, kind):
        return [node for node in self.graph.nodes if isinstance(node.op, kind)]


def window(size, *, stride=1, padding=0, dilation=1):
    return ops.Window((size,) * 2, (stride,) * 2, (dilation,) * 2, (padding,) * 2, (padding,) * 2)


def assert_same(result, expected, exact, noise, message):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), message
    if exact or not DType.of(expected.dtype).is_float:
        np.testing.assert_array_equal(result, expected, message)
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]), message)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * min(scale, 100) + noise, err_msg=message)
