"""Find slots in a paged cache, and decode FP8 records. `LAYOUT` is a `records.Layout`, and slots are vectors."""

import triton
import triton.language as tl

from anygemm.primitives.fp8 import decode_fp8, decode_ue8m0, to_mma_operand
from anygemm.runtime.kernels import Matrices


@triton.jit
def is_slot(index: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """For int32. It is compared as unsigned, which also rejects a negative index."""
    return index.to(tl.uint32) < tl.cast(slots, tl.uint32)


@triton.jit
def narrow(index: tl.tensor) -> tl.tensor:
    """As int32, with -1 for an index that does not fit."""
    if index.dtype == tl.int64:
        index = tl.where(index >> 31 == 0, index, -1).to(tl.int32)
    return index


@triton.jit
def locate_rows(cache: Matrices, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Pointers to the first column of each slot."""
    page, position = _locate_page(cache, slot, LAYOUT)
    return page + position * (cache.row_stride if LAYOUT.slot_stride is None else LAYOUT.slot_stride)


@triton.jit
def locate_scales(cache: Matrices, slot: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Pointers to the first byte of each record's scales."""
    page, position = _locate_page(cache, slot, LAYOUT)
    return page + position * LAYOUT.scale_stride + LAYOUT.scale_offset


@triton.jit
def locate_tails(rows: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return (rows + LAYOUT.tail_offset).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def load_record_blocks(
    rows: tl.tensor,
    scales: tl.tensor,
    is_live: tl.tensor,
    TAIL_COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Records in BF16, as a matrix for each block of codes and one for the tail. Rows that are not live are zeros."""
    mask, column, blocks = is_live[:, None], tl.arange(0, LAYOUT.scale_block)[None, :], ()
    if LAYOUT.has_ue8m0_scales:
        word = tl.load(scales.to(tl.pointer_type(tl.uint64))[:, None], mask, other=0)
    for block in tl.static_range(LAYOUT.code_columns // LAYOUT.scale_block):
        codes = tl.load(rows[:, None] + (block * LAYOUT.scale_block + column), mask, other=0)
        if LAYOUT.has_ue8m0_scales:
            scale = decode_ue8m0((word >> 8 * block).to(tl.uint8))
        else:
            scale = tl.load(scales.to(tl.pointer_type(tl.float32))[:, None] + block, mask, other=0)
        blocks += (round_to_bf16(_decode(codes, ARCH) * scale, ARCH),)
    return blocks + (tl.load(locate_tails(rows, LAYOUT)[:, None] + tl.arange(0, TAIL_COLUMNS)[None, :], mask, other=0),)


@triton.jit
def round_to_bf16(values: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Round FP32 to the nearest, ties to even.

    Triton may not repeat assembly that is not pure. It would otherwise decode a tile again for each of its two MMAs,
    from single bytes of shared memory. The interpreter's cast truncates, and AMD's is this same arithmetic.
    """
    if ARCH:
        asm: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        rounded = tl.inline_asm_elementwise(asm, "=r,r,r", [values], tl.bfloat16, is_pure=False, pack=2)
    else:
        bits = tl.where(values != values, 0x7FC00000, values.to(tl.int32, bitcast=True))
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return rounded


@triton.jit
def _locate_page(cache: Matrices, slot: tl.tensor, LAYOUT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to each slot's page, and its position there in 64 bits."""
    page = cache.pointer
    if LAYOUT.page_size is not None:
        page += (slot.to(tl.uint32) // LAYOUT.page_size).to(tl.int64) * cache.batch_stride
        slot = slot.to(tl.uint32) % LAYOUT.page_size
    return page, slot.to(tl.int64)


@triton.jit
def _decode(codes: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """As `decode_fp8`, but four codes at a time on Ampere."""
    if ARCH >= 80 and ARCH < 89:
        values = (to_mma_operand(codes, ARCH) * 256.0).to(tl.float32)
    else:
        values = decode_fp8(codes, ARCH)
    return values
