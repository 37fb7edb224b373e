"""From a graph to a plan: fusion, then solvers, layouts, the arena and machine code."""

from conrod.planning.planner import Compilation, plan_graph

__all__ = ["Compilation", "plan_graph"]
