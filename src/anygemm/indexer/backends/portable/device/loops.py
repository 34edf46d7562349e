"""The main loop of the portable kernel: a few queries against a run of keys."""

import triton
import triton.language as tl

from anygemm.formats.records import MX_BLOCK
from anygemm.indexer.backends.portable.records import KeySource
from anygemm.indexer.device.ranges import page_entry, page_of, row_range
from anygemm.indexer.records import PageTable, Ranges, Run
from anygemm.primitives.fp4 import decode_fp4
from anygemm.primitives.fp8 import (
    SOFTWARE_PRODUCT_FACTOR,
    decode_fp8,
    decode_ue8m0,
    mma_pointer,
    split_pairs,
    to_mma_operand,
)
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

# A tile's columns take the queries in turn, this many heads at a time. Where Triton deals the columns out to
# warps, it does so by eights, and a query's heads then stay in one warp.
_HEAD_RUN = tl.constexpr(8)
_MX_BLOCK = tl.constexpr(MX_BLOCK)


@triton.jit
def score_run(
    q: Matrices,
    q_scales: Matrices,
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
    """Rows and heads past the end repeat the last one, which is cheaper than masking them."""
    KEYS: tl.constexpr = TILE.keys
    PRODUCTS: tl.constexpr = TILE.products
    QUERIES: tl.constexpr = TILE.queries // PRODUCTS  # Of one product.
    WIDTH: tl.constexpr = QUERIES * TILE.heads
    PAGE: tl.constexpr = MODE.page_size
    # Pages are looked up a tile ahead by hand, or Triton would spend half of the stages on them.
    following, column = _page_entries(table, run, run.first, KEYS, PAGE), tl.arange(0, WIDTH)
    head = column // (_HEAD_RUN * QUERIES) * _HEAD_RUN + column % _HEAD_RUN
    rows, queries, head_weights, targets = (), (), (), ()
    for product in tl.static_range(PRODUCTS):
        member = run.member + product * QUERIES
        top = run.segment * ranges.segment_rows + member
        rows += (tl.minimum(top + column // _HEAD_RUN % QUERIES, ranges.rows - 1),)
        if not MODE.in_steps:
            own_heads = address(q, rows[product], tl.minimum(head, heads - 1), 0)
            words = _load_words(q_scales, rows[product], head, heads)
            queries += (_load_operands(own_heads, words, None, 0, TILE, MODE, ARCH),)
            head_weights += (_load_weights(weights, rows[product], head, heads, MODE, ARCH),)
        start, end = row_range(ranges, run.segment, member + tl.arange(0, QUERIES)[None, :])
        targets += (
            (address(out, 0, top + tl.arange(0, QUERIES)[None, :], -start if MODE.compressed else 0), start, end),
        )
    for step in tl.range(0, tl.cdiv(run.end - run.first, KEYS), num_stages=TILE.stages):
        first = run.first + step * KEYS
        data, scales, exists = _locate_keys(keys, table, following, run, first, KEYS, MODE)
        following = _page_entries(table, run, first + KEYS, KEYS, PAGE)
        key_scales = _load_scales(scales, exists, MODE)[:, None]
        if not MODE.in_steps:
            operands = _load_operands(data, key_scales, exists, 0, TILE, MODE, ARCH)
        for product in tl.static_range(PRODUCTS):
            if MODE.in_steps:
                totals = _score_in_steps(
                    q,
                    q_scales,
                    weights,
                    rows[product],
                    head,
                    heads,
                    data,
                    key_scales,
                    exists,
                    QUERIES,
                    TILE,
                    MODE,
                    ARCH,
                )
            else:
                scores = _multiply(operands, queries[product], tl.zeros((KEYS, WIDTH), tl.float32))
                totals = _sum_heads(scores, head_weights[product], QUERIES)
            key = first + tl.arange(0, KEYS)[:, None]
            _store(targets[product], out, key, totals if MODE.is_mx else totals * key_scales)


@triton.jit
def _score_in_steps(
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
    totals = tl.zeros((data.shape[0], QUERIES), tl.float32)
    for first_head in range(0, heads, TILE.heads):
        own_heads = address(q, row, tl.minimum(first_head + head, heads - 1), 0)
        words = _load_words(q_scales, row, first_head + head, heads)
        scores = tl.zeros((data.shape[0], row.shape[0]), tl.float32)
        for depth in range(0, MODE.head_size, TILE.depth):
            operands = _load_operands(data, key_scales, exists, depth, TILE, MODE, ARCH)
            scores = _multiply(operands, _load_operands(own_heads, words, None, depth, TILE, MODE, ARCH), scores)
        totals += _sum_heads(scores, _load_weights(weights, row, first_head + head, heads, MODE, ARCH), QUERIES)
    return totals


@triton.jit
def _store(target: tl.tuple, out: Matrices, key: tl.tensor, logits: tl.tensor) -> None:
    pointers, start, end = target
    tl.store(pointers + key.to(tl.int64) * out.column_stride, logits, (key >= start) & (key < end))


@triton.jit
def _page_entries(table: PageTable, run: Run, first: tl.tensor, KEYS: tl.constexpr, PAGE: tl.constexpr) -> tl.tuple:
    """Of a tile: one for each of its one or two pages, or else a vector. Past the run's end, its last page's."""
    entries = ()
    if table is not None:
        if PAGE % KEYS == 0 or 2 * PAGE == KEYS:
            for place in tl.static_range(0, KEYS, PAGE):
                entries += (page_entry(table, run.segment, tl.minimum(first + place, run.end - 1) // PAGE),)
        else:
            entries += (page_entry(table, run.segment, tl.minimum(first + tl.arange(0, KEYS), run.end - 1) // PAGE),)
    return entries


@triton.jit
def _locate_keys(
    keys: KeySource,
    table: PageTable,
    entries: tl.tuple,
    run: Run,
    first: tl.tensor,
    KEYS: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's keys, their scales, and which of them may be read."""
    PAGE: tl.constexpr = MODE.page_size
    place, exists = tl.arange(0, KEYS), tl.full((KEYS,), True, tl.int1)
    if table is None:
        data = keys.data + (first.to(tl.int64) + place) * keys.stride * MODE.key_alignment
        scales, exists = keys.scales + (first.to(tl.int64) + place) * keys.scale_stride, place < run.end - first
    else:
        page = page_of(table, entries[0])
        if len(entries) == 2:
            page, position = tl.where(place < PAGE, page, page_of(table, entries[1])), place % PAGE
        else:
            position = first % PAGE + place if PAGE % KEYS == 0 else (first + place) % PAGE
        data = keys.data + page.to(tl.int64) * keys.page_stride * MODE.key_alignment + position * MODE.key_bytes
        scales = keys.scales + page.to(tl.int64) * keys.scale_page_stride + position * 4
    return data, scales, exists


@triton.jit
def _load_operands(
    rows: tl.tensor,
    scales: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """A tile's depth of these rows, as one matrix or as its even and its odd columns. Only MX scales are applied."""
    CODES: tl.constexpr = 2 if MODE.in_pairs or MODE.is_fp4 else 1
    along = first // CODES + tl.arange(0, TILE.depth // CODES)[None, :]
    if not MODE.is_mx:
        rows = rows.to(tl.pointer_type(tl.uint16)) if MODE.in_pairs else mma_pointer(rows, ARCH)
    pointers = rows[:, None] + along
    inside = tl.full(pointers.shape, True, tl.int1) if exists is None else exists[:, None]
    if MODE.head_size % TILE.depth:
        inside &= along < MODE.head_size // CODES
    codes = tl.load(pointers, inside, other=0.0)
    if MODE.is_mx:
        exponents = (scales >> along // (_MX_BLOCK // CODES) * 8) & 0xFF
        if MODE.head_size % TILE.depth:
            exponents = tl.where(inside, exponents, 0)  # A word's spare bytes could be NaN.
        operands = _decode_mx(codes, decode_ue8m0(exponents), MODE, ARCH)
    elif MODE.in_pairs:
        operands = split_pairs(codes)
    else:
        operands = (to_mma_operand(codes, ARCH),)
    return operands


@triton.jit
def _decode_mx(codes: tl.tensor, scales: tl.tensor, MODE: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """BF16 holds a code times any power of two exactly, as far as its range goes."""
    DTYPE: tl.constexpr = tl.float32 if MODE.widens else tl.bfloat16
    if MODE.is_fp4:
        operands = ((decode_fp4(codes) * scales).to(DTYPE), (decode_fp4(codes >> 4) * scales).to(DTYPE))
    else:
        operands = ((decode_fp8(codes, ARCH) * scales).to(DTYPE),)
    return operands


@triton.jit
def _load_words(q_scales: Matrices, row: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """A column of the MX scales of these heads, if they have any."""
    words = tl.zeros(row.shape, tl.int32)
    if q_scales is not None:
        words = tl.load(address(q_scales, 0, row, tl.minimum(head, heads - 1)))
    return words[:, None]


@triton.jit
def _load_weights(
    weights: Matrices, row: tl.tensor, head: tl.tensor, heads: tl.tensor, MODE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """With the half for `_sum_heads`, and the factor that software decoding leaves out."""
    found = tl.load(address(weights, 0, row, head), head < heads, other=0.0).to(tl.float32)
    return found * (0.5 if ARCH >= 89 or MODE.is_mx else 0.5 * SOFTWARE_PRODUCT_FACTOR)


@triton.jit
def _load_scales(scales: tl.tensor, exists: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE.whole_scales:
        values = tl.load(scales.to(tl.pointer_type(tl.float32)), exists, other=0.0)
    else:
        bits = tl.zeros(scales.shape, tl.uint32)
        for byte in tl.static_range(4):
            bits |= tl.load(scales + byte, exists, other=0).to(tl.uint32) << 8 * byte
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.int32, bitcast=True) if MODE.is_mx else values


@triton.jit
def _multiply(keys: tl.tuple, queries: tl.tuple, scores: tl.tensor) -> tl.tensor:
    for part in tl.static_range(len(keys)):
        scores = tl.dot(keys[part], queries[part].T, scores)
    return scores


@triton.jit
def _sum_heads(scores: tl.tensor, weights: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    terms = (scores + tl.abs(scores)) * weights[None, :]
    runs = terms.reshape(scores.shape[0], scores.shape[1] // (QUERIES * _HEAD_RUN), QUERIES, _HEAD_RUN)
    return tl.sum(tl.sum(runs, 1), 2)
