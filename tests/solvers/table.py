"""The one table of cases that every solver is checked against."""

import itertools

import numpy as np

from conrod import ops
from conrod.ir import DType
from conrod.ops.bits import Reinterpret
from conrod.ops.scalars import call, cast
from tests.solvers import backward, images, integer, lookups, narrow, recurrences, transformers
from tests.solvers.blocks import blocks
from tests.solvers.case import Input, image, row, sample, window
from tests.solvers.shuffled import shuffled

F16, BF16, F8, F32, F64 = DType.float16, DType.bfloat16, DType.float8_e5m2, DType.float32, DType.float64
BOOL, I4, I8, U8, I32, I64 = DType.bool, DType.int4, DType.int8, DType.uint8, DType.int32, DType.int64

TAILS = [37, *range(1, 37), *range(38, 68), 127, 128, 129, 143, 200]  # Every tail of four 16-lane vectors.
SOME = [5, 1, 2, 3, 7, 16, 17]
SIDES = [9, *range(3, 9), *range(10, 20)]


def formula(function):
    return lambda builder, *inputs, **_: builder.pointwise(function, *inputs)


def pointwise():
    copy, add = formula(lambda x: x), formula(lambda x, y: call("add", x, y))
    affine = formula(lambda x, scale, shift: call("add", call("mul", x, scale), shift))
    matrix = {"m": [19, *SOME, 8, 9, 31, 32, 33, 150], "n": TAILS}
    yield row("add", add, ("n",), ("n",), over={"n": [*TAILS, 0]})
    yield row("add-scalars", add, (), ())
    yield row("add-large", add, (3, "n"), (3, "n"), over={"n": [40_001, 5]})
    yield row("add-bias", add, ("m", "n"), ("n",), over=matrix)
    yield row("add-outer", add, ("m", 1), (1, "n"), over=matrix)
    yield row("add-many-axes", add, (7, 1, 9, 1, 11), (13, 1, 30, 11))
    yield row(
        "add-free-broadcast",
        add,
        ("a", "b"),
        ("c", "d"),
        over={"a": [3, 1, 3], "b": [21, 21, 1], "c": [1, 3, 3], "d": [1, 21, 21, 1]},
    )
    yield row("add-transposed", add, ("m", "n"), Input(("m", "n"), layout="transposed"), over=matrix)
    for layout in ("transposed", "padded", "stepped", "reversed", "repeated"):
        yield row(f"copy-{layout}", copy, Input((2, "m", "n"), layout=layout), over=matrix, exact=True)
    yield row("copy-into-stepped", copy, (5, 37), result="stepped", exact=True)
    yield row("copy-transposed-beyond-the-cache", copy, Input((733, 750), layout="transposed"), exact=True)
    yield row("copy-transposed-large", copy, Input((300, 333), layout="transposed"), exact=True)
    for channels in (2, 3, 4, 6, 7, 24):
        shape, pixels = (2, channels, 3, "n"), {"n": [37, *range(1, 20), 3000]}
        yield row(f"to-channels-last-{channels}", copy, shape, result="channels_last", over=pixels, exact=True)
        yield row(f"from-channels-last-{channels}", copy, image(*shape), over=pixels, exact=True)
    yield row("to-padded-channels", copy, (1, 3, 5, 21), result="padded_channels", exact=True)
    yield row("short-rows", affine, ("n", 3), (3,), ("n", 1), over={"n": TAILS})
    yield row("short-padded-rows", add, Input((50, 3), layout="padded"), (3,))
    for dtype in (BOOL, I4, U8, F8, F16, BF16, I64, F64):
        yield row(f"copy-{dtype}", copy, Input((3, 37), dtype, "padded"), exact=True)
        yield row(f"transpose-{dtype}", copy, Input((19, 37), dtype, "transposed"), exact=True)
    scale_bytes = formula(lambda x, scale: call("mul", cast(x, F32), scale))
    yield row("bytes-to-planes", scale_bytes, image(1, 3, 9, 11, dtype=U8), (3, 1, 1))
    choose = formula(lambda x, mask, y: call("select", mask, x, y))
    yield row("select", choose, (4, "n"), Input(("n",), BOOL), (4, 1), over={"n": TAILS}, exact=True)
    yield row("compare", formula(lambda x, y: call("lt", x, y)), Input((9, 21), I64), Input((9, 21), I64, "transposed"))
    yield row("divide-integers", formula(lambda x, y: call("div", x, y)), Input((37,), I32), Input((37,), I32))
    long = formula(lambda x: call("tanh", call("exp", call("sigmoid", call("erf", x)))))
    yield row("long-formula-transposed", long, Input((19, 37), layout="transposed"))
    yield row("reinterpret", Reinterpret(I32), Input((3, 37), layout="padded"))
    yield row("dropout", ops.Dropout(0.5), (3, 37), exact=True)
    for dtype, shape in ((F32, (2, 19, 5, 7)), (F16, (4, 19))):
        variance = Input((19,), dtype, values=lambda rng, shape: rng.random(shape) + 0.1)
        statistics = [*[Input((19,), dtype, constant=True)] * 3, variance]
        yield row(f"batch-norm-{dtype}", ops.BatchNorm(1e-5), image(*shape, dtype=dtype), *statistics)


