"""How the portable back end turns a problem into launches. It refuses nothing."""

import functools
import math
from typing import NamedTuple

import torch

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.backends.portable.combine import plan_combine
from anygemm.attention.backends.portable.config import (
    STREAMED,
    AttentionConfig,
    SlotColumns,
    choose_columns,
    choose_config,
    record_columns,
)
from anygemm.attention.backends.portable.records import Indices
from anygemm.attention.caches import Cache
from anygemm.attention.problem import KeyList, Problem
from anygemm.attention.records import Layout, record_arguments, row_arguments
from anygemm.core.checks import check_lengths
from anygemm.core.integers import align, ceil_div
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan


class _List(NamedTuple):
    """The kernel's arguments for one list of keys."""

    cache: Matrices | None = None
    layout: Layout | None = None
    indices: Indices | None = None
    lengths: Matrices | None = None


class Portable(AttentionBackend):
    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        q, lists, sinks, out, lse, scale, _ = problem
        (tokens, heads, width), value_size = q.shape, out.shape[2]
        k = sum(each.indices.shape[1] for each in lists)
        is_vectorised = all(_has_vector_rows(each.cache) for each in lists)
        columns = _columns(plan, lists[0].cache, value_size, is_vectorised)
        config = plan.settings.tiling
        if not isinstance(config, AttentionConfig):
            config = choose_config(tokens, heads, k, columns, plan.device, plan.settings.deterministic)
        keys_per_split = align(ceil_div(k, config.splits), config.block_keys)
        splits = ceil_div(k, keys_per_split)
        partial_out, partial_lse = out, lse
        if splits > 1:  # Rounding the partial results too would add as much noise as rounding the weights does.
            partial_out = plan.allocate((tokens * splits, heads, value_size), torch.float32)
            partial_lse = plan.allocate((tokens * splits, heads), torch.float32)
        value_tiles = max(ceil_div(value_size, columns.value), 1)
        tiles = tokens * splits * value_tiles * ceil_div(heads, config.block_heads)
        check_lengths(plan.operation, "the tiles of the result", (tiles,))

        # Where nothing can be loaded as vectors, one kernel serves every layout and size.
        matrices = Matrices.vectorised if is_vectorised else Matrices.scattered
        size = functools.partial(Hinted, wide=False) if is_vectorised else int
        first = _describe_list(lists[0], q.dtype, is_vectorised)
        extra = _describe_list(lists[1], q.dtype, is_vectorised) if len(lists) > 1 else _List()
        arguments = {
            "q": matrices(q),
            "cache": first.cache,
            "indices": first.indices,
            "lengths": first.lengths,
            "extra_cache": extra.cache,
            "extra": extra.indices,
            "extra_lengths": extra.lengths,
            "sinks": Matrices.scattered(sinks) if sinks and splits == 1 else None,
            "out": Pointer(partial_out),
            "lse": Pointer(partial_lse),
            "scale": scale * math.log2(math.e),
            "heads": heads,
            "keys_per_split": None if first.lengths or extra.lengths else keys_per_split,
            "splits": splits,
            "value_tiles": value_tiles,
            "tiles": tiles,
            "width": None if columns.are_exactly(width) else size(width),
            "value_size": size(value_size),
        }
        constants = {
            "LAYOUT": first.layout,
            "EXTRA_LAYOUT": extra.layout,
            "BLOCK_HEADS": config.block_heads,
            "BLOCK_KEYS": config.block_keys,
            "CHUNK": columns.chunk,
            "CHUNKS": columns.chunks,
            "TAIL_COLUMNS": columns.tail,
            "VALUE_CHUNKS": columns.chunks + columns.tail_is_value,
            "STREAMED": columns.streamed,
            "LOADS_EARLY": config.loads_early,
            "SKIPS_PADDING": splits == 1,
            "SPLITS_SCORES": config.splits_scores,
            "PREFETCHES": config.prefetches and plan.device.kind == "nvidia" and not columns.quantized,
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


def _describe_list(keys: KeyList, dtype: torch.dtype, is_vectorised: bool) -> _List:
    cache, indices, lengths = keys
    matrix = Matrices.by_rows(indices) if is_vectorised else Matrices.scattered(indices)
    return _List(
        *(record_arguments(cache) if cache.is_quantized else row_arguments(cache, dtype, is_vectorised)),
        Indices(matrix.pointer, matrix.row_stride, matrix.column_stride, indices.shape[1], cache.slots),
        lengths and Matrices.scattered(lengths),
    )


def _has_vector_rows(cache: Cache) -> bool:
    """Whether Triton can load slots as vectors. It knows only whether a size or a stride is a multiple of 16."""
    if cache.is_quantized:
        return True
    rows = cache.view(cache.tail, torch.bfloat16)
    is_spaced = all(size == 1 or stride % 16 == 0 for size, stride in zip(rows.shape[:2], rows.strides, strict=False))
    return rows.aligned and rows.strides[2] == 1 and cache.width % 16 == 0 and is_spaced


def _columns(plan: Plan, cache: Cache, value_size: int, is_vectorised: bool) -> SlotColumns:
    if cache.is_quantized:
        return record_columns(cache, value_size)
    if not is_vectorised:
        remedy = "Give it contiguous, aligned rows whose width and strides are multiples of 16"
        plan.miss_tuned_path("latent is loaded one element at a time", remedy)
        return STREAMED
    columns = choose_columns(cache.width, value_size)
    if columns.streamed:
        reason = "the slots of latent are too wide for one tile, so each is read several times"
        plan.miss_tuned_path(reason, "Keep to a width of 576 and a value_size of 512, or less")
    return columns
