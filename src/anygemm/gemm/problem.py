"""The record that every back end takes."""

from typing import NamedTuple

from anygemm.core.formats import Operand
from anygemm.core.views import View

K_BLOCK = 128  # Products are summed at most this deep before they are scaled and added in FP32.
MMA_DEPTH = 32  # The K of one FP8 tensor-core instruction.


class Problem(NamedTuple):
    """`out = a @ b.T + addend + bias`, with no empty axis and FP32 scales."""

    shape: tuple[int, int, int]  # M, N and K. The data of an operand may be padded with zeros along K.
    a: Operand  # [M, K]
    b: Operand  # [N, K]
    out: View  # [M, N]
    addend: View | None = None  # [M, N]; may be `out`.
    bias: View | None = None  # [N]

    @property
    def scale_depth(self) -> int:
        """How far along K both operands keep their scales."""
        return min(self.a.block[1], self.b.block[1], K_BLOCK)
