"""The main loop of the portable kernels: one tile's product over a run of K."""

import triton
import triton.language as tl

from anygemm.gemm.portable.records import Run, Side
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, decode_fp8, mma_pointer, split_pairs, to_mma_operand


@triton.jit
def multiply(
    left: Side,
    right: Side,
    down: Run,
    across: Run,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    if MODE.fine_scales:
        total = _multiply_dequantised(left, right, down, across, first_k, end_k, ROWS, COLUMNS, DEPTH, ARCH)
    else:
        total = _multiply_blocks(left, right, down, across, first_k, end_k, ROWS, COLUMNS, DEPTH, MODE, ARCH)
    return total


@triton.jit
def multiply_widened(
    left: Side,
    right: Side,
    down: Run,
    across: Run,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """For a left operand from `widen_tiles`. The totals come in slabs of rows.

    Triton sets the warps of a flat slab side by side, so that each code on the right is decoded by one warp only.
    """
    SLABS: tl.constexpr = MODE.slabs
    SLAB: tl.constexpr = ROWS // SLABS
    PAIRS: tl.constexpr = DEPTH // 2
    columns = _stored_rows(right, across, COLUMNS)[None, :]
    # The loop counts from 0, as an index that all threads share costs them no registers.
    pairs = tl.arange(0, PAIRS)
    right_rows = (right.data + _row_offsets(right, across, columns) + first_k).to(tl.pointer_type(tl.uint16))
    right_scales = _scales_at(right, across, across.first if MODE.right_shares_scale else columns, first_k)
    left_tiles = left.data + tl.cast(down.first, tl.int64) * left.row_stride + tl.cast(first_k, tl.int64) * ROWS
    in_slab = tl.arange(0, SLAB)[:, None] * PAIRS + pairs[None, :]
    totals = (tl.zeros((SLAB, COLUMNS), tl.float32),) * SLABS
    for step in tl.range(0, tl.cdiv(end_k - first_k, DEPTH), num_stages=MODE.stages):
        k = step * DEPTH
        right_scale = tl.load(right_scales + tl.cast(k >> right.k_shift, tl.int64) * right.scale_k_stride)
        even, odd = split_pairs(_load(right_rows, step * PAIRS + pairs[:, None], (end_k - first_k) // 2, MODE))
        promoted = ()
        for slab in tl.static_range(SLABS):
            rows = _stored_rows(left, Run(0, down.first + slab * SLAB, down.end), SLAB)[:, None]
            left_scales = _scales_at(left, down, down.first if MODE.left_shares_scale else rows, first_k)
            left_scale = tl.load(left_scales + tl.cast(k >> left.k_shift, tl.int64) * left.scale_k_stride)
            evens = left_tiles + tl.cast(step, tl.int64) * (ROWS * DEPTH) + slab * SLAB * PAIRS + in_slab
            partial = tl.dot(tl.load(evens + ROWS * PAIRS), odd, tl.dot(tl.load(evens), even))
            promoted += (totals[slab] + partial * (left_scale * right_scale),)
        totals = promoted
    return totals


@triton.jit
def _stored_rows(side: Side, run: Run, COUNT: tl.constexpr) -> tl.tensor:
    """Rows past the end repeat the last one, which is cheaper than masking them, and are never stored."""
    rows = tl.minimum(run.first + tl.arange(0, COUNT), run.end - 1)
    if side.sources is not None:
        rows = tl.load(side.sources + rows)
    return rows


@triton.jit
def _multiply_blocks(
    left: Side,
    right: Side,
    down: Run,
    across: Run,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Tensor cores sum one scale block at a time, which is then scaled and added in FP32."""
    rows, columns = _stored_rows(left, down, ROWS)[:, None], _stored_rows(right, across, COLUMNS)[None, :]
    left_rows = mma_pointer(left.data, ARCH) + _row_offsets(left, down, rows)
    right_rows = mma_pointer(right.data, ARCH) + _row_offsets(right, across, columns)
    left_scales = _scales_at(left, down, down.first if MODE.left_shares_scale else rows, 0)
    right_scales = _scales_at(right, across, across.first if MODE.right_shares_scale else columns, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in tl.range(first_k, end_k, DEPTH, num_stages=MODE.stages):  # Naming the stages prefetches the scales too.
        start = tl.multiple_of(k, DEPTH)
        left_scale = tl.load(left_scales + tl.cast(k >> left.k_shift, tl.int64) * left.scale_k_stride)
        right_scale = tl.load(right_scales + tl.cast(k >> right.k_shift, tl.int64) * right.scale_k_stride)
        along = start + tl.arange(0, DEPTH)
        left_codes = _load(left_rows, along[None, :], end_k, MODE)
        right_codes = _load(right_rows, along[:, None], end_k, MODE)
        partial = tl.dot(to_mma_operand(left_codes, ARCH), to_mma_operand(right_codes, ARCH))
        total += partial * (left_scale * right_scale)
    return total if ARCH >= 89 else total * SOFTWARE_PRODUCT_FACTOR


@triton.jit
def _load(rows: tl.tensor, along: tl.tensor, end: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    return tl.load(rows + along, along < end, other=0.0) if MODE.ragged_k else tl.load(rows + along)


@triton.jit
def _multiply_dequantised(
    left: Side,
    right: Side,
    down: Run,
    across: Run,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """For scales that change within one tensor-core instruction."""
    rows, columns = _stored_rows(left, down, ROWS)[:, None], _stored_rows(right, across, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(first_k, end_k, DEPTH):
        along = k + tl.arange(0, DEPTH)
        left_values = _dequantise(left, down, rows, along[None, :], end_k, ARCH)
        right_values = _dequantise(right, across, columns, along[:, None], end_k, ARCH)
        total = tl.dot(left_values, right_values, total, input_precision="ieee")
    return total


@triton.jit
def _dequantise(
    side: Side, run: Run, rows: tl.tensor, along: tl.tensor, end_k: tl.tensor, ARCH: tl.constexpr
) -> tl.tensor:
    inside = along < end_k
    scales = tl.load(_scales_at(side, run, rows, along), inside, other=0.0)
    return decode_fp8(tl.load(side.data + _row_offsets(side, run, rows) + along, inside, other=0), ARCH) * scales


@triton.jit
def _scales_at(side: Side, run: Run, rows: tl.tensor, along: tl.tensor) -> tl.tensor:
    row_offsets = (rows >> side.row_shift).to(tl.int64) * side.scale_row_stride
    row_offsets += (tl.cast(run.expert, tl.int64) >> side.expert_shift) * side.scale_expert_stride
    return side.scales + row_offsets + (tl.cast(along, tl.int64) >> side.k_shift) * side.scale_k_stride


@triton.jit
def _row_offsets(side: Side, run: Run, rows: tl.tensor) -> tl.tensor:
    return tl.cast(run.expert, tl.int64) * side.expert_stride + rows.to(tl.int64) * side.row_stride
