"""The GEMM in plain PyTorch.

FP8 products of one K block sum exactly in FP64, so the result does not depend on how the BLAS orders them.
"""

import torch

from anygemm.core.views import View
from anygemm.gemm.problem import Problem
from anygemm.runtime.plan import Plan

_TILE = 512  # Rows and columns at a time: bounds the temporaries and keeps them in cache.


def plan_gemm(plan: Plan, problem: Problem) -> None:
    _, a, b, out, addend, bias = problem
    views: tuple[View | None, ...] = (a.data, a.scales, b.data, b.scales, out, addend, bias)
    plan.compute("multiply in PyTorch, in FP64", multiply, *views, a.block, b.block, problem.scale_depth)


def multiply(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    addend: torch.Tensor | None,
    bias: torch.Tensor | None,
    a_block: tuple[int, int],
    b_block: tuple[int, int],
    depth: int,
) -> None:
    (m, k), n = a.shape, len(b)
    a_scale_rows = torch.arange(m, device=a.device) // a_block[0]
    b_scale_rows = torch.arange(n, device=a.device) // b_block[0]
    for columns in (slice(first, first + _TILE) for first in range(0, n, _TILE)):
        right, right_scales = _widen(b[columns]), b_scales[b_scale_rows[columns]].double()
        for rows in (slice(first, first + _TILE) for first in range(0, m, _TILE)):
            left, left_scales = _widen(a[rows]), a_scales[a_scale_rows[rows]].double()
            total = left.new_zeros(len(left), len(right), dtype=torch.float64)
            for start in range(0, k, depth):
                partial = left[:, start : start + depth].double() @ right[:, start : start + depth].double().T
                partial *= left_scales[:, start // a_block[1], None]
                partial *= right_scales[:, start // b_block[1]]
                total += partial
            tile_addend = None if addend is None else addend[rows, columns]
            store(out[rows, columns], total, tile_addend, None if bias is None else bias[columns])


def store(out: torch.Tensor, *terms: torch.Tensor | None) -> None:
    """Write the sum of the terms that are given, which may be none."""
    total = out.new_zeros((), dtype=torch.float32)
    for term in terms:
        if term is not None:
            total = total + term.float()
    out.copy_(total)


def _widen(data: torch.Tensor) -> torch.Tensor:
    """FP16 holds every FP8 value, and converts onwards faster."""
    return data.to(torch.float16)
