"""The prenorm GEMM in PyTorch, a bounded number of rows at a time."""

import torch

from anygemm.core.views import View
from anygemm.runtime.plan import Plan

_CHUNK_ELEMENTS = 1 << 24


def plan_projection(plan: Plan, a: View, b: View, d: View, squares: View) -> None:
    plan.compute("multiply and sum the squares in PyTorch", _project_and_sum_squares, a, b, d, squares)


def _project_and_sum_squares(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, squares: torch.Tensor) -> None:
    """In FP64, which neither autocast nor a lowered matmul precision touches. The first slice takes all of K."""
    weights = b.double().T
    step = max(_CHUNK_ELEMENTS // max(*b.shape, 1), 1)
    for first in range(0, len(a), step):
        rows = slice(first, first + step)
        values = a[rows].double()
        d[0, rows], squares[0, rows] = values @ weights, values.square().sum(1)
    d[1:].zero_()
    squares[1:].zero_()
