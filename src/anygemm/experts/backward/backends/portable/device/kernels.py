"""The kernels that make the FP8 operands of an MoE layer's gradients.

A weight's gradient sums over rows, so its operands are transposed, with a scale for each BLOCK rows of a column. Such
a tile is held as a tuple of RUN parts, of which part i has the rows i, RUN + i, and so on. A thread then holds RUN
neighbouring rows of a few columns, which saves most shuffles for their maxima, and it transposes words, not bytes.
"""

import triton
import triton.language as tl

from anygemm.experts.backward import records
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.fp8 import decode_fp8, encode_fp8, encode_fp8_word
from anygemm.primitives.gating import swiglu_slopes
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

BLOCK = tl.constexpr(records.BLOCK)
RUN = tl.constexpr(8)  # The codes in 64 bits.


@triton.jit
def gather_columns(
    x: Matrices,
    row_tokens: Matrices,
    out: Matrices,
    out_scales: Matrices,
    floor: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Tiles run down the rows first, so the few columns that all of a token's slots read stay in L2."""
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        block, left = tile % blocks, tile // blocks * COLUMNS
        first, found = _entry(row_tokens, block * BLOCK), ()
        for part in tl.static_range(RUN):
            found += (_entry(row_tokens, _rows_of_part(block, part)),)
        if (first >= 0) & (first < tokens):
            column, parts = left + tl.arange(0, COLUMNS)[None, :], ()
            for part in tl.static_range(RUN):
                mask = (found[part] >= 0) & (found[part] < tokens) & (column < columns)
                parts += (tl.load(address(x, 0, found[part], column), mask, other=0.0).to(tl.float32),)
            _store_columns(parts, out, out_scales, block, left, columns, floor, ARCH)


@triton.jit
def gating_gradients(
    grad: Matrices,
    gate_up: Matrices,
    gate_up_scales: Matrices,
    h: Matrices,
    h_scales: Matrices,
    row_tokens: Matrices,
    row_weights: Matrices,
    dots: Matrices,
    rows: Matrices,
    rows_scales: Matrices,
    columns: Matrices,
    columns_scales: Matrices,
    h_columns: Matrices,
    h_columns_scales: Matrices,
    alpha: tl.tensor,
    beta: tl.tensor,
    clamp: tl.tensor,
    floor: tl.tensor,
    across: tl.tensor,
    tiles: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The activation has `across` squares of BLOCK x BLOCK in a row. A square's results would fill an SM's registers.

    So a tile is a strip of its ROWS or of its COLUMNS, and it is computed both ways. Neighbouring CTAs share its loads
    through L2.
    """
    ROW_STRIPS: tl.constexpr = BLOCK // ROWS
    STRIPS: tl.constexpr = ROW_STRIPS if columns is None else ROW_STRIPS + BLOCK // COLUMNS
    wait_for_previous_grid(ARCH)
    width = across * BLOCK
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        square = tile // STRIPS
        block, side, strip = square // across, square % across, tile - square * STRIPS
        if _entry(row_tokens, block * BLOCK) >= 0:
            if strip < ROW_STRIPS:
                row = block * BLOCK + strip * ROWS + tl.arange(0, ROWS)[:, None]
                column, is_live = side * BLOCK + tl.arange(0, BLOCK)[None, :], _entry(row_tokens, row) >= 0
                h_grad = tl.load(address(grad, 0, row, column), is_live, other=0.0).to(tl.float32)
                gate = _load(gate_up, gate_up_scales, row, column, side, is_live, ARCH)
                up = _load(gate_up, gate_up_scales, row, width + column, across + side, is_live, ARCH)
                dot = tl.sum(h_grad * _load(h, h_scales, row, column, side, is_live, ARCH), 1, keep_dims=True)
                gate_slope, up_slope = swiglu_slopes(gate, up, alpha, beta, clamp, FORM)
                tl.store(address(dots, 0, side, row), dot)
                _store_rows(h_grad * gate_slope, rows, rows_scales, row, column, side, floor, ARCH)
                _store_rows(h_grad * up_slope, rows, rows_scales, row, width + column, across + side, floor, ARCH)
            elif columns is not None:  # Its names differ, as both branches would have to give one the same shape.
                left, hs, gate_grads, up_grads = side * BLOCK + (strip - ROW_STRIPS) * COLUMNS, (), (), ()
                for part in tl.static_range(RUN):
                    down, along = _rows_of_part(block, part), left + tl.arange(0, COLUMNS)[None, :]
                    is_used = _entry(row_tokens, down) >= 0
                    weight = tl.where(is_used, _entry(row_weights, down).to(tl.float32), 0.0)
                    grads = tl.load(address(grad, 0, down, along), is_used, other=0.0).to(tl.float32) * weight
                    gates = _load(gate_up, gate_up_scales, down, along, side, is_used, ARCH)
                    ups = _load(gate_up, gate_up_scales, down, width + along, across + side, is_used, ARCH)
                    gate_slopes, up_slopes = swiglu_slopes(gates, ups, alpha, beta, clamp, FORM)
                    hs += (_load(h, h_scales, down, along, side, is_used, ARCH) * weight,)
                    gate_grads += (grads * gate_slopes,)
                    up_grads += (grads * up_slopes,)
                _store_columns(hs, h_columns, h_columns_scales, block, left, None, floor, ARCH)
                _store_columns(gate_grads, columns, columns_scales, block, left, None, floor, ARCH)
                _store_columns(up_grads, columns, columns_scales, block, width + left, None, floor, ARCH)


@triton.jit
def _entry(vector: Matrices, index: tl.tensor) -> tl.tensor:
    return tl.load(address(vector, 0, 0, index))


@triton.jit
def _rows_of_part(block: tl.tensor, PART: tl.constexpr) -> tl.tensor:
    return block * BLOCK + PART + RUN * tl.arange(0, BLOCK // RUN)[:, None]


@triton.jit
def _load(
    data: Matrices,
    scales: Matrices,
    row: tl.tensor,
    column: tl.tensor,
    side: tl.tensor,
    is_live: tl.tensor,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """In FP32, with zeros in dead rows. `side` is the column of the scales."""
    values = decode_fp8(tl.load(address(data, 0, row, column), is_live, other=0), ARCH)
    return values * tl.load(address(scales, 0, row, side), is_live, other=0.0)


@triton.jit
def _store_rows(
    values: tl.tensor,
    data: Matrices,
    scales: Matrices,
    row: tl.tensor,
    column: tl.tensor,
    side: tl.tensor,
    floor: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    scale, inverse = _scales(values, 1, floor)
    tl.store(address(data, 0, row, column), encode_fp8(values * inverse[:, None], ARCH))
    tl.store(address(scales, 0, row, side), scale[:, None])


@triton.jit
def _store_columns(
    parts: tl.tuple,
    data: Matrices,
    scales: Matrices,
    block: tl.tensor,
    left: tl.tensor,
    end: tl.tensor,
    floor: tl.tensor,
    ARCH: tl.constexpr,
) -> None:
    """Quantise a tile, and store its columns from `left` as rows. With no `end`, all of them exist."""
    largest = parts[0]
    for part in tl.static_range(1, RUN):
        largest = tl.maximum(tl.abs(largest), tl.abs(parts[part]), tl.PropagateNan.ALL)
    scale, inverse = _scales(largest, 0, floor)
    scaled: tl.tuple = ()
    for part in tl.static_range(RUN):
        scaled += (parts[part] * inverse[None, :],)
    low = encode_fp8_word(scaled[0], scaled[1], scaled[2], scaled[3], ARCH)
    high = encode_fp8_word(scaled[4], scaled[5], scaled[6], scaled[7], ARCH)
    words = low.to(tl.uint64) | high.to(tl.uint64) << 32
    row = left + tl.arange(0, largest.shape[1])[None, :]
    mask = None if end is None else row < end
    starts = address(data, 0, row, block * BLOCK).to(tl.pointer_type(tl.uint64))
    tl.store(starts + tl.arange(0, BLOCK // RUN)[:, None], words, mask)
    tl.store(address(scales, 0, row, block), scale[None, :], mask)


@triton.jit
def _scales(values: tl.tensor, AXIS: tl.constexpr, floor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Scales and their reciprocals. Many threads repeat each, so they lack the exact divisions of `quantize`."""
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True)  # Keeps NaN.
    scale = tl.where(largest < floor, floor, largest) * (1.0 / 448.0)
    root = tl.rsqrt(scale)  # One instruction, where a division is several.
    return scale, root * root
