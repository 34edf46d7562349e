"""The GEMM in plain PyTorch.

FP8 products of one K block sum exactly in FP64, so the result does not depend on how the BLAS orders them.
"""

from collections.abc import Iterator

import torch

from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.gemm.problem import GroupedProblem, Groups, Problem
from anygemm.runtime.plan import Plan

_TILE = 512  # Rows and columns at a time: bounds the temporaries and keeps them in cache.


def plan_gemm(plan: Plan, problem: Problem) -> None:
    _, a, b, out, addend, bias, _, _ = problem
    views: tuple[View | None, ...] = (a.data, a.scales, b.data, b.scales, out, addend, bias)
    plan.compute("multiply in PyTorch, in FP64", multiply, *views, a.block, b.block, problem.scale_depth)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    _, a, b, out, groups, sources, _, _ = problem
    views = a.data, a.scales, b.data, b.scales, out, groups.layout, sources
    plan.compute("multiply each expert's rows in PyTorch, in FP64", _multiply_groups, *views, problem)


def segments(groups: Groups, layout: list[int], rows: int, experts: int) -> Iterator[tuple[int, int, int, int]]:
    """Each run of live rows: its expert, its first row, its end, and the end of the zeros that follow it."""
    kind, _, alignment, _ = groups
    if kind == "row_experts":
        for first in range(0, rows, alignment):
            if 0 <= layout[first] < experts:
                reach = min(first + alignment, rows)
                yield layout[first], first, max(row + 1 for row in range(first, reach) if layout[row] >= 0), reach
        return
    ends = [min(max(end, 0), rows) for end in layout]
    for expert, end in enumerate(ends):
        first = align(ends[expert - 1], alignment) if kind == "ends" and expert else 0
        if first < end:
            yield expert, first, end, min(align(end, alignment), rows)


def _multiply_groups(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
    layout: torch.Tensor,
    sources: torch.Tensor | None,
    problem: GroupedProblem,
) -> None:
    if a.ndim == 2:
        a, a_scales, out = a[None], a_scales[None], out[None]
    a_block, b_block = (1, *problem.a.block)[-3:], problem.b.block
    for expert, first, end, reach in segments(problem.groups, layout.tolist(), problem.shape[0], len(b)):
        matrix = expert if problem.groups.kind == "counts" else 0
        rows = torch.arange(first, end, device=a.device) if sources is None else sources[first:end]
        left = a[matrix].view(torch.uint8)[rows].view(a.dtype), a_scales[matrix // a_block[0], rows // a_block[1]]
        right = b[expert], b_scales[expert // b_block[0]]
        blocks = (1, a_block[2]), (b_block[1], b_block[2])
        multiply(*left, *right, out[matrix, first:end], None, None, *blocks, problem.scale_depth)
        out[matrix, end:reach] = 0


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
