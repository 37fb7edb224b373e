import numpy as np
import pytest

from conrod import ops
from conrod.ir import DType, sizes
from tests.passes.support import LOWEST, Case

SHAPE = (2, 3, 5, 4)


def turn(case, k):
    return case.transpose(k, (*range(k.rank - 2), k.rank - 1, k.rank - 2))


def raw_scores(case, shape=SHAPE):
    return case.matmul(case.tensor(*shape), turn(case, case.tensor(*shape)))


def softmax(case, scores):
    return case.apply(ops.Softmax(scores.rank - 1), scores)


def attend(case, scores, shape=SHAPE):
    return case.matmul(softmax(case, scores), case.tensor(*shape))


def keep_with_an_empty_row(case):
    keep = np.tril(np.ones((5, 5), bool))
    keep[2] = False
    return case.given(keep)


def the_attention(case):
    assert not case.nodes(ops.MatMul | ops.Softmax)
    (node,) = case.nodes(ops.Attention)
    return node


@pytest.mark.parametrize("shape", [SHAPE, SHAPE[1:], SHAPE[2:]])
@pytest.mark.parametrize("places", [(), ("q",), ("k",), ("turned",), ("scores",), ("q", "turned", "scores")])
def test_scales_are_absorbed_wherever_they_are(shape, places):
    case = Case()

    def scaled(place, x):
        return case.call("div", x, 3) if place in places else x

    q, k = scaled("q", case.tensor(*shape)), scaled("k", case.tensor(*shape))
    case.optimised(attend(case, scaled("scores", case.matmul(q, scaled("turned", turn(case, k)))), shape))
    assert case.work == ["Attention"]
    assert the_attention(case).op == ops.Attention(pytest.approx(3.0 ** -len(places)))


def test_keys_turned_by_way_of_rank_three():
    case = Case()
    q, k = case.tensor(*SHAPE), case.tensor(*SHAPE)
    turned = case.reshape(turn(case, case.reshape(k, (6, 5, 4))), (2, 3, 4, 5))
    assert case.optimised(attend(case, case.matmul(q, case.call("mul", turned, 0.5)))) == ["Attention"]


def test_masks_are_summed_and_scaled_like_the_scores():
    case = Case()
    scores = case.call("mul", case.call("add", case.tensor(5, 5), raw_scores(case)), 0.3)
    case.optimised(attend(case, case.call("add", scores, case.tensor(2, 1, 1, 5))))
    assert the_attention(case).inputs[3].shape == (2, 1, 5, 5)


@pytest.mark.parametrize(("fill", "is_absorbing"), [(LOWEST, True), (-np.inf, True), (-1e4, False), (0, False)])
@pytest.mark.parametrize("keeps_where_true", [True, False])
def test_a_selecting_mask_becomes_additive_only_if_its_fill_absorbs(fill, is_absorbing, keeps_where_true):
    case = Case()
    scores = case.call("add", raw_scores(case), case.tensor(5))
    choices = (scores, fill) if keeps_where_true else (fill, scores)
    y = attend(case, case.call("select", keep_with_an_empty_row(case), *choices))
    assert ("Attention" in case.optimised(y)) == is_absorbing


@pytest.mark.parametrize(("replacement", "is_recognised"), [(0, True), (0.2, False)])
def test_rows_of_nan_set_to_zero(replacement, is_recognised):
    case = Case()
    mask = case.call("select", keep_with_an_empty_row(case), case.constant(0, DType.float32), -np.inf)
    weights = softmax(case, case.call("add", raw_scores(case), mask))
    weights = case.call("select", case.call("ne", weights, weights), replacement, weights)
    case.optimised(case.matmul(weights, case.tensor(*SHAPE)))
    assert [node.op.nan_rows_to_zero for node in case.nodes(ops.Attention)] == [True] * is_recognised


def test_layers_share_one_small_mask():
    case = Case()
    keep = case.broadcast(case.flags(2, 1, 1, 5), (2, 3, 5, 5))
    case.optimised(*(attend(case, case.call("select", keep, raw_scores(case), LOWEST)) for _ in range(3)))
    assert case.work == ["Pointwise", "Attention", "Attention", "Attention"]
    assert {node.inputs[3].shape for node in case.nodes(ops.Attention)} == {(2, 1, 1, 5)}


def test_layers_share_one_constant_mask():
    case = Case()
    causal = np.broadcast_to(np.tril(np.ones((5, 5), bool)), (2, 3, 5, 5))
    case.optimised(*(attend(case, case.call("select", case.constant(causal), raw_scores(case), LOWEST)) for _ in "ab"))
    (mask,) = {node.inputs[3] for node in case.nodes(ops.Attention)}
    assert mask.shape == (1, 1, 5, 5)


def test_a_mask_of_zeros_is_dropped():
    case = Case()
    case.optimised(attend(case, case.call("add", raw_scores(case), case.constant(np.zeros((2, 1, 5, 5), "f")))))
    assert len(the_attention(case).inputs) == 3


def test_heads_that_are_split_only_for_the_mask():
    case = Case()
    masked = case.call("add", case.reshape(raw_scores(case, (6, 5, 4)), (2, 3, 5, 5)), case.tensor(2, 1, 5, 5))
    case.optimised(attend(case, case.reshape(masked, (6, 5, 5)), (6, 5, 4)))
    assert case.work == ["Attention"]


def test_a_mask_that_widens_the_scores():
    case = Case()
    scores = case.matmul(case.tensor(1, 3, 1, 4), case.tensor(1, 3, 4, 1))
    case.optimised(attend(case, case.call("add", scores, case.tensor(2, 1, 5, 5)), (1, 3, 5, 4)))
    assert the_attention(case).output.shape == SHAPE


@pytest.mark.parametrize(("batch", "mask_batch"), [(2, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_mask_with_sizes_of_its_own(batch, mask_batch, is_expanded):
    b, s, c, t = (sizes.symbol(name, 1) for name in "bsct")
    case = Case(b=batch, s=5, c=mask_batch, t=5)
    shape = (b, 3, s, 4)
    mask = case.broadcast(case.tensor(c, 1, 1, t), (c, 1, t if is_expanded else 1, t))
    case.optimised(attend(case, case.call("add", raw_scores(case, shape), mask), shape))
    assert the_attention(case).inputs[3].shape == (c, 1, 1, t)
    assert case.work == ["Attention"]


@pytest.mark.parametrize("fault", ["axis", "log", "weights are read", "scores are read", "negative", "capped"])
def test_what_only_resembles_attention(fault):
    case = Case()
    scores = raw_scores(case)
    logits = {"negative": case.call("mul", scores, -1), "capped": case.call("tanh", scores)}.get(fault, scores)
    weights = case.apply(ops.Softmax(2 if fault == "axis" else 3, log=fault == "log"), logits)
    read = {"weights are read": [weights], "scores are read": [scores]}.get(fault, [])
    assert "Attention" not in case.optimised(case.matmul(weights, case.tensor(*SHAPE)), *read)
