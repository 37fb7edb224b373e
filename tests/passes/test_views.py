import numpy as np
import pytest

from conrod import ops
from conrod.errors import InputError
from conrod.ir import sizes
from conrod.passes import optimise
from tests.passes.support import Case

N = sizes.symbol("n", 1)


def test_reshapes_merge_and_cancel():
    case = Case()
    flat = case.reshape(case.tensor(2, 6), (12,))
    assert case.optimised(case.reshape(flat, (3, 4)), case.reshape(flat, (2, 6))) == ["Reshape"]


def test_transposes_merge_and_cancel():
    case = Case()
    turned = case.transpose(case.tensor(3, 3, 3), (1, 2, 0))
    assert case.optimised(case.transpose(turned, (0, 2, 1)), case.transpose(turned, (2, 0, 1))) == ["Transpose"]


def test_a_transpose_of_unit_axes_is_a_reshape():
    case = Case()
    assert case.optimised(case.transpose(case.tensor(1, 4, 1, 5), (1, 0, 3, 2))) == ["Reshape"]


@pytest.mark.parametrize("first", [(1, 6, 2), (11, 6, -2)])
@pytest.mark.parametrize("second", [(2, 3, 1), (5, 2, -3), (5, 6, -1), (3, 0, 1)])
def test_slices_merge(first, second):
    case = Case()
    assert case.optimised(case.narrow(case.narrow(case.tensor(2, 12), 1, *first), 1, *second)) == ["Slice"]


def test_a_reversal_is_no_identity_but_two_are():
    case = Case()
    backwards = case.narrow(case.tensor(4), 0, 3, 4, -1)
    assert case.optimised(backwards, case.narrow(backwards, 0, 3, 4, -1)) == ["Slice"]


@pytest.mark.parametrize("batch", [1, 2, N])
def test_a_transpose_between_reshapes_of_its_leading_axes(batch):
    case = Case(n=2)
    turned = case.transpose(case.reshape(case.tensor(batch, 3, 4, 5), (batch * 3, 4, 5)), (0, 2, 1))
    assert case.optimised(case.reshape(turned, (batch, 3, 5, 4))) == ["Transpose"]


def test_a_reshape_that_joins_transposed_axes_stays():
    case = Case()
    turned = case.transpose(case.reshape(case.tensor(24), (2, 3, 4)), (0, 2, 1))
    assert case.optimised(case.reshape(turned, (2, 12))) == ["Reshape", "Transpose", "Reshape"]


def test_a_broadcast_sinks_below_slices_and_formulas():
    case = Case()
    wide = case.reshape(case.broadcast(case.tensor(1, 6), (5, 6)), (5, 1, 6))
    case.optimised(case.call("exp", case.narrow(case.narrow(wide, 0, 1, 3), 2, 2, 4)))
    assert case.operators[-1] == "Broadcast"
    assert case.nodes(ops.Pointwise)[0].output.type.elements == 4


def test_concatenations_flatten_along_one_axis_only():
    case = Case()
    a, b = case.tensor(2, 2), case.tensor(2, 2)
    alone = case.apply(ops.Concat(1), a, case.tensor(2, 0))
    column = case.apply(ops.Concat(0), case.apply(ops.Concat(0), alone, b), a)
    case.optimised(case.apply(ops.Concat(1), column, column))
    assert [len(node.inputs) for node in case.graph.nodes] == [3, 2]


@pytest.mark.parametrize(("cut", "operators"), [((3, 4), []), ((6, 2, -2), ["Slice"]), ((2, 2), ["Concat", "Slice"])])
def test_a_slice_within_one_part_reads_that_part(cut, operators):
    case = Case()
    assert case.optimised(case.narrow(case.apply(ops.Concat(0), case.tensor(3), case.tensor(4)), 0, *cut)) == operators


@pytest.mark.parametrize(
    ("indices", "is_regular"),
    [
        (2, True),
        (-1, True),
        ([1, 3, 5], True),
        ([4, 3, 2], True),
        ([-3, -2], True),
        ([[0, 1], [2, 3]], True),
        ([[1, 1], [4, 4]], True),
        ([2, 2, 2], True),
        ([0, 1, 3], False),
        ([-1, 0, 1], False),
        ([[0, 2], [1, 3]], False),
    ],
)
@pytest.mark.parametrize("size", [6, N])
def test_a_gather_of_regular_indices_is_a_view(indices, is_regular, size):
    case = Case(n=6)
    case.optimised(case.apply(ops.Gather(1), case.tensor(2, size, 3), case.constant(indices)))
    assert case.work == ([] if is_regular else ["Gather"])


@pytest.mark.parametrize(
    ("rows", "columns", "work"),
    [([[0], [1]], [[1, 2, 3]], []), ([[0, 1]], [[1], [2], [3]], ["Gather"]), ([0, 1], [0, 1], ["Gather"])],
)
def test_a_gather_along_two_axes(rows, columns, work):
    case = Case()
    case.optimised(case.apply(ops.Gather(0), case.tensor(3, 4), case.constant(rows), case.constant(columns)))
    assert case.work == work


def test_an_index_that_is_out_of_range_stays_an_error():
    case = Case()
    case.graph.outputs = {"y": case.apply(ops.Gather(0), case.tensor(3), case.constant([2, 3]))}
    with pytest.raises(InputError):
        ops.interpret(optimise(case.graph), case.feeds)


def test_a_gather_by_a_range_checks_its_length_before_the_run():
    case = Case(n=8)
    positions = case.reshape(case.apply(ops.Iota(case.tensor(N).shape[0])), (1, N))
    case.optimised(case.apply(ops.Gather(0), case.weights(8, 3), positions))
    assert case.work == []
    with pytest.raises(InputError, match="need an axis of size 9, but it has size 8"):
        ops.interpret(case.graph, {"x0": np.zeros(9, np.float32)})


def test_a_gather_by_stored_positions_is_a_view():
    case = Case(n=5)
    length = sizes.minimum(case.tensor(N).shape[0], 8)
    positions = case.narrow(case.constant(np.arange(8)[None]), 1, 0, length)
    case.optimised(case.apply(ops.Gather(0), case.weights(8, 3), positions))
    assert (case.work, list(case.graph.guards)) == ([], [])
