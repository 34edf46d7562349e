"""The main loop of the portable kernel: a few queries against a run of keys."""

import triton
import triton.language as tl

from anygemm.indexer.portable.records import KeySource
from anygemm.indexer.ranges import page_of, row_range
from anygemm.indexer.records import PageTable, Ranges, Run
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, mma_pointer, split_pairs, to_mma_operand
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

# A tile's columns take the queries in turn, this many heads at a time. Where Triton deals the columns out to
# warps, it does so by eights, and a query's heads then stay in one warp.
_HEAD_RUN = tl.constexpr(8)


@triton.jit
def score_run(
    q: Matrices,
    weights: Matrices,
    heads: tl.tensor,
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    run: Run,
    out: Matrices,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Keys, rows and heads past the end repeat the last one, which is cheaper than masking them."""
    KEYS: tl.constexpr = TILE.keys
    QUERIES: tl.constexpr = TILE.queries
    WIDTH: tl.constexpr = QUERIES * TILE.heads
    top, column = run.segment * ranges.segment_rows + run.member, tl.arange(0, WIDTH)
    row = tl.minimum(top + column // _HEAD_RUN % QUERIES, ranges.rows - 1)
    head = column // (_HEAD_RUN * QUERIES) * _HEAD_RUN + column % _HEAD_RUN
    if not MODE.in_steps:
        queries = _load_operands(address(q, row, tl.minimum(head, heads - 1), 0), 0, TILE, MODE, ARCH)
        head_weights = _load_weights(weights, row, head, heads)
    start, end = row_range(ranges, run.segment, run.member + tl.arange(0, QUERIES))
    logits = address(out, 0, top + tl.arange(0, QUERIES), -start if MODE.compressed else 0)[None, :]
    for step in tl.range(0, tl.cdiv(run.end - run.first, KEYS), num_stages=TILE.stages):
        first = run.first + step * KEYS
        key = first + tl.arange(0, KEYS)
        data, scales = _locate_keys(keys, table, run, first, tl.minimum(key, run.end - 1), KEYS, MODE)
        if MODE.in_steps:
            totals = tl.zeros((KEYS, QUERIES), tl.float32)
            for first_head in range(0, heads, TILE.heads):
                own_heads = address(q, row, tl.minimum(first_head + head, heads - 1), 0)
                scores = tl.zeros((KEYS, WIDTH), tl.float32)
                for depth in range(0, MODE.head_size, TILE.depth):
                    right = _load_operands(own_heads, depth, TILE, MODE, ARCH)
                    scores = _multiply(_load_operands(data, depth, TILE, MODE, ARCH), right, scores)
                totals += _sum_heads(scores, _load_weights(weights, row, first_head + head, heads), QUERIES)
        else:
            scores = _multiply(_load_operands(data, 0, TILE, MODE, ARCH), queries, tl.zeros((KEYS, WIDTH), tl.float32))
            totals = _sum_heads(scores, head_weights, QUERIES)
        totals = totals if ARCH >= 89 else totals * SOFTWARE_PRODUCT_FACTOR
        inside = (key[:, None] >= start[None, :]) & (key[:, None] < end[None, :])
        tl.store(
            logits + key[:, None].to(tl.int64) * out.column_stride, totals * _load_scales(scales, MODE)[:, None], inside
        )


@triton.jit
def _locate_keys(
    keys: KeySource,
    table: PageTable,
    run: Run,
    first: tl.tensor,
    key: tl.tensor,
    KEYS: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if table is None:
        offsets, scales = key.to(tl.int64) * keys.stride, keys.scales + key.to(tl.int64) * keys.scale_stride
        data = keys.data + offsets * MODE.key_alignment
    else:
        index = (first if MODE.page_size % KEYS == 0 else key) // MODE.page_size
        page, position = page_of(table, run.segment, index).to(tl.int64), key % MODE.page_size
        data = keys.data + page * keys.page_stride * MODE.key_alignment + position * MODE.head_size
        scales = keys.scales + page * keys.scale_page_stride + position * 4
    return data, scales


@triton.jit
def _load_operands(
    rows: tl.tensor, first: tl.tensor, TILE: tl.constexpr, MODE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tuple:
    """A tile's depth of these rows, as one matrix or as its even and its odd columns."""
    CODES: tl.constexpr = 2 if MODE.in_pairs else 1
    along = first // CODES + tl.arange(0, TILE.depth // CODES)[None, :]
    pointers = (rows.to(tl.pointer_type(tl.uint16)) if MODE.in_pairs else mma_pointer(rows, ARCH))[:, None] + along
    if MODE.head_size % TILE.depth:
        codes = tl.load(pointers, along < MODE.head_size // CODES, other=0.0)
    else:
        codes = tl.load(pointers)
    if MODE.in_pairs:
        operands = split_pairs(codes)
    else:
        operands = (to_mma_operand(codes, ARCH),)
    return operands


@triton.jit
def _load_weights(weights: Matrices, row: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tl.load(address(weights, 0, row, head), head < heads, other=0.0).to(tl.float32)


@triton.jit
def _load_scales(scales: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE.whole_scales:
        values = tl.load(scales.to(tl.pointer_type(tl.float32)))
    else:
        bits = tl.zeros(scales.shape, tl.uint32)
        for byte in tl.static_range(4):
            bits |= tl.load(scales + byte).to(tl.uint32) << 8 * byte
        values = bits.to(tl.float32, bitcast=True)
    return values


@triton.jit
def _multiply(keys: tl.tuple, queries: tl.tuple, scores: tl.tensor) -> tl.tensor:
    for part in tl.static_range(len(keys)):
        scores = tl.dot(keys[part], queries[part].T, scores)
    return scores


@triton.jit
def _sum_heads(scores: tl.tensor, weights: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    terms = tl.maximum(scores, 0.0) * weights[None, :]
    runs = terms.reshape(scores.shape[0], scores.shape[1] // (QUERIES * _HEAD_RUN), QUERIES, _HEAD_RUN)
    return tl.sum(tl.sum(runs, 1), 2)
