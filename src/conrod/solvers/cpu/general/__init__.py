"""Plain kernels for the products, in any type and of any shape, so that no problem is ever refused.

Each keeps one wide vector of results in registers and loads an operand for every multiply-add. The other operators'
solvers accept every problem themselves.
"""

from collections.abc import Iterator

from conrod.ops import Attention, Conv, ConvTranspose, MatMul
from conrod.solvers.cpu.general import attention, conv, matmul
from conrod.solvers.interface import Layer, Offer, Target


def offers(layer: Layer, target: Target) -> Iterator[Offer]:
    match layer.op:
        case MatMul():
            yield matmul.offer(layer, target)
        case Conv() | ConvTranspose():
            yield conv.offer(layer.op, layer, target)
        case Attention():
            yield attention.offer(layer.op, layer, target)
