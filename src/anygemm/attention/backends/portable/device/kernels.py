"""Sparse attention with an online softmax, as in FlashAttention, over gathered slots that are both key and value.

Scores are in base 2, and every log-sum-exp in memory is natural. A CTA's loads, MMAs and softmax run one after
another, which bounds its speed with many heads. A fixed maximum in place of the running one would gain 5% on long
rows, but loses as much in decode, and needs a second pass when it overflows.
"""

import math

import triton
import triton.language as tl

from anygemm.attention.backends.portable.device.loads import (
    list_length,
    live_end,
    load_columns,
    load_records,
    load_slots,
    locate_slots,
    prefetch_rows,
)
from anygemm.attention.backends.portable.records import Indices
from anygemm.attention.device.slots import is_slot
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_MINUS_INF = tl.constexpr(-math.inf)
_LN_2 = tl.constexpr(math.log(2))
_WARPGROUP_KEYS = tl.constexpr(32)  # With SPLITS_SCORES, each warpgroup has the scores of this many keys.


@triton.jit
def attend_to_slots(
    q: Matrices,
    cache: Matrices,
    indices: Indices,
    lengths: Matrices,
    extra_cache: Matrices,
    extra: Indices,
    extra_lengths: Matrices,
    sinks: Matrices,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    keys_per_split: tl.tensor,
    splits: tl.tensor,
    value_tiles: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    value_size: tl.tensor,
    LAYOUT: tl.constexpr,
    EXTRA_LAYOUT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    TAIL_COLUMNS: tl.constexpr,
    VALUE_CHUNKS: tl.constexpr,
    STREAMED: tl.constexpr,
    LOADS_EARLY: tl.constexpr,
    SKIPS_PADDING: tl.constexpr,
    SPLITS_SCORES: tl.constexpr,
    PREFETCHES: tl.constexpr,
    UPCASTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is some heads of one token, over one split of its keys. `out` is [tokens, splits, heads, value size].

    `config.py` explains the compile-time values. Rows are held as tuples of column chunks, one for each load. With no
    `keys_per_split`, the keys that each token has are shared evenly between the splits.
    """
    wait_for_previous_grid(ARCH)
    slots = indices.slots if extra is None else indices.slots + extra.slots
    head_tiles = tl.cdiv(heads, BLOCK_HEADS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # Neighbouring tiles read the same slots, and so find them in L2.
        head = tile % head_tiles * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        value_tile = tile // head_tiles % value_tiles if STREAMED else 0
        token_split = tile // head_tiles // value_tiles
        token = token_split // splits
        seam = list_length(indices, lengths, token)
        length = seam if extra is None else seam + list_length(extra, extra_lengths, token)
        share = tl.cdiv(tl.cdiv(length, BLOCK_KEYS), splits) * BLOCK_KEYS if keys_per_split is None else keys_per_split
        first = token_split % splits * share
        end = first + tl.minimum(share, length - first)
        # Indices are read one tile ahead by hand, or Triton would spend half of the pipeline stages on them.
        next_slot = load_slots(indices, extra, token, seam, first, end, BLOCK_KEYS)
        q_rows = address(q, token, head, 0)
        columns, accumulators, queries = (), (), ()
        for chunk in tl.static_range(CHUNKS):
            columns += ((value_tile * CHUNKS + chunk) * CHUNK + tl.arange(0, CHUNK),)
        if not STREAMED:
            if TAIL_COLUMNS:
                columns += (CHUNKS * CHUNK + tl.arange(0, TAIL_COLUMNS),)
            for chunk in tl.static_range(len(columns)):
                queries += (load_columns(q_rows, q.column_stride, head < heads, columns[chunk], width, UPCASTS),)
        for chunk in tl.static_range(VALUE_CHUNKS):
            accumulators += (tl.zeros((BLOCK_HEADS, columns[chunk].shape[0]), tl.float32),)
        if SKIPS_PADDING:
            end = live_end(indices, extra, token, seam, first, end, slots)

        row_max = tl.full((BLOCK_HEADS,), _MINUS_INF, tl.float32)
        # Each thread keeps its own part of the row sums. Reducing them in the loop would cost a barrier.
        partial_sums = tl.zeros(
            (BLOCK_HEADS, BLOCK_KEYS // _WARPGROUP_KEYS, 8) if SPLITS_SCORES else (BLOCK_HEADS, BLOCK_KEYS), tl.float32
        )
        for start in tl.range(first, end, BLOCK_KEYS, num_stages=2 if LOADS_EARLY else None):
            if PREFETCHES:
                ahead = load_slots(indices, extra, token, seam, start + BLOCK_KEYS, end, BLOCK_KEYS)
                prefetch_rows(
                    locate_slots(cache, extra_cache, ahead, indices.slots, LAYOUT, EXTRA_LAYOUT),
                    is_slot(ahead, slots),
                    CHUNKS * CHUNK + TAIL_COLUMNS if width is None else width,
                )
            slot, next_slot = next_slot, load_slots(indices, extra, token, seam, start + BLOCK_KEYS, end, BLOCK_KEYS)
            is_live = is_slot(slot, slots)
            values, keys = (), ()
            if LAYOUT.code_columns:
                blocks = load_records(
                    cache, extra_cache, slot, indices.slots, is_live, TAIL_COLUMNS, LAYOUT, EXTRA_LAYOUT, ARCH
                )
                for chunk in tl.static_range(len(columns)):
                    values += (blocks[chunk].to(queries[chunk].dtype),)
            else:
                rows = locate_slots(cache, extra_cache, slot, indices.slots, LAYOUT, EXTRA_LAYOUT)
                step = cache.column_stride
                if extra is not None and LAYOUT.slot_stride is None:
                    step = tl.where(is_slot(slot, indices.slots), step, extra_cache.column_stride)[:, None]
                for chunk in tl.static_range(len(columns)):
                    values += (load_columns(rows, step, is_live, columns[chunk], width, UPCASTS),)
            for chunk in tl.static_range(len(columns)):
                keys += (values[chunk].T,)  # Inside the branch below, Triton would give the tail a third stage.
            scores = tl.zeros((BLOCK_HEADS, BLOCK_KEYS), tl.float32)
            if STREAMED:
                for left in range(0, width, TAIL_COLUMNS):
                    column = left + tl.arange(0, TAIL_COLUMNS)
                    q_chunk = load_columns(q_rows, q.column_stride, head < heads, column, width, UPCASTS)
                    scores = tl.dot(q_chunk, load_columns(rows, step, is_live, column, width, UPCASTS).T, scores)
            # This branch is always taken. Triton issues the next tile's loads after this one's MMAs, unless those are
            # behind a branch.
            if not LOADS_EARLY or start < length:
                if LOADS_EARLY:  # Loading the mask again saves a trip through shared memory, and two barriers.
                    is_live = is_slot(load_slots(indices, extra, token, seam, start, end, BLOCK_KEYS), slots)
                for chunk in tl.static_range(len(queries) - 1, -1, -1):
                    scores = _break_dot_chain(tl.dot(queries[chunk], keys[chunk], scores), indices.k, SPLITS_SCORES)
                scores = tl.where(is_live[None, :], scores * scale, _MINUS_INF)
                old_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1))
                rescale = tl.exp2(old_max - _safe_max(row_max))[:, None]
                probs = tl.exp2(scores - _safe_max(row_max)[:, None])
                if SPLITS_SCORES:
                    partial_sums = partial_sums * rescale[:, :, None] + tl.sum(
                        probs.reshape(BLOCK_HEADS, BLOCK_KEYS // _WARPGROUP_KEYS, _WARPGROUP_KEYS // 8, 8), 2
                    )
                else:
                    partial_sums = partial_sums * rescale + probs
                updated = ()
                for chunk in tl.static_range(VALUE_CHUNKS):
                    updated += (tl.dot(probs.to(values[chunk].dtype), values[chunk], accumulators[chunk] * rescale),)
                accumulators = updated

        row_sum = _safe_sum(tl.sum(tl.sum(partial_sums, 2) if SPLITS_SCORES else partial_sums, 1))
        row = token_split.to(tl.int64) * heads + head
        log_sum, factor = (row_max + tl.log2(row_sum)) * _LN_2, 1 / row_sum
        tl.store(lse + row, log_sum, head < tl.where(value_tile == 0, heads, 0))
        if sinks is not None:
            factor *= _share_beside_sink(log_sum, tl.load(address(sinks, 0, 0, head), head < heads, other=0))
        for chunk in tl.static_range(VALUE_CHUNKS):
            mask = (head < heads)[:, None] & (columns[chunk] < value_size)[None, :]
            pointers = out + row[:, None] * value_size + columns[chunk][None, :]
            tl.store(pointers, accumulators[chunk] * factor[:, None], mask)


@triton.jit
def combine_splits(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    sinks: Matrices,
    out: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    head_tiles: tl.tensor,
    column_tiles: tl.tensor,
    tiles: tl.tensor,
    value_size: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Average each head's partial outputs, weighted by the softmax of their log-sum-exps."""
    wait_for_previous_grid(ARCH)
    split = tl.arange(0, MAX_SPLITS)[:, None]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, within = tile // (head_tiles * column_tiles), tile % (head_tiles * column_tiles)
        head = within // column_tiles * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        column = within % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        row, partial = token.to(tl.int64) * heads + head, (token.to(tl.int64) * splits + split) * heads + head[None, :]
        exists = (split < splits) & (head < heads)[None, :]
        lses = tl.load(partial_lse + partial, exists, other=_MINUS_INF)
        pointers = partial_out + partial[:, :, None] * value_size + column[None, None, :]
        values = tl.load(pointers, exists[:, :, None] & (column < value_size)[None, None, :], other=0)
        max_lse = tl.max(lses, 0)
        weights = tl.exp(lses - _safe_max(max_lse)[None, :])
        row_sum = _safe_sum(tl.sum(weights, 0))
        log_sum, factor = max_lse + tl.log(row_sum), 1 / row_sum
        if sinks is not None:
            factor *= _share_beside_sink(log_sum, tl.load(address(sinks, 0, 0, head), head < heads, other=0.0))
        average = tl.sum(values.to(tl.float32) * weights[:, :, None], 0) * factor[:, None]
        inside = (head < heads)[:, None] & (column < value_size)[None, :]
        tl.store(out + row[:, None] * value_size + column[None, :], average, inside)
        tl.store(lse + row, log_sum, head < tl.where(within % column_tiles == 0, heads, 0))


@triton.jit
def _share_beside_sink(log_sum: tl.tensor, sink: tl.tensor) -> tl.tensor:
    """The keys' share of a softmax that includes the sink."""
    return 1 / (1 + tl.exp(sink - _safe_max(log_sum)))


@triton.jit
def _break_dot_chain(scores: tl.tensor, k: tl.tensor, SPLITS_SCORES: tl.constexpr) -> tl.tensor:
    """Return `scores` unchanged, through a branch that is never taken.

    When one dot feeds another, Triton lays all its warps along M, so two warpgroups would each compute the same 64
    rows. It does not see the chain through a branch, and then gives each warpgroup half of N.
    """
    if SPLITS_SCORES:
        if k < 0:
            scores += 1.0
    return scores


@triton.jit
def _safe_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from the scores. For a row with no key yet, subtracting its -inf would give NaN."""
    return tl.where(row_max == _MINUS_INF, 0.0, row_max)


@triton.jit
def _safe_sum(row_sum: tl.tensor) -> tl.tensor:
    """What to divide by. A row with no keys then gets zeros, and a log-sum-exp of -inf."""
    return tl.where(row_sum == 0, 1.0, row_sum)
