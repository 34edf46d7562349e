"""The order in which CTAs take tiles (rasterisation), for Triton and Gluon kernels alike."""

import triton
import triton.language as tl


@triton.jit
def banded(index: tl.tensor, down: tl.tensor, across: tl.tensor, band: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of a tile in a grid of `down` by `across`.

    The order is column-major within bands of `band` rows, so that the tiles in flight share their operands in L2.
    """
    top = index // (band * across) * band
    height = min(down - top, band)
    within = index - top * across
    return top + within % height, within // height
