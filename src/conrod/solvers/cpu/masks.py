"""An attention's mask, as its kernels read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from conrod.codegen import formulas
from conrod.codegen.lang import Expr, Index
from conrod.ir import Formula, Shape
from conrod.solvers.kernel import Tensor


@dataclass(frozen=True)
class Mask:
    """One tensor, or a formula of several. Indexing it indexes them alike."""

    formula: Formula | None
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(formula: Formula | None, tensors: Sequence[Tensor], scores: Shape) -> Mask | None:
        return Mask(formula, tuple(each.broadcast_to(scores) for each in tensors)) if tensors else None

    def at(self, *index: Index) -> Mask:
        return Mask(self.formula, tuple(each.at(*index) for each in self.tensors))

    def load(self, key: Index, lanes: int = 1, count: Index | None = None) -> Expr:
        values = [each.load(key, lanes, count) for each in self.tensors]
        return formulas.evaluate(self.formula, values) if self.formula else values[0]
