"""Locate, load and decode the portable kernel's operands. All that depends on their format is here."""

import triton
import triton.language as tl

from anygemm.indexer.backends.portable.records import KeySource
from anygemm.indexer.device.ranges import clamp_page, load_page_entry
from anygemm.indexer.records import PageTable, WorkTile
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


@triton.jit
def load_page_entries(
    table: PageTable, work: WorkTile, first_key: tl.tensor, BLOCK_KEYS: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tl.tuple:
    """For a tile of keys: a scalar for each of its one or two pages, or else a vector with an entry for each key.

    Keys past the end of the work tile get the entry of its last key.
    """
    entries = ()
    if table is not None:
        if PAGE_SIZE % BLOCK_KEYS == 0 or 2 * PAGE_SIZE == BLOCK_KEYS:
            for offset in tl.static_range(0, BLOCK_KEYS, PAGE_SIZE):
                key = tl.minimum(first_key + offset, work.end_key - 1)
                entries += (load_page_entry(table, work.group, key // PAGE_SIZE),)
        else:
            key = tl.minimum(first_key + tl.arange(0, BLOCK_KEYS), work.end_key - 1)
            entries += (load_page_entry(table, work.group, key // PAGE_SIZE),)
    return entries


@triton.jit
def locate_keys(
    keys: KeySource,
    table: PageTable,
    entries: tl.tuple,
    work: WorkTile,
    first_key: tl.tensor,
    BLOCK_KEYS: tl.constexpr,
    MODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to a tile's keys and to their scales, and the mask of those that may be read."""
    PAGE_SIZE: tl.constexpr = MODE.page_size
    offset, exists = tl.arange(0, BLOCK_KEYS), tl.full((BLOCK_KEYS,), True, tl.int1)
    if table is None:
        data = keys.data + (first_key.to(tl.int64) + offset) * keys.key_stride * MODE.key_alignment
        scales = keys.scales + (first_key.to(tl.int64) + offset) * keys.scale_stride
        exists = offset < work.end_key - first_key
    else:
        page = clamp_page(table, entries[0])
        if len(entries) == 2:
            page, position = tl.where(offset < PAGE_SIZE, page, clamp_page(table, entries[1])), offset % PAGE_SIZE
        elif PAGE_SIZE % BLOCK_KEYS == 0:
            position = first_key % PAGE_SIZE + offset
        else:
            position = (first_key + offset) % PAGE_SIZE
        data = keys.data + page.to(tl.int64) * keys.page_stride * MODE.key_alignment + position * MODE.key_bytes
        scales = keys.scales + page.to(tl.int64) * keys.scale_page_stride + position * 4
    return data, scales, exists


@triton.jit
def load_operands(
    rows: tl.tensor,
    scales: tl.tensor,
    exists: tl.tensor,
    first_k: tl.tensor,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tuple:
    """One K block of keys or heads, ready for `tl.dot`: a single matrix, or its even and its odd columns apart.

    MX scales are applied here. A key's FP32 scale is left for its logit.
    """
    PACKING: tl.constexpr = 2 if MODE.decodes_pairs else MODE.values_per_byte  # Values in each item that is loaded.
    item = first_k // PACKING + tl.arange(0, TILE.block_k // PACKING)[None, :]
    if not MODE.mx_block:
        rows = rows.to(tl.pointer_type(tl.uint16)) if MODE.decodes_pairs else mma_pointer(rows, ARCH)
    pointers = rows[:, None] + item
    mask = tl.full(pointers.shape, True, tl.int1) if exists is None else exists[:, None]
    if MODE.head_size % TILE.block_k:
        mask &= item < MODE.head_size // PACKING
    codes = tl.load(pointers, mask, other=0.0)
    if MODE.mx_block:
        exponents = (scales >> item // (MODE.mx_block // PACKING) * 8) & 0xFF
        if MODE.head_size % TILE.block_k:
            exponents = tl.where(mask, exponents, 0)  # A word's unused bytes could be NaN.
        operands = _decode_mx(codes, decode_ue8m0(exponents), MODE, ARCH)
    elif MODE.decodes_pairs:
        operands = split_pairs(codes)
    else:
        operands = (to_mma_operand(codes, ARCH),)
    return operands


@triton.jit
def _decode_mx(codes: tl.tensor, scales: tl.tensor, MODE: tl.constexpr, ARCH: tl.constexpr) -> tl.tuple:
    """BF16 holds an FP4 or FP8 value times any power of two exactly, as far as its range goes."""
    DTYPE: tl.constexpr = tl.float32 if MODE.upcasts else tl.bfloat16
    if MODE.values_per_byte == 2:
        operands = ((decode_fp4(codes) * scales).to(DTYPE), (decode_fp4(codes >> 4) * scales).to(DTYPE))
    else:
        operands = ((decode_fp8(codes, ARCH) * scales).to(DTYPE),)
    return operands


@triton.jit
def load_query_scales(q_scales: Matrices, row: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """A column with each head's word of MX scales, or zeros where the queries have none."""
    words = tl.zeros(row.shape, tl.int32)
    if q_scales is not None:
        words = tl.load(address(q_scales, 0, row, tl.minimum(head, heads - 1)))
    return words[:, None]


@triton.jit
def load_key_scales(scales: tl.tensor, exists: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Each key's FP32 scale, or its word of MX scales."""
    if MODE.aligned_scales:
        values = tl.load(scales.to(tl.pointer_type(tl.float32)), exists, other=0.0)
    else:
        bits = tl.zeros(scales.shape, tl.uint32)
        for byte in tl.static_range(4):
            bits |= tl.load(scales + byte, exists, other=0).to(tl.uint32) << 8 * byte
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.int32, bitcast=True) if MODE.mx_block else values


@triton.jit
def load_weights(
    weights: Matrices, row: tl.tensor, head: tl.tensor, heads: tl.tensor, MODE: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Halved, as the main loop computes twice the ReLU, and times the factor that software FP8 decoding leaves out."""
    values = tl.load(address(weights, 0, row, head), head < heads, other=0.0).to(tl.float32)
    return values * (0.5 if ARCH >= 89 or MODE.mx_block > 0 else 0.5 * SOFTWARE_PRODUCT_FACTOR)
