"""The solvers for processors. Each module's `offers` is a `Solver`, and the planner takes the cheapest offer."""

from conrod.solvers.cpu import counting, gather, general, normalize, pad, pointwise, pool, reduce, softmax
from conrod.solvers.interface import Solver

SOLVERS: dict[str, Solver] = {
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
