"""Portable graph rewrites under one driver."""

from conrod.passes.pipeline import PIPELINE, Pass, optimise

__all__ = ["PIPELINE", "Pass", "optimise"]
