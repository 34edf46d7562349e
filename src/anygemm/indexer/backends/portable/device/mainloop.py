"""The main loop of the portable kernel: a tile of queries against an interval of keys."""

import triton
import triton.language as tl

from anygemm.indexer.backends.portable.device.loads import (
    load_key_scales,
    load_operands,
    load_page_entries,
    load_query_scales,
    load_weights,
    locate_keys,
)
from anygemm.indexer.backends.portable.records import KeySource
from anygemm.indexer.device.ranges import row_range
from anygemm.indexer.records import PageTable, Ranges, WorkTile
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

# Along N, the queries are interleaved this many heads at a time. Triton spreads columns over warps in eights, so
# each query's heads then stay in one warp, and their sum needs no shared memory.
_INTERLEAVE = tl.constexpr(8)


@triton.jit
def score_work_tile(
    q: Matrices,
    q_scales: Matrices,
    weights: Matrices,
    heads: tl.tensor,
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    work: WorkTile,
    out: Matrices,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Rows and heads past the end repeat the last one, which is cheaper than masking their loads."""
    BLOCK_KEYS: tl.constexpr = TILE.block_keys
    DOTS: tl.constexpr = TILE.dots
    QUERIES: tl.constexpr = TILE.block_queries // DOTS  # In one dot.
    DOT_N: tl.constexpr = QUERIES * TILE.block_heads
    PAGE_SIZE: tl.constexpr = MODE.page_size
    # The page table is read one tile ahead by hand, or Triton would spend half of the pipeline stages on it.
    next_entries, column = load_page_entries(table, work, work.first_key, BLOCK_KEYS, PAGE_SIZE), tl.arange(0, DOT_N)
    head = column // (_INTERLEAVE * QUERIES) * _INTERLEAVE + column % _INTERLEAVE
    rows, queries, head_weights, outputs = (), (), (), ()  # Each has an item for every dot.
    for dot in tl.static_range(DOTS):
        row_in_group = work.row_in_group + dot * QUERIES
        first_row = work.group * ranges.rows_per_group + row_in_group
        rows += (tl.minimum(first_row + column // _INTERLEAVE % QUERIES, ranges.rows - 1),)
        if not MODE.loops_over_query:
            head_pointers = address(q, rows[dot], tl.minimum(head, heads - 1), 0)
            head_scales = load_query_scales(q_scales, rows[dot], head, heads)
            queries += (load_operands(head_pointers, head_scales, None, 0, TILE, MODE, ARCH),)
            head_weights += (load_weights(weights, rows[dot], head, heads, MODE, ARCH),)
        start, end = row_range(ranges, work.group, row_in_group + tl.arange(0, QUERIES)[None, :])
        out_rows = address(out, 0, first_row + tl.arange(0, QUERIES)[None, :], -start if MODE.compressed else 0)
        outputs += ((out_rows, start, end),)
    for key_tile in tl.range(0, tl.cdiv(work.end_key - work.first_key, BLOCK_KEYS), num_stages=TILE.stages):
        first_key = work.first_key + key_tile * BLOCK_KEYS
        data, scales, exists = locate_keys(keys, table, next_entries, work, first_key, BLOCK_KEYS, MODE)
        next_entries = load_page_entries(table, work, first_key + BLOCK_KEYS, BLOCK_KEYS, PAGE_SIZE)
        key_scales = load_key_scales(scales, exists, MODE)[:, None]
        if not MODE.loops_over_query:
            operands = load_operands(data, key_scales, exists, 0, TILE, MODE, ARCH)
        for dot in tl.static_range(DOTS):
            if MODE.loops_over_query:
                logits = _score_large_queries(
                    q, q_scales, weights, rows[dot], head, heads, data, key_scales, exists, QUERIES, TILE, MODE, ARCH
                )
            else:
                scores = _multiply(operands, queries[dot], tl.zeros((BLOCK_KEYS, DOT_N), tl.float32))
                logits = _sum_heads(scores, head_weights[dot], QUERIES)
            key = first_key + tl.arange(0, BLOCK_KEYS)[:, None]
            _store(outputs[dot], out, key, logits if MODE.mx_block else logits * key_scales)


@triton.jit
def _score_large_queries(
    q: Matrices,
    q_scales: Matrices,
    weights: Matrices,
    row: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    data: tl.tensor,
    key_scales: tl.tensor,
    exists: tl.tensor,
    QUERIES: tl.constexpr,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Queries that do not fit the tile are loaded again for each tile of keys, in blocks of heads and of K."""
    logits = tl.zeros((data.shape[0], QUERIES), tl.float32)
    for first_head in range(0, heads, TILE.block_heads):
        head_pointers = address(q, row, tl.minimum(first_head + head, heads - 1), 0)
        head_scales = load_query_scales(q_scales, row, first_head + head, heads)
        scores = tl.zeros((data.shape[0], row.shape[0]), tl.float32)
        for k in range(0, MODE.head_size, TILE.block_k):
            operands = load_operands(data, key_scales, exists, k, TILE, MODE, ARCH)
            scores = _multiply(operands, load_operands(head_pointers, head_scales, None, k, TILE, MODE, ARCH), scores)
        logits += _sum_heads(scores, load_weights(weights, row, first_head + head, heads, MODE, ARCH), QUERIES)
    return logits


@triton.jit
def _multiply(keys: tl.tuple, queries: tl.tuple, scores: tl.tensor) -> tl.tensor:
    for part in tl.static_range(len(keys)):
        scores = tl.dot(keys[part], queries[part].T, scores)
    return scores


@triton.jit
def _sum_heads(scores: tl.tensor, half_weights: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """`x + |x|` is twice the ReLU, and an addition has twice the throughput of a maximum."""
    terms = (scores + tl.abs(scores)) * half_weights[None, :]
    by_query = terms.reshape(scores.shape[0], scores.shape[1] // (QUERIES * _INTERLEAVE), QUERIES, _INTERLEAVE)
    return tl.sum(tl.sum(by_query, 1), 2)


@triton.jit
def _store(output: tl.tuple, out: Matrices, key: tl.tensor, logits: tl.tensor) -> None:
    pointers, start, end = output
    tl.store(pointers + key.to(tl.int64) * out.column_stride, logits, (key >= start) & (key < end))
