"""Rows of the table whose ranks, sizes, types and layouts are drawn by chance, for the mixtures that nobody lists."""

import random

from conrod import ops
from conrod.ir import DType
from conrod.ops.scalars import call
from tests.codegen.harness import FULL
from tests.solvers.case import Input, row

SIZES = (1, 1, 2, 3, 3, 4, 5, 8, 9, 16, 21, 33)


def shuffled():
    for seed in range(1000 if FULL else 16):
        yield _draw(random.Random(seed), seed)


def _draw(rng, seed):
    rank = rng.randint(2, 4)
    shape = [rng.choice(SIZES) for _ in range(rank)]
    free = rng.randrange(rank)
    over = {"n": [shape[free], *rng.sample(SIZES, 3)]} if rng.random() < 0.4 else None
    shape[free] = "n" if over else shape[free]
    axes = tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))
    dtype = rng.choice((DType.float32, DType.float32, DType.float64, DType.float16))
    results = ["plain", "transposed", "channels_last", "padded_channels", "padded", "stepped", "reversed"]

    def tensor(shape):
        return Input(tuple(shape), dtype, rng.choice([*results, "repeated"]))

    def margins():
        return tuple(rng.choice((0, 0, 1, 6)) for _ in shape)

    def blend(builder, *inputs, **_):
        return builder.pointwise(lambda x, y, z: call("sub", call("max", x, y), z), *inputs)

    others = [tensor(rng.choice((size, size, 1)) for size in shape) for _ in range(2)]
    indices = Input((rng.choice(SIZES),), DType.int32, values=lambda rng, shape: rng.integers(-1, 1, shape))
    epilogue = rng.choice((None, "bias", "rows", "residual"))
    name, make, inputs, epilogue = rng.choice(
        [
            ("blend", blend, others, None),
            ("blend", blend, others, None),
            ("copy", ops.Dropout(0), [], None),
            ("reduce", ops.Reduce(rng.choice(("max", "min")), axes), [], epilogue),
            ("normalize", ops.Normalize(axes, 0.5), [], epilogue),
            ("softmax", ops.Softmax(axes[0]), [], epilogue),
            ("argmin", ops.ArgReduce("min", axes[0], rng.random() < 0.5), [], None),
            ("cumsum", ops.CumSum(axes[0]), [], None),
            ("gather", ops.Gather(axes[0]), [indices], epilogue),
            ("pad", ops.Pad(margins(), margins(), rng.choice(("constant", "edge", "reflect", "wrap")), 2), [], None),
        ]
    )
    return row(
        f"shuffled{seed}-{name}", make, tensor(shape), *inputs, over=over, epilogue=epilogue, result=rng.choice(results)
    )[:1]