def groups():
    """What all operators on groups of elements must get right, for each of them."""
    operators = {
        "layer-norm": lambda axis: ops.Normalize((axis,), 1e-2),
        "rms-norm": lambda axis: ops.Normalize((axis,), 1e-5, centered=False),
        "softmax": ops.Softmax,
        "log-softmax": lambda axis: ops.Softmax(axis, log=True),
        "sum": lambda axis: ops.Reduce("sum", (axis,)),
        "max": lambda axis: ops.Reduce("max", (axis,)),
        "argmax": lambda axis: ops.ArgReduce("max", axis),
        "cumsum": ops.CumSum,
    }
    for name, make in operators.items():
        fuses = name not in ("argmax", "cumsum")
        yield row(
            f"{name}-along", make(1), ("m", "n"), over={"m": SOME, "n": TAILS}, epilogue="affine" if fuses else None
        )
        yield row(
            f"{name}-across", make(1), (2, "m", "n"), over={"m": SOME, "n": TAILS}, epilogue="rows" if fuses else None
        )
        yield row(f"{name}-large-along", make(1), (50, 4500))
        yield row(f"{name}-large-across", make(0), (300, 333))
        for layout in sample(("transposed", "padded", "stepped", "reversed", "repeated"), 2, name):
            yield row(f"{name}-{layout}", make(1), Input((19, 37), layout=layout), poison=layout != "repeated")
        for dtype, axis in sample(itertools.product((F16, BF16, F64), (0, 1)), 2, name):
            yield row(f"{name}-{dtype}-axis{axis}", make(axis), Input((19, 37), dtype))


def normalisation():
    far = Input((5, 384), values=lambda rng, shape: 20 + rng.standard_normal(shape))
    for axis in (0, 1):
        level = Input((37, 37), values=lambda rng, shape: np.full(shape, 0.1))
        yield row(f"norm-of-equal-elements-axis{axis}", ops.Normalize((axis,), 1e-12), level, poison=False)
    spike = Input((5, 384), values=lambda rng, shape: rng.standard_normal(shape) + 1000 * (np.arange(384) == 0))
    yield row("layer-norm-first-far-from-the-rest", ops.Normalize((1,), 1e-12), spike)
    yield row("layer-norm-far-from-zero", ops.Normalize((1,), 1e-12), far)
    yield row(
        "layer-norm-two-axes",
        ops.Normalize((1, 2), 1e-5),
        Input((3, 5, 37), layout="padded"),
        epilogue="gelu",
        poison=False,
    )
    for layout in ("plain", "channels_last", "padded_channels"):
        x = Input((2, 35, "h", 9), layout=layout)
        yield row(
            f"instance-norm-{layout}",
            ops.Normalize((2, 3), 1e-5),
            x,
            epilogue="channels",
            result=layout,
            over={"h": SIDES},
        )

    def group_norm(builder, x):
        return builder.apply(ops.Normalize((2, 3, 4), 1e-5), builder.reshape(x, (2, 4, 6, 9, 11)))

    yield row("group-norm", group_norm, image(2, 24, 9, 11))

    def masked(rng, shape):
        scores = np.where(rng.random(shape) < 0.5, -np.inf, 30 * rng.standard_normal(shape))
        scores[1], scores[:, 2] = -np.inf, -np.inf
        return scores

    for axis, log in itertools.product((0, 1), (False, True)):
        yield row(f"softmax-masked-axis{axis}-log{log}", ops.Softmax(axis, log), Input((21, 37), values=masked))
    yield row("softmax-channels", ops.Softmax(1), image(2, 21, 5, 7), epilogue="residual")


