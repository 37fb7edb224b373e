"""What each operator means: its attributes, result type, NumPy reference and cost."""

from conrod.ops.builder import Builder
from conrod.ops.interpreter import interpret
from conrod.ops.movement import Concat, Gather, Iota, Pad, Sizes
from conrod.ops.pointwise import Dropout, Pointwise
from conrod.ops.products import Attention, MatMul
from conrod.ops.recurrent import Direction, Recurrent, recurrent_layer
from conrod.ops.reductions import ArgReduce, BatchNorm, CumSum, Normalize, Reduce, Softmax
from conrod.ops.views import Broadcast, Reshape, Slice, Transpose, View
from conrod.ops.windows import Conv, ConvTranspose, Pool, Window

__all__ = [
    "ArgReduce",
    "Attention",
    "BatchNorm",
    "Broadcast",
    "Builder",
    "Concat",
    "Conv",
    "ConvTranspose",
    "CumSum",
    "Direction",
    "Dropout",
    "Gather",
    "Iota",
    "MatMul",
    "Normalize",
    "Pad",
    "Pointwise",
    "Pool",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Sizes",
    "Slice",
    "Softmax",
    "Transpose",
    "View",
    "Window",
    "interpret",
    "recurrent_layer",
]
