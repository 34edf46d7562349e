"""The plain Triton kernel of the prenorm GEMM, which reads each row once for both of its results."""

import triton
import triton.language as tl

from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_BF16_BITS = tl.constexpr(-(1 << 16))  # Of an FP32 number.
_RUN = tl.constexpr(8)  # An MMA's thread holds rows this far apart, so it can hold both terms of its weights.


@triton.jit
def project_and_sum_squares(
    a: Matrices,
    b: Matrices,
    d: Matrices,
    squares: Matrices,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    steps: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is some rows and columns over one slice of K, which is `steps` of DEPTH long or what is left of them.

    The product is transposed: the weights are split in registers, from which only an MMA's left side can be read.
    """
    wait_for_previous_grid(ARCH)
    row_tiles, column_tiles, all_steps = tl.cdiv(m, ROWS), tl.maximum(tl.cdiv(n, COLUMNS), 1), tl.cdiv(k, DEPTH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        column = tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        row = tile // column_tiles % row_tiles * ROWS + tl.arange(0, ROWS)
        split = tile // column_tiles // row_tiles
        first = tl.minimum(split * steps, all_steps)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        square_sums = tl.zeros((ROWS, DEPTH), tl.float32)
        for step in range(first, tl.minimum(first + steps, all_steps)):
            depth = step * DEPTH + tl.arange(0, DEPTH)[None, :]
            values = tl.load(address(a, 0, row[:, None], depth), (row < m)[:, None] & (depth < k), other=0)
            weights = tl.load(address(b, 0, column[:, None], depth), (column < n)[:, None] & (depth < k), other=0)
            terms, wide = _bf16_terms(weights, COLUMNS, DEPTH), values.to(tl.float32)
            if WIDEN:
                products = tl.dot(terms.to(tl.float32), wide.T)
            else:
                products = tl.dot(terms, values.T)
            # Each step must wait for its MMA. As `values` has a second use, Triton gives it no spare stage, and would
            # start the next load into the one that an MMA left running still reads.
            total += tl.sum(products.reshape(COLUMNS // _RUN, 2, _RUN, ROWS), 1).reshape(COLUMNS, ROWS)
            square_sums += wide * wide

        exists = (column < n)[:, None] & (row < m)[None, :]
        tl.store(address(d, split, row[None, :], column[:, None]), total, exists)
        is_first = tile % column_tiles == 0
        tl.store(address(squares, 0, split, row), tl.sum(square_sums, 1), row < tl.where(is_first, m, 0))


@triton.jit
def _bf16_terms(weights: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Each run of rows as its leading 8 bits, and then as its next 8. TF32 has 11 in all."""
    runs = weights.reshape(COLUMNS // _RUN, _RUN, DEPTH)
    high = (runs.to(tl.int32, bitcast=True) & _BF16_BITS).to(tl.float32, bitcast=True)
    return tl.join(high.to(tl.bfloat16), (runs - high).to(tl.bfloat16)).permute(0, 3, 1, 2).reshape(2 * COLUMNS, DEPTH)
