"""Move rows into and out of a cache of FP8 records, BLOCK_ROWS at a time. `LAYOUT` is a `records.Layout`."""

import triton
import triton.language as tl

from anygemm.attention.device.slots import (
    is_slot,
    load_record_blocks,
    locate_rows,
    locate_scales,
    locate_tails,
    narrow,
    round_to_bf16,
)
from anygemm.attention.latent.scaling import LARGEST_CODE
from anygemm.formats.backends.portable.device.kernels import round_up_to_power_of_two
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.fp8 import encode_fp8
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_LARGEST_CODE = tl.constexpr(LARGEST_CODE)


@triton.jit
def store_records(
    cache: Matrices,
    capacity: tl.tensor,
    slots: Matrices,
    rows: tl.tensor,
    values: Matrices,
    tail: Matrices,
    floor: tl.tensor,
    LAYOUT: tl.constexpr,
    TAIL_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ARCH: tl.constexpr,
    SCALES: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    """SCALES counts a record's padding scales too. It divides by the scale, as a reciprocal would change some codes."""
    wait_for_previous_grid(ARCH)
    block, tail_column = tl.arange(0, SCALES)[None, :], tl.arange(0, TAIL_COLUMNS)[None, :]
    column = block[:, :, None] * LAYOUT.scale_block + tl.arange(0, LAYOUT.scale_block)[None, None, :]
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        slot = _load_slots(slots, row, rows)
        is_live = is_slot(slot, capacity)[:, None]
        has_code = is_live[:, :, None] & (column < LAYOUT.code_columns)
        blocks = tl.load(address(values, 0, row[:, None, None], column), has_code, other=0).to(tl.float32)
        rest = tl.load(address(tail, 0, row[:, None], tail_column), is_live)
        if rest.dtype != tl.bfloat16:
            rest = round_to_bf16(rest.to(tl.float32), ARCH)

        largest = tl.max(tl.where(blocks == blocks, tl.abs(blocks), 0.0), 2)
        scale = tl.maximum(tl.div_rn(largest, _LARGEST_CODE), floor)
        if POWER_OF_TWO:
            scale = round_up_to_power_of_two(scale)
        codes = encode_fp8(tl.div_rn(blocks, tl.broadcast_to(scale[:, :, None], blocks.shape)), ARCH)

        records, scales = locate_rows(cache, slot, LAYOUT), locate_scales(cache, slot, LAYOUT)
        tl.store(records[:, None, None] + column, codes, has_code)
        tl.store(locate_tails(records, LAYOUT)[:, None] + tail_column, rest, is_live)
        if LAYOUT.has_ue8m0_scales:
            exponent = tl.where(block * LAYOUT.scale_block < LAYOUT.code_columns, scale.to(tl.int32, bitcast=True), 0)
            tl.store(scales[:, None] + block, (exponent >> 23).to(tl.uint8), is_live)
        else:
            tl.store(scales.to(tl.pointer_type(tl.float32))[:, None] + block, scale, is_live)


@triton.jit
def gather_records(
    cache: Matrices,
    capacity: tl.tensor,
    slots: Matrices,
    rows: tl.tensor,
    out: Matrices,
    LAYOUT: tl.constexpr,
    TAIL_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        slot = _load_slots(slots, row, rows)
        records, scales = locate_rows(cache, slot, LAYOUT), locate_scales(cache, slot, LAYOUT)
        blocks = load_record_blocks(records, scales, is_slot(slot, capacity), TAIL_COLUMNS, LAYOUT, ARCH)
        for block in tl.static_range(len(blocks)):
            column = block * LAYOUT.scale_block + tl.arange(0, blocks[block].shape[1])
            tl.store(address(out, 0, row[:, None], column[None, :]), blocks[block], (row < rows)[:, None])


@triton.jit
def _load_slots(slots: Matrices, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return narrow(tl.load(address(slots, 0, 0, row), row < rows, other=-1))
