"""The solvers for processors. Each module's `offers` is a `Solver`, and the planner takes the cheapest offer."""

from conrod.solvers.cpu import (
    attention,
    bands,
    convolution,
    counting,
    depthwise,
    fft,
    gather,
    general,
    matmul,
    normalize,
    pad,
    pointwise,
    pool,
    recurrent,
    reduce,
    softmax,
    transposed,
    winograd,
)
from conrod.solvers.interface import Solver

SOLVERS: dict[str, Solver] = {
    "matmul": matmul.offers,
    "convolution": convolution.offers,
    "winograd": winograd.offers,
    "fft": fft.offers,
    "depthwise": depthwise.offers,
    "transposed": transposed.offers,
    "bands": bands.offers,
    "attention": attention.offers,
    "recurrent": recurrent.offers,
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
