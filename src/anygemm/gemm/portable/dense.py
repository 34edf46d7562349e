"""Turn a dense problem and its tiling into launches of the portable kernels."""

from dataclasses import dataclass

import torch

from anygemm.core.formats import Operand
from anygemm.core.integers import align, ceil_div, log2
from anygemm.core.views import View
from anygemm.gemm.portable.records import Side
from anygemm.gemm.portable.tiling import MAX_SPLITS, Tiling, choose_tiling
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH, Problem
from anygemm.quant.portable import widen_pairs
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

_BAND_ROWS = 1024
_SUM_COLUMNS = 512


@dataclass(frozen=True)
class Mode:
    """The kernel's compile-time switches."""

    fine_scales: bool
    ragged_k: bool
    left_shares_scale: bool  # All rows of a tile.
    right_shares_scale: bool
    left_widened: bool
    stages: int


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), a, b, out, addend, bias = problem
    fine_scales, depth = problem.scale_depth < MMA_DEPTH, max(problem.scale_depth, MMA_DEPTH)
    if not fine_scales:
        k = a.data.shape[1]  # With its padding, which lies in the last scale block and keeps the loads whole.
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(m, n, k, problem.scale_depth, plan.device, plan.settings.deterministic)
    split_depth = align(ceil_div(k, tiling.splits), K_BLOCK)
    splits = ceil_div(k, split_depth)
    final = {"out": out, "addend": addend, "bias": bias and bias._replace(shape=(m, n), strides=(0, *bias.strides))}
    parts = plan.allocate((splits, m, n), torch.float32) if splits > 1 else None
    targets = {"out": parts, "addend": None, "bias": None} if parts else final

    left, right = (b, a) if tiling.swapped else (a, b)
    if tiling.widened:
        wide = plan.allocate(left.data.shape, torch.float16)
        widen_pairs(plan, left.data, wide)
        left = left._replace(data=wide)
    down, across = ceil_div(left.data.shape[0], tiling.rows), ceil_div(right.data.shape[0], tiling.columns)
    arguments = {
        "left": _side(left, hinted=tiling.swapped),
        "right": _side(right, hinted=not tiling.swapped),
        **_matrices(targets, tiling.swapped),
        "k": Hinted(k, wide=False),
        "split_depth": Hinted(split_depth, wide=False),
        "band": min(down, _BAND_ROWS // tiling.rows),
    }
    mode = Mode(
        fine_scales=fine_scales,
        ragged_k=k % depth != 0,
        left_shares_scale=tiling.swapped and b.block[0] >= tiling.rows,
        right_shares_scale=not tiling.swapped and b.block[0] >= tiling.columns,
        left_widened=tiling.widened,
        stages=tiling.stages,
    )
    call = KernelCall(
        "anygemm.gemm.portable.kernels:portable_gemm",
        arguments,
        {"ROWS": tiling.rows, "COLUMNS": tiling.columns, "DEPTH": depth, "MODE": mode, "ARCH": plan.device.capability},
        grid=plan.grid(down * across * splits),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling._replace(splits=splits)),
    )
    plan.launch(call)
    if parts:
        _sum_splits(plan, parts, final)


def _sum_splits(plan: Plan, parts: View, final: dict[str, View | None]) -> None:
    splits, m, n = parts.shape
    call = KernelCall(
        "anygemm.gemm.portable.kernels:sum_splits",
        {**_matrices({"parts": parts, **final}, False), "splits": splits, "rows": m, "columns": Hinted(n, wide=False)},
        {"SPLITS": MAX_SPLITS, "COLUMNS": _SUM_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(m * ceil_div(n, _SUM_COLUMNS)),
        summary=f"add {splits} partial products",
    )
    plan.launch(call)


def _matrices(views: dict[str, View | None], swapped: bool) -> dict[str, Matrices | None]:
    return {name: Matrices.optional(view, swapped) for name, view in views.items()}


def _side(operand: Operand, hinted: bool) -> Side:
    """Only the weight's row count is compiled for: a change of M must cost no kernel."""
    data, scales, (block_rows, block_depth) = operand
    rows = Hinted(data.shape[0], wide=False) if hinted else data.shape[0]
    codes, _, row_stride, _ = Matrices.vectorised(data)
    return Side(codes, Hinted(data.shape[1]) if data.shape[0] == 1 else row_stride, Pointer(scales, hinted=False), *map(Long, scales.strides), rows, log2(block_rows), log2(block_depth))
