"""The order in which blocks take tiles, for Triton and Gluon kernels alike."""

import triton
import triton.language as tl


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Walk down the columns of bands of rows, so that the tiles in flight share their operands in L2."""
    top = index // (band * across) * band
    height = min(down - top, band)
    within = index - top * across
    return top + within % height, within // height