def reductions():
    yield row(
        "global-mean",
        ops.Reduce("mean", (2, 3)),
        image(2, "c", "h", 7),
        over={"c": TAILS, "h": SIDES},
        epilogue="channels",
    )
    yield row("global-mean-large", ops.Reduce("mean", (2, 3)), image(1, 96, 56, 56))
    yield row("mean-scattered-axes", ops.Reduce("mean", (0, 2, 4)), (3, 4, 5, 6, 7))
    yield row("mean-of-scattered-axes-across", ops.Reduce("mean", (0, 2)), (3, 4, 5, 21))
    yield row("sum-of-pairs", ops.Reduce("sum", (1,)), ("m", 2), over={"m": TAILS}, epilogue="relu")
    yield row("sum-of-no-axes", ops.Reduce("sum", ()), (3, 21), exact=True)
    yield row("sum-of-a-scalar", ops.Reduce("sum", ()), (), exact=True)
    # Equal terms round the same way at every step, so that the errors of a naive sum add up.
    tenths = lambda rng, shape: np.full(shape, 0.1)  # noqa: E731
    yield row("sum-long", ops.Reduce("sum", (0,)), Input((1_000_003,), values=tenths), poison=False)
    yield row("sum-long-across", ops.Reduce("sum", (0,)), Input((100_003, 5), values=tenths), poison=False)
    yield row("cumsum-long", ops.CumSum(0), Input((100_003,), values=tenths), poison=False)
    for kind, axis in itertools.product(("sum", "mean", "prod", "min"), (0, 1)):
        yield row(
            f"{kind}-maybe-empty-axis{axis}",
            ops.Reduce(kind, (axis,)),
            ("m", "n"),
            over={"m": [0, 5, 5], "n": [19, 0, 19]},
        )
    for kind, dtype, axis in sample(
        itertools.product(("sum", "prod", "max", "min"), (I4, I8, U8, I32, I64), (0, 1)), 12
    ):
        yield row(f"{kind}-{dtype}-axis{axis}", ops.Reduce(kind, (axis,)), Input((19, 137), dtype), epilogue="relu")
    for kind, axis in itertools.product(("max", "min"), (0, 1)):
        rare = Input((21, 37), BOOL, values=lambda rng, shape, kind=kind: (rng.random(shape) < 0.03) == (kind == "max"))
        yield row(f"{kind}-bool-axis{axis}", ops.Reduce(kind, (axis,)), rare)
    for kind, last, axis, dtype in sample(
        itertools.product(("max", "min"), (False, True), (0, 1), (F32, I8, I64, BOOL)), 10
    ):
        ties = Input((21, 137), dtype, values=lambda rng, shape: rng.integers(-3, 1, shape))
        yield row(f"arg{kind}-ties-last{last}-axis{axis}-{dtype}", ops.ArgReduce(kind, axis, last), ties)
    yield row("cumsum-integers", ops.CumSum(1), Input((2, 37), I64))


def pooling():
    windows = {
        "3x3-stride2": (window((3, 3), 2, 1), False),
        "2x2": (window((2, 2), 2), False),
        "ceil": (window((3, 2), (2, 3), (1, 0), (0, 1)), True),
        "dilated": (window((2, 3), 1, 2, dilation=(3, 2)), False),
        "5x5": (window((5, 5), 1, 2), False),
        "only-padding": (window((2, 2), 1, 3), False),
    }
    for (name, (shape, ceil)), kind in itertools.product(windows.items(), ("max", "mean", "padded-mean")):
        op = ops.Pool(kind.removeprefix("padded-"), shape, ceil, kind == "padded-mean")
        yield row(f"pool-{kind}-{name}", op, image(2, 21, 9, 10), exact=kind == "max")
    for kind in ("max", "mean"):
        op = ops.Pool(kind, window((3, 3), 2, 1), ceil=True, count_padding=True)
        yield row(
            f"pool-{kind}", op, image(2, "c", "h", "w"), over={"c": TAILS, "h": SIDES, "w": SOME}, epilogue="channels"
        )
        yield row(f"pool-{kind}-1d", ops.Pool(kind, window((4,), 3, 1, 2)), (2, 3, 37), epilogue="residual")
        yield row(f"pool-{kind}-3d", ops.Pool(kind, window((2, 3, 2), (1, 2, 2), 1)), image(1, 19, 4, 7, 6))
        yield row(
            f"pool-{kind}-large", ops.Pool(kind, window((3, 3), 2, 1)), Input((1, 64, 57, 56), layout="padded_channels")
        )
    yield row("pool-whole-image", ops.Pool("mean", window((40, 40))), image(1, 130, 40, 40))
    for dtype in (I8, U8, F16, F64):
        yield row(f"pool-{dtype}", ops.Pool("max", window((3, 3), 2, 1)), image(1, 21, 7, 8, dtype=dtype), exact=True)

    def same_padding(builder, x, n):
        return builder.apply(ops.Pool("mean", window((3,), 2, (n % 2,), (1,)), count_padding=True), x)

    yield row("pool-free-padding", same_padding, image(1, 5, "n"), over={"n": SIDES})


