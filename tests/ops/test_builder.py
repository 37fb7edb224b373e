import numpy as np
import pytest

from conrod import ops
from conrod.errors import InputError, ModelError
from conrod.ir import DType, sizes
from conrod.ops.folding import size_array

F32 = DType.float32
N = sizes.symbol("n", 1)


@pytest.fixture
def build():
    return ops.Builder()


def test_constants_fold_and_views_of_them_copy_nothing(build):
    weights = build.constant(np.arange(6, dtype=np.float32).reshape(2, 3), name="w")
    turned = build.transpose(weights, (1, 0))
    assert np.shares_memory(turned.data, weights.data)
    assert turned.name == "w"
    assert build.call("mul", turned, 2).data.tolist() == [[0, 6], [2, 8], [4, 10]]
    assert build.graph.nodes == []


def test_folding_neither_widens_a_weight_nor_makes_a_huge_constant(build):
    assert build.cast(build.constant(np.zeros((64, 64), np.int8)), F32).data is None
    column, row = (build.constant(np.zeros(shape, np.float32)) for shape in ((1 << 14, 1), (1 << 14,)))
    assert build.call("add", column, row).data is None


def test_arithmetic_on_sizes_stays_symbolic(build):
    shape = build.size_tensor((N, 6))
    count = build.apply(ops.Reduce("prod", (0,)), shape)
    half = build.call("div", build.apply(ops.Concat(0), count, shape), 2)
    assert size_array(half).tolist() == [3 * N, N // 2, 3]
    assert build.apply(ops.Gather(0), shape, build.constant(1)).data == 6


def test_repeated_inputs_are_one_operand_and_scalars_are_literals(build):
    x = build.input("x", F32, (3,))
    square = build.call("mul", x, x)
    assert (repr(square.op.formula), square.operands) == ("mul($0, $0)", (x,))
    shifted = build.call("add", x, build.constant([[2]], F32))
    assert (shifted.shape, repr(shifted.operands[0].op.formula)) == ((1, 3), "add($0, 2)")


def test_views_that_change_nothing_make_no_node(build):
    x = build.input("x", F32, (N, 3))
    same = [
        build.reshape(x, x.shape),
        build.broadcast(x, x.shape),
        build.transpose(x, (0, 1)),
        build.narrow(x, 0, 0, N),
    ]
    assert same == [x] * 4


@pytest.mark.parametrize(("shape", "complaint"), [((1,) * 33, "rank 33"), ((1 << 20, 1 << 20), "1024 GiB")])
def test_limits_on_tensors(build, shape, complaint):
    with pytest.raises(ModelError, match=complaint):
        build.input("x", F32, shape)


def test_the_interpreter_checks_guards_and_names_the_node(build):
    build.sources = ("project",)
    y = build.apply(ops.MatMul(), build.input("x", F32, (1, N)), build.constant(np.ones((3, 1)), F32))
    build.graph.outputs = {"y": y}
    assert ops.interpret(build.graph, {"x": np.ones((1, 3), np.float32)})["y"] == 3
    with pytest.raises(InputError, match=r"4 columns cannot multiply one of 3 rows \(at node 'project'\)"):
        ops.interpret(build.graph, {"x": np.ones((1, 4), np.float32)})
