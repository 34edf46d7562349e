"""Addressing a strided batch of matrices, in Triton and Gluon kernels alike."""

import triton
import triton.language as tl

from anygemm.runtime.kernels import Matrices


@triton.jit
def address(matrices: Matrices, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Indices widen before they meet a stride, so tensors may pass 2^31 elements."""
    start = matrices.pointer + tl.cast(batch, tl.int64) * matrices.batch_stride
    return start + tl.cast(row, tl.int64) * matrices.row_stride + tl.cast(column, tl.int64) * matrices.column_stride