def movement():
    def index(shape, size, dtype=I64, **options):
        return Input(
            shape, dtype, values=lambda rng, shape: rng.integers(-size * dtype.is_signed, size, shape), **options
        )

    yield row("embedding", ops.Gather(0), (50, "n"), index((2, "m"), 50), over={"n": TAILS, "m": SOME}, exact=True)
    yield row(
        "embedding-large", ops.Gather(0), Input((99, 384), constant=True), index((200,), 99, I32), epilogue="residual"
    )
    yield row(
        "gather-elements", ops.Gather(1), ("m", 50), index(("n",), 50), over={"n": TAILS, "m": SOME}, epilogue="bias"
    )
    yield row("gather-one", ops.Gather(1), (3, 5, 21), index((), 5), exact=True)
    yield row("gather-scalar", ops.Gather(0), (5,), index((), 5), exact=True)
    yield row("gather-pairs", ops.Gather(1), (2, 5, 6, 21), index((4, 1), 5), index((7,), 6, I8), exact=True)
    yield row(
        "gather-points", ops.Gather(0), (5, 6), index((4, 9), 5, U8), index((4, 9), 6, layout="transposed"), exact=True
    )
    yield row(
        "gather-pixels",
        ops.Gather(2),
        image(1, 21, 5, 6),
        index((10, 1), 5),
        index((12,), 6),
        result="channels_last",
        exact=True,
    )
    for layout in ("transposed", "reversed"):
        yield row(f"gather-{layout}", ops.Gather(0), Input((9, 21), layout=layout), index((7,), 9), exact=True)
    for dtype in (BOOL, U8, F16, I64):
        yield row(f"gather-{dtype}", ops.Gather(0), Input((9, 21), dtype), index((7,), 9), exact=True)

    for mode in ("constant", "edge", "reflect", "wrap"):
        yield row(
            f"pad-{mode}", ops.Pad((2, 3), (1, 7), mode, 1.5), ("m", "n"), over={"m": SOME, "n": TAILS}, exact=True
        )
        spatial = ops.Pad((0, 0, 1, 2), (0, 0, 2, 1), mode, -2)
        for layout, channels in (("channels_last", 3), ("padded_channels", 21)):
            x = Input((2, channels, 5, 6), layout=layout)
            yield row(f"pad-{mode}-{layout}", spatial, x, result="channels_last", exact=True)
        crossing = {"result": "channels_last", "over": {"c": [21, 3], "w": SIDES}}
        yield row(f"pad-{mode}-to-channels-last", spatial, (2, "c", 5, "w"), exact=True, **crossing)
        yield row(f"pad-{mode}-large", spatial, image(1, 32, 60, 61), result="channels_last", exact=True)
        yield row(f"pad-{mode}-outer", ops.Pad((4, 0, 0), (9, 0, 0), mode, 7), Input((3, 4, 5), I8, "transposed"))
    yield row("pad-long", ops.Pad((70_000,), (3,)), (50_001,), exact=True)
    yield row("pad-nothing", ops.Pad((0, 0), (0, 0)), (3, 21), exact=True)
    yield row("pad-bool", ops.Pad((1, 2), (3, 4), value=1), Input((3, 21), BOOL))
    yield row(
        "pad-by-size",
        lambda b, x, n, m: b.apply(ops.Pad((m, 0), (1, m)), x),
        ("n", "m"),
        over={"n": [3, 0, 2], "m": [19, 2, 0]},
        exact=True,
    )

    yield row("iota", lambda b, x, n: b.apply(ops.Iota(n)), Input(("n",), U8), over={"n": [*TAILS, 70_001]})
    for dtype in (I32, I64):
        make = lambda b, x, n, dtype=dtype: b.apply(ops.Sizes((n, 2, n * n - 9, n // 2), (2, 2), dtype))  # noqa: E731
        yield row(f"sizes-{dtype}", make, ("n",), over={"n": SOME})


def matrix_products():
    op, rows = ops.MatMul(), [13, *range(1, 13), *range(14, 32), 50]
    for constant in (True, False):
        kind = "weights" if constant else "tensors"
        yield row(
            f"matmul-{kind}-rows", op, ("m", 40), Input((40, 72), constant=constant), over={"m": rows}, epilogue="bias"
        )
        for n in sample(TAILS, 3, kind):
            yield row(
                f"matmul-{kind}-columns{n}",
                op,
                (17, n % 23 + 1),
                Input((n % 23 + 1, n), constant=constant),
                epilogue="residual",
            )
        b = Input((200, 210), layout="transposed", constant=constant)
        yield row(f"matmul-{kind}-large", op, (2, 50, 200), b, epilogue="gelu", poison=False)
        yield row(f"matmul-{kind}-deep", op, (20, 2100), Input((2100, 70), constant=constant), epilogue="residual")
        yield row(f"matmul-{kind}-one-row", op, (1, 520), Input((520, 1000), constant=constant), epilogue="bias")
        yield row(f"matmul-{kind}-one-column", op, (37, 50), Input((50, 1), constant=constant), epilogue="rows")
        yield row(
            f"matmul-{kind}-batched", op, (2, 3, 9, 20), Input((3, 20, 35), constant=constant), epilogue="channels"
        )
    yield row(
        "matmul-sequences",
        op,
        ("b", "m", 48),
        Input((48, 96), constant=True),
        over={"b": [2, 1, 3], "m": rows},
        epilogue="residual",
    )
    yield row(
        "matmul-free", op, ("m", "k"), ("k", "n"), over={"m": rows, "k": [*SOME, 0, 300], "n": TAILS}, epilogue="bias"
    )
    yield row("matmul-free-batches", op, ("a", 7, 9), ("b", 9, 21), over={"a": [3, 1, 3], "b": [3, 3, 1]})
    yield row("matmul-broadcast", op, (2, 1, 7, 9), (3, 9, 21), epilogue="rows")
    yield row("matmul-weights-first", op, Input((35, 20), constant=True), (2, 20, 50), epilogue="rows")
    yield row("matmul-empty-depth", op, (5, 0), (0, 21), epilogue="bias")
    yield row(
        "matmul-heads",
        op,
        Input((2, 3, 19, 16), layout="heads_inside"),
        Input((2, 3, 16, 19), layout="transposed"),
        result="heads_inside",
    )
    for layout in ("transposed", "padded", "stepped", "reversed", "repeated"):
        yield row(
            f"matmul-{layout}", op, Input((15, 21), layout=layout), Input((21, 37), layout=layout), result="padded"
        )
    yield row("matmul-into-transposed", op, (15, 21), (21, 37), result="transposed", epilogue="bias")
    for dtype in (F16, BF16, F64, I8, I32, I64):
        yield row(f"matmul-{dtype}", op, Input((5, 21), dtype), Input((21, 37), dtype), epilogue="bias")


def convolutions():
    def conv(name, x, filters, shape, groups=1, *, op=ops.Conv, constant=True, **options):
        x = x if isinstance(x, Input) else image(*x)
        sides = (filters, x.shape[1] // groups) if op is ops.Conv else (x.shape[1], filters // groups)
        return row(name, op(shape, groups), x, Input((*sides, *shape.size), x.dtype, constant=constant), **options)

    one, three, free = window((1, 1)), window((3, 3), 1, 1), {"b": [1, 2], "h": SIDES, "w": [11, *range(3, 32)]}
    yield conv("conv-1x1", ("b", 24, "h", "w"), 40, one, over=free, epilogue="residual")
    yield conv("conv-1x1-stride2", ("b", 24, "h", "w"), 40, window((1, 1), 2), over=free, epilogue="channels")
    yield conv("conv-1x1-padded", (1, 8, 5, 6), 20, window((1, 1), 1, 1), epilogue="channels")
    yield conv("conv-1x1-deep", (1, 1100, 7, 7), 70, one, epilogue="residual")
    yield conv("conv-1x1-one-pixel", (2, 50, 1, 1), 70, one, epilogue="channels")
    yield conv("conv-3x3", ("b", 32, "h", "w"), 48, three, over=free, epilogue="residual")
    yield conv("conv-3x3-large", (1, 64, 28, 30), 64, three, epilogue="channels")
    yield conv("conv-3x3-deep", (1, 272, 7, 7), 80, three, epilogue="residual")
    yield conv("conv-3x3-unpadded", (2, 32, 13, 12), 32, window((3, 3)))
    yield conv("conv-3x3-lopsided", (1, 32, 12, 13), 32, window((3, 3), 1, (0, 2), (1, 0)), epilogue="rows")
    yield conv("conv-3x3-tiny-image", (3, 32, 1, 2), 32, three, epilogue="bias")
    yield conv("conv-3x3-wide-padding", (1, 16, 4, 5), 16, window((3, 3), 1, 4), epilogue="channels")
    yield conv("conv-3x3-stride2", ("b", 20, "h", "w"), 36, window((3, 3), 2, 1), over=free, epilogue="channels")
    yield conv("conv-5x5-stride2", (2, 17, 14, 19), 20, window((5, 5), 2, 2, 1), epilogue="residual")
    yield conv("conv-3x2-mixed-strides", (1, 9, 14, 19), 20, window((3, 2), (1, 2), 1), epilogue="channels")
    yield conv("conv-4x4-stacked", Input((2, 2, 15, 18)), 19, window((4, 4), 2, (1, 0), (0, 3)), epilogue="residual")
    yield conv("conv-1d-stacked", (2, 5, "n"), 19, window((7,), 2, 3), over={"n": TAILS})
    yield conv("conv-3x3-dilated", (1, 20, 13, 14), 36, window((3, 3), 1, 2, dilation=2), epilogue="gelu", poison=False)
    long, wide = {"b": [1, 3], "w": [300, 30, 31, 129]}, window((9, 11), 1, (4, 7), (4, 1))
    yield conv("conv-long-mono", Input(("b", 1, "w")), 1, window((70,), 1, 33, 9), over=long, epilogue="bias")
    yield conv("conv-long-dense", ("b", 20, "w"), 37, window((33,), 1, 16), over=long, epilogue="channels")
    yield conv("conv-wide-depthwise", ("b", 21, "h", "w"), 21, wide, 21, over=free, epilogue="channels")
    yield conv("conv-uneven", (2, 5, 13, 17), 19, window((2, 5), (3, 2), (0, 3), (2, 1), (2, 1)))
    for filters in sample(TAILS, 3):
        yield conv(f"conv-3x3-filters{filters}", (1, filters % 29 + 1, 6, 9), filters, three, epilogue="channels")
    for layout in ("plain", "channels_last"):
        x = Input(("b", 3, "h", "w"), layout=layout)
        yield conv(f"conv-first-7x7-{layout}", x, 64, window((7, 7), 2, 3), over=free, epilogue="channels")
    yield conv("conv-first-3x3", Input((1, 3, 64, 66)), 32, window((3, 3), 2, 0, 1), epilogue="channels")
    yield conv("conv-patches", Input((1, 3, 32, 48)), 40, window((16, 16), 16), epilogue="channels")
    for name, shape in (("1x1", one), ("3x3", three)):
        x = Input((2, 32, 9, 10), layout="padded_channels")
        yield conv(f"conv-{name}-padded-rows", x, 35, shape, result="padded_channels", epilogue="residual")
        yield conv(f"conv-{name}-computed-weights", (1, 32, 9, 10), 35, shape, constant=False)
    yield conv("conv-to-three", ("b", 9, "h", "w"), 3, three, over=free, epilogue="residual")
    yield conv("conv-to-one", (2, 3, "n"), 1, window((9,), 3, 4, 7, 2), over={"n": TAILS[6:]}, epilogue="bias")
    yield conv("conv-to-few-grouped", (1, 4, 4, 5, 41), 6, window((2, 3, 2), (1, 2, 2)), 2, epilogue="channels")
    spaced = window((3, 3), 1, (3, 1), dilation=(3, 2))
    yield conv("conv-dilated", ("b", 16, "h", "w"), 20, spaced, over=free, epilogue="residual")
    yield conv("conv-1d-dilated", (2, 32, "n"), 32, window((7,), 1, 36, dilation=12), over={"n": TAILS})
    yield conv("conv-1d", (2, 12, "n"), 20, window((5,), 2, 2), over={"n": TAILS}, epilogue="channels")
    yield conv("conv-1d-causal", Input((1, 12, 50)), 20, window((3,), 1, 8, 0, 4))
    yield conv("conv-3d", (1, 6, 5, 6, 7), 20, window((3, 3, 3), (1, 2, 1), 1), epilogue="channels")
    yield conv("conv-grouped", (2, 24, 7, 9), 60, three, 3, epilogue="residual")
    yield conv("conv-grouped-narrow", (1, 32, 7, 9), 32, window((3, 3), 2, 1), 8, epilogue="channels")
    yield conv("conv-grouped-1x1", (1, 32, 7, 9), 64, one, 2, epilogue="channels")
    yield conv("conv-grouped-to-one", (1, 38, 7, 9), 19, three, 19)
    for stride in (1, 2):
        yield conv(
            f"depthwise-stride{stride}",
            ("b", 40, "h", "w"),
            40,
            window((3, 3), stride, 1),
            40,
            over=free,
            epilogue="channels",
        )
    for channels in sample(TAILS, 3, "depthwise"):
        yield conv(f"depthwise-channels{channels}", (1, channels, 6, 9), channels, three, channels, epilogue="residual")
    yield conv("depthwise-large", (1, 96, 40, 41), 96, window((3, 3), 2, 0, 1), 96, epilogue="channels")
    yield conv("depthwise-7x7", Input((1, 35, 9, 16), layout="padded_channels"), 35, window((7, 7), 1, 3), 35)
    yield conv("depthwise-dilated", (1, 35, 9, 16), 35, window((5, 5), 1, 4, dilation=2), 35, constant=False)
    yield conv("depthwise-doubling", (1, 19, 7, 9), 38, three, 19, epilogue="channels")
    yield conv("groups-of-2", (1, 22, 6, 7), 22, window((3, 5), 1, 1), 11, epilogue="channels")
    yield conv("groups-of-4", ("b", 76, "h", "w"), 76, three, 19, over=free, epilogue="residual")
    yield conv("groups-of-8", (2, 40, 9, 10), 40, window((3, 3), 2, 1), 5, epilogue="channels")
    yield conv("depthwise-1d", (2, 35, 50), 35, window((4,), 1, 3, 0), 35)
    yield conv("depthwise-3d", (1, 19, 4, 5, 6), 19, window((3, 3, 3), 1, 1), 19)
    for dtype in (F16, F64, I32):
        yield conv(f"conv-{dtype}", image(1, 6, 7, 8, dtype=dtype), 20, three, 2, epilogue="channels")

    def same_padding(builder, x, w, h):
        return builder.apply(ops.Conv(window((3, 3), 2, (h % 2, 1), 1)), x, w)

    yield row(
        "conv-free-padding", same_padding, image(1, 8, "h", 9), Input((20, 8, 3, 3), constant=True), over={"h": SIDES}
    )

    transposed = {"op": ops.ConvTranspose}
    yield conv("deconv-2x2", ("b", 12, "h", "w"), 20, window((2, 2), 2), over=free, epilogue="channels", **transposed)
    yield conv("deconv-4x4", (1, 32, 20, 21), 70, window((4, 4), 2, 1), epilogue="residual", **transposed)
    yield conv(
        "deconv-uneven",
        Input((2, 5, 4, 6)),
        7,
        window((3, 2), (2, 3), (1, -1), (-2, 1), (2, 3)),
        constant=False,
        **transposed,
    )
    yield conv("deconv-grouped", (1, 12, 5, 6), 18, window((3, 3), 2, 1, 0), 3, **transposed)
    yield conv("deconv-depthwise", (1, 19, 5, 6), 19, window((4, 4), 2, 1), 19, **transposed)
    uneven = window((3, 4), (4, 2), (1, 3), (-2, 0), (2, 3))
    yield conv("deconv-depthwise-gaps", ("b", 70, "h", "w"), 70, uneven, 70, over=free, epilogue="rows", **transposed)
    yield conv("deconv-to-one", (1, 19, 5, 6), 1, window((4, 4), 2, 1), **transposed)
    yield conv("deconv-1d", image(2, 6, 21, dtype=F64), 5, window((5,), 3, 2), **transposed)
    odd, sparse = window((3, 3), 2, 1, 0), window((1, 2), (2, 3), 0, -1)
    yield conv("deconv-3x3", ("b", 9, "h", "w"), 36, window((3, 3), 2, 1), over=free, epilogue="residual", **transposed)
    yield conv("deconv-3x3-deep", (1, 1100, 3, 4), 40, odd, epilogue="channels", **transposed)
    yield conv("deconv-gaps", ("b", 9, "h", "w"), 21, sparse, over=free, epilogue="rows", **transposed)
    yield conv("deconv-dilated", (2, 10, 5, 6), 17, window((3, 4), (2, 4), 1, dilation=(2, 6)), **transposed)
    yield conv("deconv-stride1", (1, 10, 9, 8), 17, window((3, 2), 1, (3, 0), (1, 2)), epilogue="gelu", **transposed)
    yield conv("deconv-long-stride", (2, 9, 7), 10, window((50,), 16, 21, 4), epilogue="channels", **transposed)
    yield conv("deconv-one-pixel", (3, 9, 1, 1), 10, window((3, 2), 4), epilogue="residual", **transposed)
    yield conv("deconv-3d-grouped", (1, 4, 3, 2, 4), 6, window((3, 2, 3), (2, 1, 2), 1, 0), 2, **transposed)
    yield conv("deconv-3d", (1, 4, 3, 4, 5), 6, window((2, 2, 2), 2), **transposed)


def attention():
    def heads(queries, keys, features=32, values=None, layout="heads_inside", dtype=F32):
        sides = [(queries, features), (keys, features), (keys, values or features)]
        return [Input((2, 3, *side), dtype, layout) for side in sides]

    def mask(*shape, hidden=-np.inf, blind_row=False, **options):
        def values(rng, shape):
            added = np.where(rng.random(shape) < 0.4, hidden, rng.standard_normal(shape))
            added[..., -1:] = 0
            if blind_row:
                added[..., 0, :] = hidden
            return added

        return Input(shape, values=values, **options)

    op, lengths = ops.Attention(0.2), {"m": [13, *range(1, 13), *range(14, 34)], "n": TAILS}
    yield row("attention", op, *heads("m", "n"), over=lengths, result="heads_inside")
    yield row("attention-masked", op, *heads("m", "n", 64), mask(2, 1, 1, "n"), over=lengths)
    yield row("attention-large", op, *heads(130, 197, 64), result="heads_inside")
    yield row("attention-long", op, *heads(3, "n", 16), mask(3, "n"), over={"n": [1500, 2, 5000]})
    yield row("attention-one-query", op, *heads(1, 70, 64, layout="plain"))
    yield row("attention-decoding", op, *heads(2, "n", 20, 70), mask(2, "n"), over={"n": [1500, 0, *TAILS]})
    yield row("attention-decoding-free-depth", op, (2, 3, 1, 4), (2, 3, 9, "d"), (2, 3, 9, 5), over={"d": [4]})
    yield row("attention-decoding-blind", ops.Attention(0.2, True), *heads(2, 37), mask(2, 37, blind_row=True))
    for dtype in (F32, F64):
        capped = ops.Attention(0.9, softcap=2)
        yield row(f"attention-capped-{dtype}", capped, *heads("m", 21, dtype=dtype), over={"m": [13, 1]})
    yield row("attention-capped-masked", capped, *heads("m", 21), mask("m", 21), over={"m": [13, 1]})
    yield row("attention-no-keys", op, *heads(5, "n"), over={"n": [9, 0]})
    yield row("attention-sharp", ops.Attention(-3), *heads(13, 50, 4))
    yield row("attention-free-features", op, *heads(5, 19, "d", "e"), over={"d": [20, 1, 33, 7], "e": [37, 3, 64, 1]})
    for features, values in sample(zip(TAILS, reversed(TAILS), strict=True), 2):
        yield row(f"attention-features{features}", op, *heads(13, 21, features, values, "padded"))
    for shape in ((21,), (13, 21), (13, 1), (3, 1, 21), (2, 1, 13, 21), (2, 3, 13, 21)):
        yield row(f"attention-mask{'x'.join(map(str, shape))}", op, *heads(13, 21), mask(*shape))
    yield row("attention-mask-transposed", op, *heads(13, 21), mask(13, 21, layout="transposed"))
    yield row(
        "attention-mask-free-broadcast",
        op,
        *heads(13, 21),
        mask("b", 1, "m", "n"),
        over={"b": [2, 1], "m": [13, 13, 1], "n": [21, 21, 21, 1]},
    )
    causal = Input((70, 70), constant=True, values=lambda rng, shape: np.triu(np.full(shape, -np.inf), 1))
    yield row("attention-causal", op, *heads(70, 70), causal)
    late = Input((700,), values=lambda rng, shape: np.where(np.arange(700) < 650, -np.inf, 0))
    yield row("attention-hidden-start", op, *heads(5, 700, 16), late)
    yield row(
        "attention-lowest-mask", op, *heads(13, 21), mask(13, 21, hidden=np.finfo(np.float32).min, blind_row=True)
    )
    for to_zero in (False, True):
        yield row(
            f"attention-blind-row-zero{to_zero}",
            ops.Attention(0.2, to_zero),
            *heads(13, 37),
            mask(13, 37, blind_row=True),
        )
    yield row("attention-shared-keys", op, (2, 3, 13, 16), (2, 1, 21, 16), (1, 1, 21, 24))
    yield row("attention-transposed", op, *heads(13, 21, layout="transposed"))
    for dtype in (F16, F64):
        yield row(f"attention-{dtype}", op, *heads(5, 21, 20, dtype=dtype), mask(5, 21, dtype=dtype))


def recurrence():
    def loop(name, op, units, *, batch="b", vectors=0, lengths=False, dtype=F32, layout="plain", **options):
        directions = len(op.directions)
        weights = Input(
            (directions, op.gates, units, units),
            dtype,
            constant=layout == "plain",
            values=lambda rng, shape: rng.standard_normal(shape) / (2 * units**0.5),
        )
        inputs = [
            Input(("t", batch, directions, op.gates, units), dtype, layout),
            weights,
            Input((directions, vectors, units), dtype, constant=True),
            *[Input((batch, directions, units), dtype, layout)] * op.states,
            *[Input((batch,), I32, values=lambda rng, shape: rng.integers(0, 5, shape))] * lengths,
        ]
        over = {"t": [5, 4, 7] if lengths else [5, 0, 1, 2], "b": [11, 1, 2, 3, 4, 5, 7, 25]}
        return row(name, op, *inputs, over=over if batch == "b" else {"t": over["t"]}, **options)

    backward = (ops.Direction(reverse=True),)
    both = (ops.Direction(), *backward)
    late_reset = ops.Recurrent("gru", linear_before_reset=True)
    yield loop("rnn", ops.Recurrent("rnn", backward), 37, result="padded")
    yield loop("gru", ops.Recurrent("gru", both), 21, lengths=True, layout="padded")
    yield loop("gru-narrow", late_reset, 3, vectors=1, layout="transposed")
    yield loop("lstm", ops.Recurrent("lstm", both), 32, vectors=3, lengths=True)
    yield loop("lstm-float64", ops.Recurrent("lstm", input_forget=True), 11, dtype=F64)
    yield loop("gru-large", ops.Recurrent("gru", backward), 300, batch=1)
    yield loop("gru-late-reset-large", late_reset, 256, batch=1, vectors=1)
    yield loop("lstm-large", ops.Recurrent("lstm"), 270, batch=2, lengths=True)


FAMILIES = (
    pointwise,
    groups,
    normalisation,
    reductions,
    pooling,
    movement,
    matrix_products,
    convolutions,
    attention,
    recurrence,
    blocks,
    shuffled,
    *backward.FAMILIES,
    *recurrences.FAMILIES,
    *lookups.FAMILIES,
    *images.FAMILIES,
    *integer.FAMILIES,
    *narrow.FAMILIES,
    *transformers.FAMILIES,
)
CASES = [case for family in FAMILIES for cases in family() for case in cases]
