"""Turn a dense problem and its tiling into launches of the portable kernels."""

import dataclasses
from typing import Any

import torch

from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.gemm.backends.portable.records import LoopSpec, OperandArgs, has_fp4
from anygemm.gemm.backends.portable.tiling import (
    BF16_DEPTH,
    MAX_SPLITS,
    PortableConfig,
    choose_fp4_tiling,
    choose_tiling,
)
from anygemm.gemm.problem import K_BLOCK, HeadSplits, Problem, Unscaled, unfolded_depth
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_BAND_ROWS = 1024
_SUM_COLUMNS = 512


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, _), a, b, _, _, _, alpha, gaps = problem
    k = matrix_depth = a.shape[-1]  # With its padding, which lies in the last scale block and keeps loads whole.
    if is_summed := a.data.ndim == 3:
        k = a.data.shape[0] * align(k, BF16_DEPTH)
    tiling, scale_depth = plan.settings.tiling, unfolded_depth(a.format, b.format)
    if not isinstance(tiling, PortableConfig):
        facts = m, n, k, scale_depth, plan.device, plan.settings.deterministic
        tiling = choose_fp4_tiling(*facts) if has_fp4(a, b) else choose_tiling(*facts, isinstance(a, Unscaled))
    split_depth = align(ceil_div(k, tiling.splits), K_BLOCK)
    splits = ceil_div(k, split_depth)
    parts = plan.allocate((splits, m, n), torch.float32) if splits > 1 else None
    targets = {"out": parts, "addend": None, "bias": None} if parts else _final_targets(problem)

    left, right = (b, a) if tiling.swap_ab else (a, b)
    mode = LoopSpec.of(tiling, a, b, scale_depth, plan.device)
    if is_summed:
        mode = dataclasses.replace(mode, summed=True, ragged_k=mode.peels, peels=False)
    left_side = OperandArgs.of(left, is_weight=tiling.swap_ab)
    if tiling.slabs:
        wide = _widen(plan, left.data, tiling.rows, mode.depth)
        left_side = left_side._replace(data=Pointer(wide), row_stride=Hinted(wide.shape[1]))
    down, across = ceil_div(left.data.shape[-2], tiling.rows), ceil_div(right.data.shape[-2], tiling.columns)
    arguments = {
        "left": left_side,
        "right": OperandArgs.of(right, is_weight=not tiling.swap_ab),
        **_matrices(targets, tiling.swap_ab),
        "gaps": None if parts else _hinted(gaps),
        "alpha": alpha,
        "k": Hinted(k, wide=False),
        "matrix_depth": Hinted(matrix_depth, wide=False),
        "split_depth": Hinted(split_depth, wide=False),
        "band": min(down, _BAND_ROWS // tiling.rows),
    }
    tile = {"SWAP_AB": tiling.swap_ab, "ROWS": tiling.rows, "COLUMNS": tiling.columns}
    call = KernelCall(
        "anygemm.gemm.backends.portable.device.kernels:portable_gemm",
        arguments,
        {**tile, "MODE": mode, "ARCH": plan.device.capability},
        grid=plan.grid(down * across * splits),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling._replace(splits=splits)),
    )
    plan.launch(call)
    if parts:
        plan_sum_splits(plan, parts, problem)


def _widen(plan: Plan, data: View, tile_rows: int, depth: int) -> View:
    rows, k = data.shape
    wide = plan.allocate((align(rows, tile_rows), align(k, depth)), torch.float16)
    tiles = wide.numel // (tile_rows * depth)
    call = KernelCall(
        "anygemm.gemm.backends.portable.device.kernels:widen_tiles",
        {
            "source": Matrices.vectorised(data),
            "out": Pointer(wide),
            "tiles": tiles,
            "rows": rows,
            "k": Hinted(k, False),
        },
        {"ROWS": tile_rows, "DEPTH": depth, "ARCH": plan.device.capability},
        grid=plan.grid(tiles),
        summary="decode one operand to FP16",
    )
    plan.launch(call)
    return wide


def plan_sum_splits(plan: Plan, parts: View, problem: Problem) -> None:
    """Finish a problem from up to MAX_SPLITS partial products in FP32."""
    (splits, m, n), final, gaps = parts.shape, _final_targets(problem), problem.gaps
    extent = {"splits": splits, "rows": m, "columns": Hinted(n, wide=False)}
    call = KernelCall(
        "anygemm.gemm.backends.portable.device.kernels:sum_splits",
        {**_matrices({"parts": parts, **final}, False), "gaps": _hinted(gaps), **extent},
        {"SPLITS": MAX_SPLITS, "COLUMNS": _SUM_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(m * ceil_div(n, _SUM_COLUMNS)),
        summary=f"add {splits} partial products",
    )
    plan.launch(call)


def _final_targets(problem: Problem) -> dict[str, View | None]:
    bias = problem.bias and problem.bias._replace(shape=problem.shape[:2], strides=(0, *problem.bias.strides))
    return {"out": problem.out, "addend": problem.addend, "bias": bias}


def _hinted(gaps: HeadSplits | None) -> HeadSplits | None:
    widths: list[Any] = [Hinted(width, wide=False) for width in gaps or ()]
    return gaps and HeadSplits(*widths)


def _matrices(views: dict[str, View | None], swap_ab: bool) -> dict[str, Matrices | None]:
    return {name: Matrices.optional(view, swap_ab) for name, view in views.items()}
