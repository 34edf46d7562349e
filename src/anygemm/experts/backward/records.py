"""What the back ends take. Rows are sorted by expert, and each expert's start on a block of `BLOCK`."""

from typing import NamedTuple

from anygemm.core.activations import SwiGLU
from anygemm.core.views import View
from anygemm.experts.records import ROW_SCHEME
from anygemm.formats.operands import Operand

BLOCK = ROW_SCHEME.block[1]  # Values that share a scale, along a row or down a column.


class GatingGradients(NamedTuple):
    """The backward pass of `h = activation(gate_up)`, for M rows and I columns of h. Both are multiples of `BLOCK`."""

    activation: SwiGLU
    grad: View  # [M, I]: the gradient of h, without the router's weight.
    gate_up: Operand  # [M, 2I]
    h: Operand  # [M, I]
    row_tokens: View  # [M]. It is negative for a dead row.
    row_weights: View  # [M]
    dots: View  # [I / BLOCK, M]: `grad * h`, summed over each block of a row.
    rows: Operand  # [M, 2I]: the gradient of `gate_up`.
    columns: Operand | None = None  # [2I, M]: that, weighted and transposed.
    h_columns: Operand | None = None  # [I, M]: h, weighted and transposed.
