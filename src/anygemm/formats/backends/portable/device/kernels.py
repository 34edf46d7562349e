"""Plain Triton kernels that quantise, dequantise or copy a batch of matrices, a ROWS x COLUMNS tile at a time."""

import triton
import triton.language as tl

from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.fp4 import decode_fp4, encode_fp4
from anygemm.primitives.fp8 import decode_fp8, decode_ue8m0, encode_fp8
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def quantize_blocks(
    x: Matrices,
    data: Matrices,
    scales: Matrices,
    scale_columns: tl.tensor,
    floor: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FP4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = ROWS // BLOCK_ROWS
    ACROSS: tl.constexpr = COLUMNS // BLOCK_COLUMNS
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # From the end, where the kernel that wrote `x` has left it in L2.
        batch, top, left = _locate(tiles - 1 - tile, rows, columns, ROWS, COLUMNS)
        row, column, inside = _cover(top, left, rows, columns, ROWS, COLUMNS)
        values = tl.load(address(x, batch, row, column), inside, other=0.0).to(tl.float32)
        if FP4:
            scaled, scale = _scale_tile(values, floor, 6.0, BLOCK_ROWS, BLOCK_COLUMNS, POWER_OF_TWO)
            even, odd = encode_fp4(scaled).reshape(ROWS, COLUMNS // 2, 2).split()
            codes = (even | (odd << 4)).to(tl.uint8)
            row, column, inside = _cover(top, left // 2, rows, columns // 2, ROWS, COLUMNS // 2)
        else:
            codes, scale = quantize_tile(values, floor, BLOCK_ROWS, BLOCK_COLUMNS, POWER_OF_TWO, ARCH)
        tl.store(address(data, batch, row, column), codes, inside)

        scale_rows = tl.cdiv(rows, BLOCK_ROWS)
        row, column, inside = _cover(top // BLOCK_ROWS, left // BLOCK_COLUMNS, scale_rows, scale_columns, DOWN, ACROSS)
        if scales.pointer.dtype.element_ty == tl.uint8:
            in_use = column * BLOCK_COLUMNS < columns  # The rest pads a packed word.
            stored = tl.where(in_use, scale.to(tl.int32, bitcast=True) >> 23, 0).to(tl.uint8)
        else:
            stored = scale
        tl.store(address(scales, batch, row, column), stored, inside)


@triton.jit
def quantize_tile(
    values: tl.tensor,
    floor: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The codes and the scales of an FP32 matrix of whole blocks."""
    scaled, scale = _scale_tile(values, floor, 448.0, BLOCK_ROWS, BLOCK_COLUMNS, POWER_OF_TWO)
    return encode_fp8(scaled, ARCH), scale


@triton.jit
def _scale_tile(
    values: tl.tensor,
    floor: tl.tensor,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    blocks = values.reshape(ROWS // BLOCK_ROWS, BLOCK_ROWS, COLUMNS // BLOCK_COLUMNS, BLOCK_COLUMNS)
    # Magnitudes order like their bits, and as integers a NaN wins the maximum instead of vanishing.
    largest = tl.max(tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=3), axis=1)
    largest = largest.to(tl.float32, bitcast=True)
    scale = tl.div_rn(tl.where(largest < floor, floor, largest), LIMIT)
    if POWER_OF_TWO:
        scale = round_up_to_power_of_two(scale)
    scaled = blocks * tl.div_rn(1.0, scale)[:, None, :, None]
    return scaled.reshape(ROWS, COLUMNS), scale


@triton.jit
def round_up_to_power_of_two(scale: tl.tensor) -> tl.tensor:
    """NaN becomes infinity, whose exponent is UE8M0's NaN."""
    bits = tl.minimum(scale.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F800000)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def dequantize_blocks(
    data: Matrices,
    scales: Matrices,
    out: Matrices,
    batch_shift: tl.tensor,
    row_shift: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    COLUMN_SHIFT: tl.constexpr,
    FP4: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _locate(tile, rows, columns, ROWS, COLUMNS)
        row, column, inside = _cover(top, left, rows, columns, ROWS, COLUMNS)
        if FP4:
            _, byte, has_byte = _cover(top, left // 2, rows, columns // 2, ROWS, COLUMNS // 2)
            pairs = tl.load(address(data, batch, row, byte), has_byte)
            values = decode_fp4(tl.interleave(pairs, pairs >> 4))
        else:
            values = decode_fp8(tl.load(address(data, batch, row, column), inside), ARCH)
        if (1 << COLUMN_SHIFT) >= COLUMNS:
            scale = tl.load(address(scales, batch >> batch_shift, row >> row_shift, left >> COLUMN_SHIFT), row < rows)
        else:
            scale = tl.load(address(scales, batch >> batch_shift, row >> row_shift, column >> COLUMN_SHIFT), inside)
        tl.store(address(out, batch, row, column), values * scale, inside)


@triton.jit
def widen_ue8m0(
    codes: Matrices,
    out: Matrices,
    tiles: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _locate(tile, rows, columns, ROWS, COLUMNS)
        row, column, inside = _cover(top, left, rows, columns, ROWS, COLUMNS)
        exponents = tl.load(address(codes, batch, row, column // PACKING) + column % PACKING, inside)
        tl.store(address(out, batch, row, column), decode_ue8m0(exponents), inside)


@triton.jit
def copy_matrix(
    source: Matrices,
    out: Matrices,
    source_columns: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    WHOLE_VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """WHOLE_VECTORS says that `rows` is a multiple of 16, so a column-major source can be read in vectors."""
    wait_for_previous_grid(ARCH)
    height = rows // 16 * 16 if WHOLE_VECTORS else rows
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        batch, top, left = _locate(tile, height, columns, ROWS, COLUMNS)
        row, column, inside = _cover(top, left, height, columns, ROWS, COLUMNS)
        codes = tl.load(address(source, batch, row, column), (row < height) & (column < source_columns), other=0)
        tl.store(address(out, batch, row, column), codes, inside)


@triton.jit
def _locate(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    down, across = (rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS
    return tile // across // down, tile // across % down * ROWS, tile % across * COLUMNS


@triton.jit
def _cover(
    top: tl.tensor, left: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row, column = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < columns)
