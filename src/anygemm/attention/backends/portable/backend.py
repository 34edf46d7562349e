"""How the portable back end turns a problem into launches. It refuses nothing."""

import functools
import math

import torch

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.backends.portable.combine import plan_combine
from anygemm.attention.backends.portable.config import (
    STREAMED,
    AttentionConfig,
    SlotColumns,
    choose_columns,
    choose_config,
)
from anygemm.attention.problem import Problem
from anygemm.core.checks import check_lengths
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan, Refusal


class Portable(AttentionBackend):
    def refusal(self, problem: Problem) -> Refusal | None:
        cache, _, lengths = problem.lists[0]
        is_plain = len(problem.lists) == 1 and not (cache.is_quantized or cache.is_paged or lengths or problem.sinks)
        return None if is_plain else Refusal("its kernel takes one list of evenly spaced 16-bit slots, and no sinks")

    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        q, ((cache, indices, _),), _, out, lse, scale = problem
        pages = cache.view(cache.tail, q.dtype)
        latent = pages._replace(shape=pages.shape[1:], strides=pages.strides[1:])
        (tokens, heads, width), k, value_size = q.shape, indices.shape[1], out.shape[2]
        is_vectorised = _has_vector_rows(latent)
        columns = _columns(plan, width, value_size, is_vectorised)
        config = plan.settings.tiling
        if not isinstance(config, AttentionConfig):
            config = choose_config(tokens, heads, k, columns, plan.device, plan.settings.deterministic)
        keys_per_split = align(ceil_div(k, config.splits), config.block_keys)
        splits = ceil_div(k, keys_per_split)
        partial_out, partial_lse = out, lse
        if splits > 1:
            partial_out = plan.allocate((tokens * splits, heads, value_size), out.dtype)
            partial_lse = plan.allocate((tokens * splits, heads), torch.float32)
        value_tiles = max(ceil_div(value_size, columns.value), 1)
        tiles = tokens * splits * value_tiles * ceil_div(heads, config.block_heads)
        check_lengths(plan.operation, "the tiles of the result", (tiles,))

        # Where nothing can be loaded as vectors, one kernel serves every layout and size.
        matrices = Matrices.vectorised if is_vectorised else Matrices.scattered
        size = functools.partial(Hinted, wide=False) if is_vectorised else int
        arguments = {
            "q": matrices(q),
            "latent": matrices(latent),
            "indices": Matrices.by_rows(indices) if is_vectorised else Matrices.scattered(indices),
            "out": Pointer(partial_out),
            "lse": Pointer(partial_lse),
            "scale": scale * math.log2(math.e),
            "heads": heads,
            "slots": latent.shape[0],
            "k": k,
            "keys_per_split": keys_per_split,
            "splits": splits,
            "value_tiles": value_tiles,
            "tiles": tiles,
            "width": None if columns.are_exactly(width) else size(width),
            "value_size": size(value_size),
        }
        constants = {
            "SLOT_STRIDE": (latent.strides[0] if latent.shape[0] > 1 else width) if is_vectorised else None,
            "BLOCK_HEADS": config.block_heads,
            "BLOCK_KEYS": config.block_keys,
            "VALUE_COLUMNS": columns.value,
            "TAIL_COLUMNS": columns.tail,
            "STREAMED": columns.streamed,
            "LOADS_EARLY": config.loads_early,
            "SKIPS_PADDING": splits == 1,
            "SPLITS_SCORES": config.splits_scores,
            "PREFETCHES": config.prefetches and plan.device.kind == "nvidia",
            "UPCASTS": not plan.device.is_gpu,  # Triton's interpreter cannot multiply BF16.
            "ARCH": plan.device.capability,
        }
        call = KernelCall(
            "anygemm.attention.backends.portable.device.kernels:attend_to_slots",
            arguments,
            constants,
            grid=plan.grid(tiles),
            warps=config.warps,
            stages=config.stages,
            summary=str(config._replace(splits=splits)),
        )
        plan.launch(call)
        if splits > 1:
            plan_combine(plan, partial_out, partial_lse, problem, splits)


def _has_vector_rows(latent: View) -> bool:
    """Whether Triton can load slots as vectors. It knows only whether a size or a stride is a multiple of 16."""
    (slots, width), (row_stride, column_stride) = latent.shape, latent.strides
    return latent.aligned and column_stride == 1 and width % 16 == 0 and (slots == 1 or row_stride % 16 == 0)


def _columns(plan: Plan, width: int, value_size: int, is_vectorised: bool) -> SlotColumns:
    if not is_vectorised:
        remedy = "Give it contiguous, aligned rows whose width and stride are multiples of 16"
        plan.miss_tuned_path("latent is loaded one element at a time", remedy)
        return STREAMED
    columns = choose_columns(width, value_size)
    if columns.streamed:
        reason = "the slots of latent are too wide for one tile, so each is read several times"
        plan.miss_tuned_path(reason, "Keep to a width of 576 and a value_size of 512, or less")
    return columns
