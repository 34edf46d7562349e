"""The GEMM in plain Triton."""

import triton
import triton.language as tl

from anygemm.gemm.portable.records import Side
from anygemm.primitives.dependent_launch import follow_previous_kernel
from anygemm.primitives.fp8 import SOFTWARE_PRODUCT_FACTOR, decode_fp8, mma_pointer, to_mma_operand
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
    down, across = tl.cdiv(left.rows, ROWS), tl.cdiv(right.rows, COLUMNS * MODE.passes)
    splits = (k - 1) // split_depth + 1
    for index in range(tl.program_id(0), down * across * splits, tl.num_programs(0)):
        split = index % splits
        tile_row, tile_column = banded(index // splits, down, across, band)
        first_k = split * split_depth
        end_k = first_k + tl.minimum(split_depth, k - first_k)
        top, first = tile_row * ROWS, tile_column * COLUMNS * MODE.passes
        if MODE.fine_scales:
            total = _multiply_dequantised(left, right, top, first, first_k, end_k, ROWS, COLUMNS, DEPTH, ARCH)
        else:
            total = _multiply(left, right, top, first, first_k, end_k, ROWS, COLUMNS, DEPTH, MODE, ARCH)
        for part in tl.static_range(len(total)):
            rows, columns = top + tl.arange(0, ROWS)[:, None], first + part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            _store(total[part], out, addend, bias, split, rows, columns, (rows < left.rows) & (columns < right.rows))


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
    along = tl.arange(0, DEPTH)
    PASSES: tl.constexpr = MODE.passes
    rows = top + tl.arange(0, ROWS)[:, None]
    left_tile = _codes_at(mma_pointer(left.data, ARCH), left, tl.minimum(rows, left.rows - 1) if MODE.clamp else rows, along[None, :])
    left_scales = _first_scales(left, top, ROWS, MODE.left_shares_scale)
    totals = (tl.zeros((ROWS, COLUMNS), tl.float32),) * PASSES
    for k in tl.range(first_k, end_k, DEPTH, num_stages=MODE.stages):
        k = tl.multiple_of(k, DEPTH)
        if MODE.ragged_k:
            left_codes = tl.load(left_tile + tl.cast(k, tl.int64) * left.k_stride, along[None, :] < end_k - k, other=0.0)
        elif MODE.clamp:
            left_codes = tl.load(left_tile + tl.cast(k, tl.int64) * left.k_stride)
        else:
            left_codes = tl.load(left_tile + tl.cast(k, tl.int64) * left.k_stride, rows < left.rows, other=0.0)
        left_scale = tl.load(left_scales + tl.cast(k >> left.k_shift, tl.int64) * left.scale_k_stride)
        updated = ()
        for part in tl.static_range(PASSES):
            columns = first + part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            right_tile = _codes_at(mma_pointer(right.data, ARCH), right, tl.minimum(columns, right.rows - 1) if MODE.clamp else columns, along[:, None])
            right_scales = _first_scales(right, tl.minimum(first + part * COLUMNS, right.rows - 1), COLUMNS, MODE.right_shares_scale)
            if MODE.ragged_k:
                right_codes = tl.load(right_tile + tl.cast(k, tl.int64) * right.k_stride, along[:, None] < end_k - k, other=0.0)
            elif MODE.clamp:
                right_codes = tl.load(right_tile + tl.cast(k, tl.int64) * right.k_stride)
            else:
                right_codes = tl.load(right_tile + tl.cast(k, tl.int64) * right.k_stride, columns < right.rows, other=0.0)
            right_scale = tl.load(right_scales + tl.cast(k >> right.k_shift, tl.int64) * right.scale_k_stride)
            partial = tl.dot(to_mma_operand(left_codes, ARCH), to_mma_operand(right_codes, ARCH))
            if ARCH < 89:
                right_scale *= SOFTWARE_PRODUCT_FACTOR
            if MODE.right_shares_scale:
                scale = (left_scale * right_scale)[:, None]
            elif MODE.left_shares_scale:
                scale = (left_scale * right_scale)[None, :]
            else:
                scale = left_scale[:, None] * right_scale[None, :]
            if PASSES > 1:
                updated += (tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, totals[part]], tl.float32, is_pure=False, pack=1),) if MODE.style == 3 else (totals[part] + partial * scale,)
            else:
                updated += (totals[part] + partial * scale,)
        totals = updated
    return totals


@triton.jit
def _first_scales(side: Side, first: tl.tensor, COUNT: tl.constexpr, SHARED: tl.constexpr) -> tl.tensor:
    """The addresses of a tile's scales at K = 0: one if its rows share it. Rows past the end take the last."""
    rows = first if SHARED else tl.minimum(first + tl.arange(0, COUNT), side.rows - 1)
    return _scales_at(side, rows, 0)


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
    return (total,)


@triton.jit
def _dequantise(side: Side, rows: tl.tensor, along: tl.tensor, end_k: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    inside = (rows < side.rows) & (along < end_k)
    scales = tl.load(_scales_at(side, rows, along), inside, other=0.0)
    return decode_fp8(tl.load(_codes_at(side.data, side, rows, along), inside, other=0), ARCH) * scales


@triton.jit
def _codes_at(data: tl.tensor, side: Side, rows: tl.tensor, along: tl.tensor) -> tl.tensor:
    return data + rows.to(tl.int64) * side.row_stride + along.to(tl.int64) * side.k_stride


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
