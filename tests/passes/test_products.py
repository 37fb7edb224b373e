import pytest

from conrod import ops
from conrod.ir import sizes
from tests.passes.support import Case

N = sizes.symbol("n", 1)


@pytest.mark.parametrize("batch", [2, N])
def test_a_flattened_product_gets_its_whole_epilogue(batch):
    case = Case(n=2)
    x = case.tensor(batch, 3, 4)
    y = case.reshape(case.linear(case.reshape(x, (batch * 3, 4)), 4), x.shape)
    assert case.optimised(case.call("add", case.call("gelu", y), x)) == ["MatMul", "Pointwise"]


def test_a_formula_moves_above_views_to_join_an_epilogue():
    case = Case()
    image = case.call("add", case.conv(case.tensor(2, 2, 5, 5), 4), case.weights(4, 1, 1))
    tokens = case.transpose(case.reshape(image, (2, 4, 9)), (0, 2, 1))
    y = case.call("add", case.call("mul", tokens, case.tensor(4)), case.weights(9, 4))
    case.optimised(case.call("mul", y, case.call("sigmoid", y)))
    assert case.work == ["Conv", "Pointwise"]
    assert case.nodes(ops.Conv)[0].output in case.nodes(ops.Pointwise)[0].inputs


def test_a_formula_stays_below_a_reshape_that_cuts_across_its_operand():
    case = Case()
    y = case.reshape(case.apply(ops.Normalize((1,), 1e-5), case.tensor(2, 6)), (4, 3))
    assert case.optimised(case.call("mul", y, case.weights(4, 1))) == ["Normalize", "Reshape", "Pointwise"]


def test_a_formula_that_is_an_epilogue_already_stays():
    case = Case()
    turned = case.transpose(case.apply(ops.Softmax(0), case.tensor(3, 2)), (1, 0))
    y = case.call("add", turned, case.matmul(case.tensor(2, 4), case.weights(4, 3)))
    assert case.optimised(y) == ["Softmax", "Transpose", "MatMul", "Pointwise"]


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_product_takes_its_residuals_sizes_only_where_they_must_be_equal(is_guarded):
    m = sizes.symbol("m", 1)
    case = Case(m=3 if is_guarded else 1, n=3)
    rows, residual = case.tensor(m, 4), case.tensor(N, 2)
    if is_guarded:
        case.reshape(rows, (sizes.broadcast(m, N), 4))
    case.optimised(case.call("add", case.matmul(rows, case.weights(4, 2)), residual))
    assert (case.nodes(ops.MatMul)[0].output.type == case.graph.outputs["y0"].type) == is_guarded


@pytest.mark.parametrize("biased", ["qkv", "qv", ""])
def test_projections_of_one_input_merge(biased):
    case = Case(n=2)
    x = case.tensor(N, 3, 4)
    results = [
        case.linear(x, width) if name in biased else case.matmul(x, case.weights(4, width))
        for name, width in zip("qkv", (5, 2, 3), strict=True)
    ]
    assert case.optimised(*results) == ["MatMul", *["Pointwise"] * bool(biased), "Slice", "Slice", "Slice"]


def test_gate_and_up_merge():
    case = Case()
    x = case.tensor(3, 4)
    gate, up = (case.matmul(x, case.weights(4, 6)) for _ in range(2))
    y = case.call("mul", case.call("mul", gate, case.call("sigmoid", gate)), up)
    assert case.optimised(y) == ["MatMul", "Slice", "Slice", "Pointwise"]


@pytest.mark.parametrize(
    "sibling",
    [
        lambda case, x: case.call("max", case.linear(x, 4), 0),
        lambda case, x: case.call("add", case.matmul(x, case.weights(4, 4)), case.weights(4, 1)),
        lambda case, x: case.matmul(x, case.tensor(4, 4)),
        lambda case, x: case.matmul(x, case.weights(2, 4, 4)),
        lambda case, x: case.matmul(case.weights(4, 4), x),
    ],
)
def test_products_that_do_not_merge(sibling):
    case = Case()
    x = case.tensor(4, 4)
    assert case.optimised(case.linear(x, 4), sibling(case, x)).count("MatMul") == 2


def encoder_layer(case, x):
    batch, length, width = x.shape
    q, k, v = (case.transpose(case.reshape(case.linear(x, width), (batch, length, 2, 2)), (0, 2, 1, 3)) for _ in "qkv")
    mixed = case.transpose(case.apply(ops.Attention(0.1), q, k, v, case.tensor(length, length)), (0, 2, 1, 3))
    x = case.apply(ops.Normalize((2,), 1e-5), case.call("add", case.linear(case.reshape(mixed, x.shape), width), x))
    return case.call("add", case.linear(case.call("gelu", case.linear(x, 8)), width), x)


@pytest.mark.parametrize("length", [6, N])
@pytest.mark.parametrize("position", [0, -1])
def test_only_the_position_that_is_read_is_computed(length, position):
    case = Case(n=6)
    case.optimised(case.apply(ops.Gather(1), encoder_layer(case, case.tensor(2, length, 4)), case.constant(position)))
    keys_and_values, *others = (node.output.shape[1:] for node in case.nodes(ops.MatMul))
    assert (keys_and_values, others) == ((length, 8), [(1, 4), (1, 4), (1, 8), (1, 4)])


@pytest.mark.parametrize("op", [ops.Softmax(1), ops.Normalize((1, 2), 1e-5), ops.CumSum(1)])
def test_a_slice_stops_at_an_operator_that_mixes_its_axis(op):
    case = Case()
    assert case.optimised(case.narrow(case.apply(op, case.tensor(2, 6, 3)), 1, 2, 1)) == [op.name, "Slice"]


def test_a_slice_stops_at_a_tensor_that_is_needed_whole():
    case = Case()
    y = case.linear(case.tensor(6, 3), 2)
    assert case.optimised(y, case.narrow(y, 0, 0, 1)) == ["MatMul", "Pointwise", "Slice"]
