"""From a weight's logical row to its stored one, as `problem.RowOrder` describes it, for Triton and Gluon alike.

Rows are scalars or tensors. For scales, interleave, then shuffle, then divide by the rows of a scale block.
"""

import triton
import triton.language as tl


@triton.jit
def interleaved(row: tl.tensor, half: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Runs from the first `half` rows and from the others lie in turn. `run` is a power of two that divides `half`."""
    is_up = row >= half
    within = tl.where(is_up, row - half, row)
    return within + (within & -run) + tl.where(is_up, run, 0)


@triton.jit
def shuffled(row: tl.tensor) -> tl.tensor:
    """Within each 128 rows, row `32j + i` lies at `4i + j`."""
    return (row & -128) | ((row & 31) << 2) | ((row >> 5) & 3)
