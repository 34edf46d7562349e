"""Map a weight's logical row to its stored one, as a `RowOrder` describes, for Triton and Gluon kernels alike.

Rows are scalars or tensors. To find a scale, apply `interleaved`, then `shuffled`, then divide by the block's rows.
"""

import triton
import triton.language as tl


@triton.jit
def interleaved(row: tl.tensor, half: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Runs of gates (the first `half` rows) alternate with runs of ups. `run` is a power of two that divides `half`."""
    is_up = row >= half
    within = tl.where(is_up, row - half, row)
    return within + (within & -run) + tl.where(is_up, run, 0)


@triton.jit
def shuffled(row: tl.tensor) -> tl.tensor:
    """Within each 128 rows, row `32j + i` lies at `4i + j`."""
    return (row & -128) | ((row & 31) << 2) | ((row >> 5) & 3)
