"""Turn an attention problem and its tiling into launches. Hopper runs the same kernels."""

import functools
import math

import torch

from anygemm.attention.backends.portable.tiling import STREAMED, Columns, Tiling, choose_columns, choose_tiling
from anygemm.attention.problem import Problem
from anygemm.core.checks import check_lengths
from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_COMBINED = 512  # Columns of a block.
_FEW_SPLITS = 8


def plan_attention(plan: Plan, problem: Problem) -> None:
    q, latent, indices, out, lse, scale = problem
    (tokens, heads, width), k, value_size = q.shape, indices.shape[1], out.shape[2]
    is_vectorised = _has_vector_rows(latent)
    columns = _columns(plan, width, value_size, is_vectorised)
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(tokens, heads, k, columns, plan.device, plan.settings.deterministic)
    run = align(ceil_div(k, tiling.splits), tiling.keys)
    splits = ceil_div(k, run)
    parts, part_lse = out, lse
    if splits > 1:
        parts = plan.allocate((tokens * splits, heads, value_size), out.dtype)
        part_lse = plan.allocate((tokens * splits, heads), torch.float32)
    value_tiles = max(ceil_div(value_size, columns.front), 1)
    tiles = tokens * splits * value_tiles * ceil_div(heads, tiling.heads)
    check_lengths(plan.operation, "the tiles of the result", (tiles,))

    # Where nothing can be loaded as vectors, one kernel serves every layout and size.
    matrices = Matrices.vectorised if is_vectorised else Matrices.scattered
    size = functools.partial(Hinted, wide=False) if is_vectorised else int
    arguments = {
        "q": matrices(q),
        "latent": matrices(latent),
        "indices": Matrices.by_rows(indices) if is_vectorised else Matrices.scattered(indices),
        "out": Pointer(parts),
        "lse": Pointer(part_lse),
        "scale": scale * math.log2(math.e),
        "heads": heads,
        "slots": latent.shape[0],
        "k": k,
        "run": run,
        "splits": splits,
        "value_tiles": value_tiles,
        "tiles": tiles,
        "width": None if columns.are_exactly(width) else size(width),
        "value_size": size(value_size),
    }
    constants = {
        "SLOT_STRIDE": (latent.strides[0] if latent.shape[0] > 1 else width) if is_vectorised else None,
        "HEADS": tiling.heads,
        "KEYS": tiling.keys,
        "FRONT": columns.front,
        "BACK": columns.back,
        "STREAMED": columns.streamed,
        "EARLY": tiling.early,
        "TRIM": splits == 1,
        "SPREAD": tiling.spread,
        "PREFETCH": tiling.prefetch and plan.device.kind == "nvidia",
        "WIDEN": not plan.device.is_gpu,  # Triton's interpreter cannot multiply BF16.
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.attention.backends.portable.device.kernels:attend_to_slots",
        arguments,
        constants,
        grid=plan.grid(tiles),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling._replace(splits=splits)),
    )
    plan.launch(call)
    if splits > 1:
        _combine(plan, parts, part_lse, out, lse, splits)


def _has_vector_rows(latent: View) -> bool:
    """Triton knows only whether a size or a stride is a multiple of 16."""
    (slots, width), (row_stride, column_stride) = latent.shape, latent.strides
    return latent.aligned and column_stride == 1 and width % 16 == 0 and (slots == 1 or row_stride % 16 == 0)


def _columns(plan: Plan, width: int, value_size: int, is_vectorised: bool) -> Columns:
    if not is_vectorised:
        remedy = "Give it contiguous, aligned rows whose width and stride are multiples of 16"
        plan.miss_tuned_path("latent is loaded one element at a time", remedy)
        return STREAMED
    columns = choose_columns(width, value_size)
    if columns.streamed:
        reason = "the slots of latent are too wide for one tile, so each is read several times"
        plan.miss_tuned_path(reason, "Keep to a width of 576 and a value_size of 512, or less")
    return columns


def _combine(plan: Plan, parts: View, part_lse: View, out: View, lse: View, splits: int) -> None:
    _, heads, value_size = out.shape
    most_splits = max(next_power_of_two(splits), _FEW_SPLITS)
    across = max(ceil_div(value_size, _COMBINED), 1)
    arguments = {
        "parts": Pointer(parts),
        "part_lse": Pointer(part_lse),
        "out": Pointer(out),
        "lse": Pointer(lse),
        "heads": heads,
        "splits": splits,
        "across": across,
        "tiles": lse.numel * across,
        "value_size": Hinted(value_size, wide=False),
    }
    call = KernelCall(
        "anygemm.attention.backends.portable.device.kernels:combine_splits",
        arguments,
        {"SPLITS": most_splits, "COLUMNS": _COMBINED, "ARCH": plan.device.capability},
        grid=plan.grid(lse.numel * across),
        summary=f"combine {splits} partial results",
    )
    plan.launch(call)
