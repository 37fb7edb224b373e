"""Single primitives on NumPy arrays, run by the same generated kernels as a model."""

from conrod.nn.convolutions import conv, conv_data_gradient, conv_transpose, conv_weight_gradient
from conrod.nn.elementwise import activation, softmax
from conrod.nn.norms import batch_norm, group_norm, layer_norm, local_response_norm
from conrod.nn.pooling import average_pool, max_pool
from conrod.nn.primitive import Candidate, solvers
from conrod.nn.products import attention, matmul
from conrod.nn.recurrent import gru, lstm, rnn

__all__ = [
    "Candidate",
    "activation",
    "attention",
    "average_pool",
    "batch_norm",
    "conv",
    "conv_data_gradient",
    "conv_transpose",
    "conv_weight_gradient",
    "group_norm",
    "gru",
    "layer_norm",
    "local_response_norm",
    "lstm",
    "matmul",
    "max_pool",
    "rnn",
    "softmax",
    "solvers",
]
