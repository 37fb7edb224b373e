"""Problems and choices as plain text, which is how tuning results are stored. It is compared, and never parsed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from conrod import ops
from conrod.ir import Formula, Op, Value, format_op, sizes
from conrod.solvers.interface import Layer, Offer, Target

_ATOMS = (int, sizes.SizeExpr)
_GIVEN_BY_THE_PROBLEM = (Formula, ops.Window, type(None), Op)


def problem_name(layers: Sequence[Layer], target: Target) -> str:
    """It holds no name from the model and no weight, so that equal layers of any two models share their results."""

    def tensor(value: Value) -> str:
        shape = (
            str(size) if isinstance(size, int) else f"~{sizes.evaluate(size, target.typical)}" for size in value.shape
        )
        return f"{'' if value.data is None else 'const '}{value.dtype}[{','.join(shape)}]"

    def describe(layer: Layer) -> str:
        text = f"{format_op(layer.op.bind(target.typical))}({', '.join(map(tensor, layer.inputs))})"
        if layer.epilogue:
            text += f" then {{{layer.epilogue}}}({', '.join(map(tensor, layer.extras))})"
        return f"{text} -> {tensor(layer.output)}"

    return " | ".join(map(describe, layers))


def choice_name(solver: str, offer: Offer) -> str:
    return f"{solver}: {_describe(offer.schedule)}" + (f" over {offer.layers} layers" if offer.layers > 1 else "")


def _describe(part: object) -> str:
    """Like `repr`, without the parts of a schedule that only repeat the problem."""
    if isinstance(part, tuple):
        return f"({', '.join(map(_describe, part))})"
    if isinstance(part, frozenset):  # Its own order may differ from one process to the next.
        return f"{{{', '.join(sorted(map(_describe, part)))}}}"
    if isinstance(part, _ATOMS) or not dataclasses.is_dataclass(part):
        return repr(part)
    fields = ((field.name, getattr(part, field.name)) for field in dataclasses.fields(part))
    kept = (f"{name}={_describe(value)}" for name, value in fields if not isinstance(value, _GIVEN_BY_THE_PROBLEM))
    return f"{type(part).__name__}({', '.join(kept)})"
