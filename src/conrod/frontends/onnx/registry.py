"""The table of the standard operators that have a lowering of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import TypeAlias, TypeVar

from conrod.errors import ModelError
from conrod.frontends.onnx.call import Call
from conrod.ir import Value

Results: TypeAlias = Sequence[Value | None]
Lowering: TypeAlias = Callable[..., Value | Results]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[str, Callable[[Call, Sequence[Value | None]], Results]] = {}


def lowers(*op_types: str) -> Callable[[L], L]:
    """Registers `lowering(node, *inputs)`. Its signature says which inputs a node may leave out."""

    def register(lowering: L) -> L:
        parameters = [each for each in signature(lowering).parameters.values() if each.kind != each.KEYWORD_ONLY][1:]
        variadic = any(each.kind == Parameter.VAR_POSITIONAL for each in parameters)
        required = sum(each.default is Parameter.empty for each in parameters) - variadic

        def checked(node: Call, inputs: Sequence[Value | None]) -> Results:
            if not variadic and len(inputs) > len(parameters):
                raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(parameters)}")
            for position in range(max(required, len(inputs) if variadic else 0)):
                if position >= len(inputs) or inputs[position] is None:
                    raise ModelError(f"its input at position {position} is missing")
            results = lowering(node, *inputs)
            return [results] if isinstance(results, Value) else results

        LOWERINGS.update(dict.fromkeys(op_types, checked))
        return lowering

    return register
