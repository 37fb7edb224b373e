"""The solvers for processors. Each module's `offers` is a `Solver`, and the planner takes the cheapest offer."""

from conrod.solvers.interface import Solver

SOLVERS: dict[str, Solver] = {}
