"""The main loop of the portable kernels: one tile's product over a run of K."""

import triton
import triton.language as tl

from anygemm.gemm.backends.portable.device.addresses import load_data, load_scales, row_offsets, scales_at, stored_rows
from anygemm.gemm.backends.portable.device.fp4_loops import multiply_fp4
from anygemm.gemm.backends.portable.records import KRange, OperandArgs, RowRange
from anygemm.primitives.fp4 import decode_fp4
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, decode_fp8, mma_pointer, split_pairs, to_mma_operand


@triton.jit
def multiply(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    if MODE.fine_scales:
        total = _multiply_dequantised(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
    elif MODE.left_fp4 or MODE.right_fp4:
        total = multiply_fp4(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
    else:
        total = _multiply_blocks(left, right, down, across, span, ROWS, COLUMNS, MODE, ARCH)
    return total


@triton.jit
def multiply_widened(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """For a left operand that `widen_tiles` has decoded to FP16. The accumulator is split into slabs of rows.

    Triton spreads the warps of a short, wide slab along N, so each FP8 code on the right is decoded by one warp only.
    This saves two fifths of the loop's instructions.
    """
    DEPTH: tl.constexpr = MODE.depth
    SLABS: tl.constexpr = MODE.slabs
    SLAB: tl.constexpr = ROWS // SLABS
    PAIRS: tl.constexpr = DEPTH // 2
    UNSCALED: tl.constexpr = MODE.left_scaled_once and MODE.right_scaled_once
    columns = stored_rows(right, across, COLUMNS)[None, :]
    # The loop counts from 0, as an index that all threads share costs them no registers.
    pairs = tl.arange(0, PAIRS)
    right_rows = (right.data + row_offsets(right, across, columns) + first_k).to(tl.pointer_type(tl.uint16))
    right_scales = scales_at(right, across, across.first if MODE.right_shares_scale else columns, first_k)
    left_tiles = left.data + tl.cast(down.first, tl.int64) * left.row_stride + tl.cast(first_k, tl.int64) * ROWS
    in_slab = tl.arange(0, SLAB)[:, None] * PAIRS + pairs[None, :]
    totals = (tl.zeros((SLAB, COLUMNS), tl.float32),) * SLABS
    for step in tl.range(0, tl.cdiv(end_k - first_k, DEPTH), num_stages=MODE.stages):
        k = step * DEPTH
        right_scale = _step_scale(right, right_scales, k, MODE.right_scaled_once)
        along = step * PAIRS + pairs[:, None]
        even, odd = split_pairs(load_data(right_rows + along, along < (end_k - first_k) // 2, None, MODE.ragged_k))
        promoted = ()
        for slab in tl.static_range(SLABS):
            rows = stored_rows(left, RowRange(0, down.first + slab * SLAB, down.end), SLAB)[:, None]
            left_scales = scales_at(left, down, down.first if MODE.left_shares_scale else rows, first_k)
            left_scale = _step_scale(left, left_scales, k, MODE.left_scaled_once)
            evens = left_tiles + tl.cast(step, tl.int64) * (ROWS * DEPTH) + slab * SLAB * PAIRS + in_slab
            start = totals[slab] if UNSCALED else None
            partial = tl.dot(tl.load(evens + ROWS * PAIRS), odd, tl.dot(tl.load(evens), even, start))
            promoted += (partial if UNSCALED else totals[slab] + partial * (left_scale * right_scale),)
        totals = promoted
    if MODE.left_scaled_once or MODE.right_scaled_once:
        scaled = ()
        for slab in tl.static_range(SLABS):
            rows = stored_rows(left, RowRange(0, down.first + slab * SLAB, down.end), SLAB)[:, None]
            scaled += (totals[slab] * _last_scales(left, right, down, across, rows, columns, MODE),)
        totals = scaled
    return totals


@triton.jit
def _multiply_blocks(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    DEPTH: tl.constexpr = MODE.depth
    # Repeating the last row would hide that a transposed operand's rows are neighbours, so those are masked.
    rows = down.first + tl.arange(0, ROWS) if MODE.left_transposed else stored_rows(left, down, ROWS)
    columns = across.first + tl.arange(0, COLUMNS) if MODE.right_transposed else stored_rows(right, across, COLUMNS)
    rows, columns = rows[:, None], columns[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    end = span.end // DEPTH * DEPTH if MODE.peels else span.end
    for k in tl.range(span.first, end, DEPTH, num_stages=MODE.stages):  # Naming the stages prefetches the scales too.
        total = _add_step(total, left, right, down, across, rows, columns, span, k, MODE.ragged_k, MODE, ARCH)
    if MODE.peels:
        if end < span.end:
            total = _add_step(total, left, right, down, across, rows, columns, span, end, True, MODE, ARCH)
    if left.scales is not None and ARCH < 89:
        total *= SOFTWARE_PRODUCT_FACTOR
    if MODE.left_scaled_once or MODE.right_scaled_once:
        if span.first < span.end:  # A tile with no live rows has no scales either.
            total *= _last_scales(left, right, down, across, rows, columns, MODE)
    return total


@triton.jit
def _add_step(
    total: tl.tensor,
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    rows: tl.tensor,
    columns: tl.tensor,
    span: KRange,
    k: tl.tensor,
    MASKED: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """In FP8, tensor cores sum one scale block, which is then scaled and added in FP32."""
    DEPTH: tl.constexpr = MODE.depth
    if MODE.summed:
        steps = (span.length + DEPTH - 1) // DEPTH
        batch, along, end = k // DEPTH // steps, k // DEPTH % steps * DEPTH + tl.arange(0, DEPTH), span.length
    else:
        along, end = tl.multiple_of(tl.cast(k, tl.int32), DEPTH) + tl.arange(0, DEPTH), span.end
    if left.scales is not None:
        row = down.first if MODE.left_shares_scale else rows
        column = across.first if MODE.right_shares_scale else columns
        left_scale = 1.0 if MODE.left_scaled_once else tl.load(scales_at(left, down, row, span.scale_start + k))
        right_scale = 1.0 if MODE.right_scaled_once else tl.load(scales_at(right, across, column, span.scale_start + k))
    lefts = _addresses(left, down, rows, span, along[None, :], MODE.left_transposed, MODE, ARCH)
    rights = _addresses(right, across, columns, span, along[:, None], MODE.right_transposed, MODE, ARCH)
    if MODE.summed:
        lefts += tl.cast(batch, tl.int64) * left.expert_stride
        rights += tl.cast(batch, tl.int64) * right.expert_stride
    has_row = rows < left.rows if MODE.left_transposed else None
    has_column = columns < right.rows if MODE.right_transposed else None
    left_tile = load_data(lefts, along[None, :] < end, has_row, MASKED)
    right_tile = load_data(rights, along[:, None] < end, has_column, MASKED)
    if left.scales is not None:
        partial = tl.dot(to_mma_operand(left_tile, ARCH), to_mma_operand(right_tile, ARCH))
        if MODE.left_scaled_once and MODE.right_scaled_once:
            # Triton folds a plain sum into the MMA. That suits FP16, but FP8 tensor cores sum with too few bits.
            total = tl.fma(partial, 1.0, total) if ARCH >= 89 else total + partial
        else:
            total += partial * (left_scale * right_scale)
    elif MODE.widens:
        total = tl.dot(left_tile.to(tl.float32), right_tile.to(tl.float32), total)
    else:
        total = tl.dot(left_tile, right_tile, total)
    return total


@triton.jit
def _step_scale(side: OperandArgs, scales: tl.tensor, k: tl.tensor, ONCE: tl.constexpr) -> tl.tensor:
    return 1.0 if ONCE else tl.load(scales + tl.cast(k >> side.k_shift, tl.int64) * side.scale_k_stride)


@triton.jit
def _last_scales(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    rows: tl.tensor,
    columns: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:
    """The scales that the loop left out."""
    row = down.first if MODE.left_shares_scale else rows
    column = across.first if MODE.right_shares_scale else columns
    left_scale = tl.load(scales_at(left, down, row, 0)) if MODE.left_scaled_once else 1.0
    right_scale = tl.load(scales_at(right, across, column, 0)) if MODE.right_scaled_once else 1.0
    return left_scale * right_scale


@triton.jit
def _multiply_dequantised(
    left: OperandArgs,
    right: OperandArgs,
    down: RowRange,
    across: RowRange,
    span: KRange,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """In FP32 with no tensor cores, for scale blocks shorter than the K of one MMA."""
    DEPTH: tl.constexpr = MODE.depth
    rows, columns = stored_rows(left, down, ROWS)[:, None], stored_rows(right, across, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(span.first, span.end, DEPTH):
        along = k + tl.arange(0, DEPTH)
        left_values = _dequantise(left, down, rows, span, along[None, :], MODE.left_fp4, MODE, ARCH)
        right_values = _dequantise(right, across, columns, span, along[:, None], MODE.right_fp4, MODE, ARCH)
        total = tl.dot(left_values, right_values, total, input_precision="ieee")
    return total


@triton.jit
def _dequantise(
    side: OperandArgs,
    run: RowRange,
    rows: tl.tensor,
    span: KRange,
    along: tl.tensor,
    FP4: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    inside = along < span.end
    if FP4:
        place = span.start + along
        pairs = tl.load(side.data + row_offsets(side, run, rows) + place // 2, inside, other=0)
        values = decode_fp4(pairs >> (place % 2 * 4)).to(tl.float32)
    else:
        values = decode_fp8(tl.load(_addresses(side, run, rows, span, along, False, MODE, 0), inside, other=0), ARCH)
    return values * load_scales(side, run, rows, span.scale_start + along, inside)


@triton.jit
def _addresses(
    side: OperandArgs,
    run: RowRange,
    rows: tl.tensor,
    span: KRange,
    along: tl.tensor,
    TRANSPOSED: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    data = side.data if side.scales is None else mma_pointer(side.data, ARCH)
    start = tl.cast(span.start, tl.int64)
    if MODE.flat:
        starts = data + start * side.rows + rows.to(tl.int64) * span.length
    elif side.scales is None and not TRANSPOSED:  # Rows are aligned at 8 elements, but Triton is only told of 16.
        starts = data + start + row_offsets(side, run, rows) // 8 * 8
    else:
        starts = data + start * side.k_stride + row_offsets(side, run, rows)
    return starts + along.to(tl.int64) * side.k_stride
