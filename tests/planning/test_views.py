"""Strides and offsets of views, against NumPy's."""

import random

import numpy as np

from conrod import ops
from conrod.ir import DType, TensorType, sizes
from conrod.planning.views import view_layout, view_offset
from conrod.solvers.layouts import Layout


def draw_view(rng, shape):
    kind = rng.choice(["transpose", "slice", "broadcast", "reshape", "reshape"])
    if kind == "transpose":
        return ops.Transpose(tuple(rng.sample(range(len(shape)), len(shape))))
    if kind == "slice":
        taken = [
            range(n)[rng.randrange(n) :: rng.choice([1, 2, -1])] if rng.random() < 0.4 else range(n) for n in shape
        ]
        return ops.Slice(tuple(r.start for r in taken), tuple(map(len, taken)), tuple(r.step for r in taken))
    if kind == "broadcast":
        return ops.Broadcast((*[2][: rng.randrange(2)], *(rng.choice([1, 3]) if n == 1 else n for n in shape)))
    left, split = int(np.prod(shape)), []
    for _ in range(rng.randrange(4)):
        split.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= split[-1]
    return ops.Reshape((*split, left))


def test_a_view_has_strides_exactly_when_numpy_needs_no_copy_and_they_are_the_same():
    refused = 0
    for seed in range(1500):
        rng = random.Random(seed)
        shape = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randrange(5)))
        memory = np.zeros(shape, np.float32)
        array, layout, offset = memory, Layout.packed(TensorType(DType.float32, shape)), 0
        for _ in range(5):
            op = draw_view(rng, array.shape)
            if isinstance(op, ops.Slice) and not array.shape:
                continue
            array, seen = op.reference([array]), view_layout(op, layout)
            assert (seen is not None) == np.may_share_memory(array, memory), (op, layout)
            if seen is None:
                refused += 1
                break
            layout, offset = seen, offset + view_offset(op, layout)
            assert layout == Layout(DType.float32, array.shape, tuple(stride // 4 for stride in array.strides))
            assert offset == array.ctypes.data - memory.ctypes.data
    assert refused > 100


def test_free_sizes_split_and_merge():
    b, n = sizes.symbol("b"), sizes.symbol("n")
    heads = view_layout(ops.Reshape((b, n, 3, 4)), Layout(DType.float32, (b, n, 12), (36 * n, 36, 1)))
    assert heads.strides == (36 * n, 36, 4, 1)
    assert view_layout(ops.Reshape((b * n, 12)), heads).strides == (36, 1)
    assert view_layout(ops.Reshape((b, 12 * n)), heads) is None


def test_a_free_size_is_broadcast_only_when_it_is_one():
    layout = view_layout(ops.Broadcast((5, 4)), Layout.packed(TensorType(DType.float32, (sizes.symbol("n"), 4))))
    assert [sizes.evaluate_shape(layout.strides, {"n": n}) for n in (1, 5)] == [(0, 1), (4, 1)]
