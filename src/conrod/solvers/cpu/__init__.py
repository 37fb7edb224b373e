"""The solvers for processors. Each module's `offers` is a `Solver`, and the planner takes the cheapest offer."""

from conrod.solvers.cpu import (
    attention,
    convolution,
    counting,
    depthwise,
    gather,
    general,
    matmul,
    normalize,
    pad,
    pointwise,
    pool,
    reduce,
    softmax,
    winograd,
)
from conrod.solvers.interface import Solver

SOLVERS: dict[str, Solver] = {
    "matmul": matmul.offers,
    "convolution": convolution.offers,
    "winograd": winograd.offers,
    "depthwise": depthwise.offers,
    "attention": attention.offers,
    "pointwise": pointwise.offers,
    "normalize": normalize.offers,
    "softmax": softmax.offers,
    "reduce": reduce.offers,
    "pool": pool.offers,
    "gather": gather.offers,
    "pad": pad.offers,
    "counting": counting.offers,
    "general": general.offers,
}
