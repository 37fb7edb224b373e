"""Loads and runs a plan. It needs neither LLVM nor the compiler."""

from conrod.runtime.program import Program, StepTime
from conrod.runtime.workspace import Workspace

__all__ = ["Program", "StepTime", "Workspace"]
