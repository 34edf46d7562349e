"""The GEMMs in plain Triton: each is a tile scheduler and an epilogue around the main loop of `loops`."""

import triton
import triton.language as tl

from anygemm.gemm.backends.portable.device.loops import multiply, multiply_widened
from anygemm.gemm.backends.portable.records import KRange, OperandArgs, RowRange
from anygemm.gemm.device.depths import locate, read_size, strides
from anygemm.gemm.device.segments import entry, read_segment
from anygemm.gemm.layout import KGroupLayout, Layout
from anygemm.gemm.problem import HeadSplits
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, split_pairs
from anygemm.primitives.matrices import address
from anygemm.primitives.tile_order import banded
from anygemm.runtime.kernels import Matrices

_SEGMENTS = tl.constexpr(128)  # Row segments or K groups that the tile scheduler reads at once.


@triton.jit
def portable_gemm(
    left: OperandArgs,
    right: OperandArgs,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    gaps: HeadSplits,
    alpha: tl.tensor,
    k: tl.tensor,
    matrix_depth: tl.tensor,
    split_depth: tl.tensor,
    band: tl.tensor,
    SWAP_AB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With split-K, each `split_depth` of K is written to its own matrix of the batch `out`."""
    wait_for_previous_grid(ARCH)
    down, across = tl.cdiv(left.rows, ROWS), tl.cdiv(right.rows, COLUMNS)
    splits = (k - 1) // split_depth + 1
    for index in range(tl.program_id(0), down * across * splits, tl.num_programs(0)):
        split = index % splits
        tile_row, tile_column = banded(index // splits, down, across, band)
        first_k = split * split_depth
        end_k = first_k + tl.minimum(split_depth, k - first_k)
        top, first = tile_row * ROWS, tile_column * COLUMNS
        down_run, across_run = RowRange(0, top, left.rows), RowRange(0, first, right.rows)
        if MODE.slabs:
            slabs = multiply_widened(left, right, down_run, across_run, first_k, end_k, ROWS, COLUMNS, MODE)
        else:
            span = KRange(first_k, end_k, 0, 0, matrix_depth)
            slabs = (multiply(left, right, down_run, across_run, span, ROWS, COLUMNS, MODE, ARCH),)
        for slab in tl.static_range(len(slabs)):
            total = slabs[slab] * SOFTWARE_PRODUCT_FACTOR if MODE.slabs else slabs[slab]
            rows = top + slab * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
            columns = first + tl.arange(0, COLUMNS)[None, :]
            inside = (rows < left.rows) & (columns < right.rows)
            if alpha is not None:
                total *= alpha
            if SWAP_AB:
                rows = _past_gaps(rows, gaps)
            else:
                columns = _past_gaps(columns, gaps)
            _store(total, out, addend, bias, split, rows, columns, inside)


@triton.jit
def widen_tiles(
    source: Matrices,
    out: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Decode aligned rows to FP16 in the order in which they are multiplied, padded with zeros to whole tiles.

    Each ROWS x DEPTH tile is stored as a matrix of its even columns, then one of its odd columns.
    """
    PAIRS: tl.constexpr = DEPTH // 2
    wait_for_previous_grid(ARCH)
    across = tl.cdiv(k, DEPTH)
    row, pair = tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        source_row, source_pair = tile // across * ROWS + row, tile % across * PAIRS + pair
        pairs = address(source, 0, source_row, 0).to(tl.pointer_type(tl.uint16)) + source_pair
        even, odd = split_pairs(tl.load(pairs, (source_row < rows) & (source_pair < k // 2), other=0))
        evens = out + tl.cast(tile, tl.int64) * (ROWS * DEPTH) + row * PAIRS + pair
        tl.store(evens, even)
        tl.store(evens + ROWS * PAIRS, odd)


@triton.jit
def portable_grouped_gemm(
    tokens: OperandArgs,
    weights: OperandArgs,
    out: Matrices,
    addend: Matrices,
    layout: Layout,
    k: tl.tensor,
    KIND: tl.constexpr,
    SWAP_AB: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A persistent kernel. Each CTA counts the live tiles from the layout, so dead rows cost no tile."""
    wait_for_previous_grid(ARCH)
    index = tl.program_id(0)
    for start in range(0, layout.segments, _SEGMENTS):
        _, firsts, _, reaches = read_segment(layout, start + tl.arange(0, _SEGMENTS), KIND)
        tile_ends = tl.cumsum(tl.cdiv(reaches - firsts, TOKENS) * layout.across, 0)
        tiles = tl.max(tile_ends)
        while index < tiles:
            is_before = tile_ends <= index
            expert, first, end, reach = read_segment(layout, start + tl.sum(is_before.to(tl.int32)), KIND)
            within = index - tl.max(tl.where(is_before, tile_ends, 0))
            down, across = banded(within, tl.cdiv(reach - first, TOKENS), layout.across, 1024 // TOKENS)
            top, left = first + down * TOKENS, across * WIDTH
            rows, columns = top + tl.arange(0, TOKENS), left + tl.arange(0, WIDTH)
            is_live = rows < end
            if KIND == "row_experts":
                is_live &= entry(layout, tl.minimum(rows, reach - 1)) >= 0
                end = tl.max(tl.where(is_live, rows + 1, top))
            token_run, weight_run = RowRange(expert, top, end), RowRange(expert, left, weights.rows)
            span = KRange(0, tl.where(top < end, k, 0), 0, 0, 0)
            if SWAP_AB:
                total = multiply(weights, tokens, weight_run, token_run, span, WIDTH, TOKENS, MODE, ARCH).T
            else:
                total = multiply(tokens, weights, token_run, weight_run, span, TOKENS, WIDTH, MODE, ARCH)
            inside = (rows < reach)[:, None] & (columns < weights.rows)[None, :]
            total = tl.where((rows < end)[:, None], total, 0.0)
            _store(total, out, addend, None, expert, rows[:, None], columns[None, :], inside)
            index += tl.num_programs(0)
        index -= tiles


@triton.jit
def portable_k_grouped_gemm(
    left: OperandArgs,
    right: OperandArgs,
    out: Matrices,
    addend: Matrices,
    layout: KGroupLayout,
    KIND: tl.constexpr,
    IN_PLACE: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each tile sums the earlier groups' sizes to find its K. GRAIN divides the alignment, for vector loads."""
    wait_for_previous_grid(ARCH)
    down, across = tl.cdiv(left.rows, ROWS), tl.cdiv(right.rows, COLUMNS)
    for index in range(tl.program_id(0), layout.groups * down * across, tl.num_programs(0)):
        group = tl.cast(index, tl.int32) // (down * across)
        before, scales_before = group * 0, group * 0
        for first in range(0, group, _SEGMENTS):
            earlier = first + tl.arange(0, _SEGMENTS)
            lengths, scale_lengths = strides(layout, tl.where(earlier < group, read_size(layout, earlier, KIND), 0))
            before, scales_before = before + tl.sum(lengths), scales_before + tl.sum(scale_lengths)
        start, scale_start, size = locate(layout, group, read_size(layout, group, KIND), before, scales_before, KIND)
        if size > (0 if IN_PLACE else -1):
            length, _ = strides(layout, size)
            span = KRange(0, size, start // GRAIN * GRAIN, scale_start, length // GRAIN * GRAIN)
            tile_row, tile_column = banded(index % (down * across), down, across, 1024 // ROWS)
            down_run, across_run = (
                RowRange(0, tile_row * ROWS, left.rows),
                RowRange(0, tile_column * COLUMNS, right.rows),
            )
            total = multiply(left, right, down_run, across_run, span, ROWS, COLUMNS, MODE, ARCH)
            rows = down_run.first + tl.arange(0, ROWS)[:, None]
            columns = across_run.first + tl.arange(0, COLUMNS)[None, :]
            _store(total, out, addend, None, group, rows, columns, (rows < left.rows) & (columns < right.rows))


@triton.jit
def sum_splits(
    parts: Matrices,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    gaps: HeadSplits,
    splits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Add up to SPLITS partial products in a fixed order."""
    wait_for_previous_grid(ARCH)
    across = tl.cdiv(columns, COLUMNS)
    for index in range(tl.program_id(0), rows * across, tl.num_programs(0)):
        row, column = index // across, index % across * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for split in tl.static_range(SPLITS):
            exists = tl.full((COLUMNS,), split, tl.int32) < splits  # Triton 3.9's interpreter breaks a scalar mask.
            total += tl.load(address(parts, split, row, column), (column < columns) & exists, other=0.0)
        _store(total, out, addend, bias, 0, row, _past_gaps(column, gaps), column < columns)


@triton.jit
def _past_gaps(columns: tl.tensor, gaps: HeadSplits) -> tl.tensor:
    if gaps is not None:
        columns += (columns + gaps.right) // (gaps.left + gaps.right) * gaps.middle
    return columns


@triton.jit
def _store(
    total: tl.tensor,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> None:
    if bias is not None:
        total += tl.load(address(bias, 0, rows, columns), inside).to(tl.float32)
    if addend is not None:
        total += tl.load(address(addend, batch, rows, columns), inside).to(tl.float32)
    tl.store(address(out, batch, rows, columns), total, inside)
