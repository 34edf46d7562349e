"""The GEMM in plain Triton."""

import triton
import triton.language as tl

from anygemm.gemm.portable.records import Side
from anygemm.primitives.dependent_launch import follow_previous_kernel
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, decode_fp8, mma_pointer, split_pairs, to_mma_operand
from anygemm.primitives.matrices import address
from anygemm.primitives.tile_order import banded
from anygemm.runtime.kernels import Matrices


@triton.jit
def portable_gemm(
    left: Side,
    right: Side,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    k: tl.tensor,
    split_depth: tl.tensor,
    band: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each run of `split_depth` along K goes to its own matrix of the batch `out`."""
    follow_previous_kernel(ARCH)
    down, across = tl.cdiv(left.rows, ROWS), tl.cdiv(right.rows, COLUMNS)
    splits = (k - 1) // split_depth + 1
    for index in range(tl.program_id(0), down * across * splits, tl.num_programs(0)):
        split = index % splits
        tile_row, tile_column = banded(index // splits, down, across, band)
        first_k = split * split_depth
        end_k = first_k + tl.minimum(split_depth, k - first_k)
        top, first = tile_row * ROWS, tile_column * COLUMNS
        if MODE.fine_scales:
            total = _multiply_dequantised(left, right, top, first, first_k, end_k, ROWS, COLUMNS, DEPTH, ARCH)
        else:
            total = _multiply(left, right, top, first, first_k, end_k, ROWS, COLUMNS, DEPTH, MODE, ARCH)
        rows, columns = top + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
        _store(total, out, addend, bias, split, rows, columns, (rows < left.rows) & (columns < right.rows))


@triton.jit
def sum_splits(
    parts: Matrices,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    splits: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Add up to SPLITS partial products in a fixed order."""
    follow_previous_kernel(ARCH)
    across = tl.cdiv(columns, COLUMNS)
    for index in range(tl.program_id(0), rows * across, tl.num_programs(0)):
        row, column = index // across, index % across * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(address(parts, split, row, column), (column < columns) & (split < splits), other=0.0)
        _store(total, out, addend, bias, 0, row, column, column < columns)


@triton.jit
def _multiply(
    left: Side,
    right: Side,
    top: tl.tensor,
    first: tl.tensor,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Tensor cores sum one scale block at a time, which is then scaled and added in FP32."""
    # Rows past the end repeat the last one, which is cheaper than masking them, and are never stored.
    rows = tl.minimum(top + tl.arange(0, ROWS), left.rows - 1)[:, None]
    columns = tl.minimum(first + tl.arange(0, COLUMNS), right.rows - 1)[None, :]
    left_rows = mma_pointer(left.data, ARCH) + rows.to(tl.int64) * left.row_stride
    right_rows = mma_pointer(right.data, ARCH) + columns.to(tl.int64) * right.row_stride
    left_scales = _scales_at(left, top if MODE.left_shares_scale else rows, 0)
    right_scales = _scales_at(right, first if MODE.right_shares_scale else columns, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in tl.range(first_k, end_k, DEPTH, num_stages=MODE.stages):  # Naming the stages prefetches the scales too.
        start = tl.multiple_of(k, DEPTH)
        left_scale = tl.load(left_scales + tl.cast(k >> left.k_shift, tl.int64) * left.scale_k_stride)
        right_scale = tl.load(right_scales + tl.cast(k >> right.k_shift, tl.int64) * right.scale_k_stride)
        if MODE.left_widened:
            along, end = start // 2 + tl.arange(0, DEPTH // 2), end_k // 2
            pairs = _load(right_rows.to(tl.pointer_type(tl.uint16)), along[:, None], end, MODE)
            even, odd = split_pairs(pairs)
            partial = tl.dot(_load(left_rows, along[None, :], end, MODE), even)
            partial = tl.dot(_load(left_rows + left.row_stride // 2, along[None, :], end, MODE), odd, partial)
        else:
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
    top: tl.tensor,
    first: tl.tensor,
    first_k: tl.tensor,
    end_k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """For scales that change within one tensor-core instruction."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(first_k, end_k, DEPTH):
        along = k + tl.arange(0, DEPTH)
        left_values = _dequantise(left, top + tl.arange(0, ROWS)[:, None], along[None, :], end_k, ARCH)
        right_values = _dequantise(right, first + tl.arange(0, COLUMNS)[None, :], along[:, None], end_k, ARCH)
        total = tl.dot(left_values, right_values, total, input_precision="ieee")
    return total


@triton.jit
def _dequantise(side: Side, rows: tl.tensor, along: tl.tensor, end_k: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    inside = (rows < side.rows) & (along < end_k)
    scales = tl.load(_scales_at(side, rows, along), inside, other=0.0)
    return decode_fp8(tl.load(side.data + rows.to(tl.int64) * side.row_stride + along, inside, other=0), ARCH) * scales


@triton.jit
def _scales_at(side: Side, rows: tl.tensor, along: tl.tensor) -> tl.tensor:
    row_offsets = (rows >> side.row_shift).to(tl.int64) * side.scale_row_stride
    return side.scales + row_offsets + (tl.cast(along, tl.int64) >> side.k_shift) * side.scale_k_stride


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
        total += tl.load(address(addend, 0, rows, columns), inside).to(tl.float32)
    tl.store(address(out, batch, rows, columns), total, inside)
