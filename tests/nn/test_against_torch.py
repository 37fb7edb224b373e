"""Every primitive's meaning, by PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest

from conrod import nn
from tests.solvers.harness import assert_agrees

torch = pytest.importorskip("torch")
F = torch.nn.functional


def wide(array):
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind not in "bi" else array)


def check(actual, expected, dtype=np.float32):
    assert_agrees(actual, expected.detach().numpy().astype(dtype))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 6, 21), (9, 2, 4), {"stride": 3, "padding": 2, "groups": 3}),
        ((2, 5, 9, 10), (7, 5, 3, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 3)}),
        ((1, 4, 5, 6, 4), (4, 1, 2, 3, 1), {"padding": (0, 1, 2), "groups": 4}),
    ],
)
def test_convolutions_and_their_gradients(normal, x_shape, w_shape, options):
    x, w, bias, rank = normal(*x_shape), normal(*w_shape), normal(w_shape[0]), len(x_shape) - 2
    tx, tw = wide(x).requires_grad_(), wide(w).requires_grad_()
    y = getattr(F, f"conv{rank}d")(tx, tw, wide(bias), **options)
    dy = normal(*y.shape)
    y.backward(wide(dy))
    check(nn.conv(x, w, bias=bias, **options), y)
    check(nn.conv_data_gradient(dy, w, x_shape=x.shape, **options), tx.grad)
    check(nn.conv_weight_gradient(dy, x, w_shape=w.shape, **options), tw.grad)

    bias, options = normal(x_shape[1]), options | {"output_padding": [(2,), (1, 2), 0][rank - 1]}
    expected = getattr(F, f"conv_transpose{rank}d")(wide(dy), tw, wide(bias), **options)
    check(nn.conv_transpose(dy, w, bias=bias, **options), expected)


def test_padding_may_differ_between_the_ends(normal):
    x, w = normal(1, 3, 6, 7), normal(4, 3, 2, 3)
    check(nn.conv(x, w, padding=((0, 1), 2)), F.conv2d(F.pad(wide(x), (2, 2, 0, 1)), wide(w)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_are_summed_in_float32_and_rounded_once(normal, dtype):
    # Whole numbers make every float32 sum exact, so any further rounding would show.
    x, w, bias = (np.rint(8 * normal(*shape)).astype(dtype) for shape in ((1, 40, 5, 5), (9, 40, 3, 3), (9,)))
    expected = F.conv2d(wide(x), wide(w), wide(bias), stride=2).numpy().astype(dtype)
    for constant in (False, True):
        assert_agrees(nn.conv(x, w, bias=bias, stride=2, constant_weights=constant), expected, exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_matmul(normal, dtype):
    x, w, bias = (normal(*shape, dtype=dtype) for shape in ((2, 1, 7, 19), (3, 19, 21), (21,)))
    check(nn.matmul(x, w, bias=bias), wide(x) @ wide(w) + wide(bias), dtype)


@pytest.mark.parametrize(
    ("key_heads", "mask_shape", "mask_type", "causal"),
    [
        (6, None, None, False),
        (1, None, None, True),
        (2, (2, 1, 1, 11), bool, True),
        (3, (6, 9, 11), np.float32, False),
        (2, (9, 11), bool, False),
    ],
)
def test_attention(normal, key_heads, mask_shape, mask_type, causal):
    q, k, v = normal(2, 6, 9, 16), normal(2, key_heads, 11, 16), normal(2, key_heads, 11, 20)
    added, mask = np.zeros((9, 11)), mask_shape and normal(*mask_shape)
    if mask_type is bool:
        mask = mask > -0.5
        mask[0] = False  # Then some queries see no key.
        added = np.where(mask, added, -np.inf)
    elif mask_type:
        added = added + mask
    if causal:
        added = np.where(np.tri(9, 11), added, -np.inf)
    expected = F.scaled_dot_product_attention(wide(q), wide(k), wide(v), wide(added), enable_gqa=True)
    check(nn.attention(q, k, v, mask=mask, causal=causal), expected)


def test_attention_takes_a_scale_and_aligns_causality_as_torch_does(normal):
    q, k = normal(1, 2, 3, 8), normal(1, 2, 7, 8)
    expected = F.scaled_dot_product_attention(wide(q), wide(k), wide(k), is_causal=True, scale=0.7)
    check(nn.attention(q, k, k, causal=True, scale=0.7), expected)


def test_pooling(normal):
    x = normal(2, 5, 10, 11)
    check(nn.max_pool(x, size=2), F.max_pool2d(wide(x), 2))
    check(
        nn.max_pool(x, size=3, stride=2, padding=1, dilation=(1, 2), ceil=True),
        F.max_pool2d(wide(x), 3, 2, 1, (1, 2), True),
    )
    for counts in (False, True):
        expected = F.avg_pool2d(wide(x), (3, 2), 2, 1, True, counts)
        check(nn.average_pool(x, size=(3, 2), stride=2, padding=1, ceil=True, count_padding=counts), expected)


def test_norms(normal):
    x, scale, bias, mean, variance = normal(3, 6, 4, 5), normal(6), normal(6), normal(6), np.abs(normal(6))
    affine, tx, wide_affine = {"scale": scale, "bias": bias}, wide(x), (wide(scale), wide(bias))
    expected = F.batch_norm(tx, wide(mean), wide(variance), *wide_affine, eps=0.1)
    check(nn.batch_norm(x, mean=mean, variance=variance, epsilon=0.1, **affine), expected)
    check(nn.batch_norm(x, **affine), F.batch_norm(tx, None, None, *wide_affine, training=True))
    check(nn.group_norm(x, groups=2, **affine), F.group_norm(tx, 2, *wide_affine))
    check(nn.layer_norm(x), F.layer_norm(tx, (5,)))
    scale, bias = normal(4, 5), normal(4, 5)
    check(nn.layer_norm(x, axis=2, scale=scale, bias=bias), F.layer_norm(tx, (4, 5), wide(scale), wide(bias)))
    for size in (3, 4):
        check(
            nn.local_response_norm(x, size=size, alpha=2, beta=0.6, k=1.5), F.local_response_norm(tx, size, 2, 0.6, 1.5)
        )


def test_softmax(normal):
    x = 5 * normal(3, 19, 4)
    check(nn.softmax(x), F.softmax(wide(x), -1))
    check(nn.softmax(x, axis=1, log=True), F.log_softmax(wide(x), 1))


@pytest.mark.parametrize(
    "function",
    [
        "relu",
        "leaky_relu",
        "elu",
        "gelu",
        "gelu_tanh",
        "sigmoid",
        "tanh",
        "silu",
        "softplus",
        "mish",
        "hard_sigmoid",
        "hard_swish",
    ],
)
def test_activations(normal, function):
    x = 3 * normal(101)
    expected = (
        F.gelu(wide(x), approximate="tanh")
        if function == "gelu_tanh"
        else getattr(F, function.replace("hard_", "hard"))(wide(x))
    )
    check(nn.activation(x, function=function), expected)
    if function in ("leaky_relu", "elu"):
        check(nn.activation(x, function=function, alpha=0.3), getattr(F, function)(wide(x), 0.3))


@pytest.mark.parametrize(
    ("kind", "directions", "options"),
    [
        ("rnn", 1, {"function": "relu"}),
        ("rnn", 2, {}),
        ("gru", 2, {"lengths": np.array([5, 2, 3])}),
        ("lstm", 1, {"constant_weights": True}),
        ("lstm", 2, {"lengths": np.array([1, 5, 4])}),
    ],
)
def test_recurrent_layers(normal, kind, directions, options):
    torch.manual_seed(0)
    extra = {"nonlinearity": "relu"} if "function" in options else {}
    layer = getattr(torch.nn, kind.upper())(7, 10, bidirectional=directions == 2, **extra)
    w, u, w_bias, u_bias = (
        np.stack([each.detach().numpy() for each in pair]) for pair in zip(*layer.all_weights, strict=True)
    )
    x = normal(5, 3, 7)
    states = {name: normal(directions, 3, 10) for name in (("hidden", "cell") if kind == "lstm" else ("hidden",))}
    packed = torch.nn.utils.rnn.pack_padded_sequence(wide(x), options.get("lengths", [5] * 3), enforce_sorted=False)
    sequence, finals = layer.double()(
        packed, tuple(map(wide, states.values())) if kind == "lstm" else wide(states["hidden"])
    )
    expected = [torch.nn.utils.rnn.pad_packed_sequence(sequence)[0], *(finals if kind == "lstm" else [finals])]
    results = getattr(nn, kind)(x, w, u, w_bias=w_bias, u_bias=u_bias, **states, **options)
    for result, wanted in zip(results, expected, strict=True):
        check(result, wanted)
