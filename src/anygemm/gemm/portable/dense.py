"""Turn a dense problem and its tiling into launches of the portable kernels."""

import torch

from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.gemm.portable.records import Mode, Side
from anygemm.gemm.portable.tiling import MAX_SPLITS, Tiling, choose_tiling
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH, Problem
from anygemm.quant.portable import widen_pairs
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

_BAND_ROWS = 1024
_SUM_COLUMNS = 512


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
        "left": Side.of(left, is_weight=tiling.swapped),
        "right": Side.of(right, is_weight=not tiling.swapped),
        **_matrices(targets, tiling.swapped),
        "k": Hinted(k, wide=False),
        "split_depth": Hinted(split_depth, wide=False),
        "band": min(down, _BAND_ROWS // tiling.rows),
    }
    mode = Mode.of(tiling, k, problem.scale_depth, b.block[0])
    call = KernelCall(
        "anygemm.gemm.portable.kernels:portable_gemm",
        arguments,
        {"ROWS": tiling.rows, "COLUMNS": tiling.columns, "DEPTH": depth, "MODE": mode, "ARCH": plan.device.capability},
        grid=plan.grid(down * across * splits),
        warps=tiling.warps,
        stages=tiling.stages,
        registers=tiling.registers,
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
