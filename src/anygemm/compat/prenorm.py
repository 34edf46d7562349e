"""The GEMM of hyper-connections."""

import torch

from anygemm.gemm.prenorm.functions import plan_prenorm
from anygemm.runtime.operation import Operation


def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """Write `a @ b.T` into `d`, and the sum of the squares of each row of `a` into `sqr_sum`.

    Rows of `a` and `b` should be contiguous and aligned, with a length and stride that are multiples of 16. Others are
    loaded one element at a time, with a warning. With one slice and few rows, K is split anyway and summed in two more
    launches. In deterministic mode it is not, and a row's bits depend on `num_splits` but not on the batch.

    Args:
        a: [M, K] in BF16.
        b: [N, K] in FP32. The leading 16 bits of each element count, where TF32 has 11.
        d: [M, N] in FP32, or [num_splits, M, N].
        sqr_sum: [M] in FP32, or [num_splits, M]. No output may overlap another tensor.
        num_splits: Write this many slices, all of them, for the caller to sum.
    """
    _prenorm((a, b, d, sqr_sum), num_splits)


_prenorm = Operation("tf32_hc_prenorm_gemm", ("a", "b", "d", "sqr_sum"), plan_prenorm, writes=("sqr_sum", "d"))
