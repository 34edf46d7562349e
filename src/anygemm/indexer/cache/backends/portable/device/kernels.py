"""Plain Triton kernels that move ROWS keys at a time into and out of the cache, COLUMNS values of each at a time.

ALIGNMENT divides the address of every key in the cache. From 4 on, it makes each scale a whole word too.
"""

import triton
import triton.language as tl

from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.indexer.cache.backends.portable.records import Cache
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def store_in_slots(
    keys: Matrices,
    words: Matrices,
    slots: Matrices,
    cache: Cache,
    floor: tl.tensor,
    tokens: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With `words`, their MX scales, the keys are bytes that are quantised already."""
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, ROWS), tl.num_programs(0)):
        token = tile * ROWS + tl.arange(0, ROWS)[:, None]
        slot = tl.load(address(slots, 0, token, 0), token < tokens, other=-1)
        page = slot // cache.page_size
        is_live = (slot >= 0) & (page < cache.pages)
        key_bytes, scale_bytes = _locate(cache, page, slot - page * cache.page_size, HEAD_SIZE, ALIGNMENT)
        # A key wider than a tile has its largest magnitude as the floor of each part, which gives all one scale.
        least = _largest(keys, token, is_live, floor, HEAD_SIZE, COLUMNS) if HEAD_SIZE > COLUMNS else floor
        for left in range(0, HEAD_SIZE, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            inside = is_live & (column < HEAD_SIZE)
            if words is None:
                values = tl.load(address(keys, 0, token, column), inside, other=0.0).to(tl.float32)
                if HEAD_SIZE > COLUMNS:
                    values = tl.where(least != least, least, values)  # As a floor, NaN would be passed over.
                codes, scale = quantize_tile(values, least, 1, COLUMNS, POWER_OF_TWO, ARCH)
            else:
                codes = tl.load(address(keys, 0, token, column), inside)
                scale = tl.load(address(words, 0, token, 0), is_live).to(tl.float32, bitcast=True)
            tl.store(key_bytes + column, codes, inside)
            _store_scales(scale_bytes, scale, is_live, ALIGNMENT)


@triton.jit
def gather_from_pages(
    cache: Cache,
    page_table: Matrices,
    cu_lengths: Matrices,
    data: Matrices,
    scales: Matrices,
    requests: tl.tensor,
    halvings: tl.tensor,
    capacity: tl.tensor,
    total: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Tiles run over the result's rows, so that requests of any lengths share the blocks evenly."""
    wait_for_previous_grid(ARCH)
    live_rows = _bound(cu_lengths, requests, total)
    for tile in range(tl.program_id(0), tl.cdiv(live_rows, ROWS), tl.num_programs(0)):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        request = _find_requests(cu_lengths, row, requests, halvings)
        position = row - _bound(cu_lengths, request, total)
        is_live = (row < live_rows) & (position >= 0) & (position < capacity)
        page = tl.load(address(page_table, 0, request, position // cache.page_size), is_live, other=0)
        page = tl.minimum(tl.maximum(page, 0), cache.pages - 1)
        key_bytes, scale_bytes = _locate(cache, page, position % cache.page_size, HEAD_SIZE, ALIGNMENT)
        scale = _load_scales(scale_bytes, is_live, ALIGNMENT)
        for left in range(0, HEAD_SIZE, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            inside = is_live & (column < HEAD_SIZE)
            tl.store(address(data, 0, row, column), tl.load(key_bytes + column, inside), inside)
        tl.store(address(scales, 0, row, 0), scale, is_live)


@triton.jit
def _locate(
    cache: Cache, page: tl.tensor, place: tl.tensor, HEAD_SIZE: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first byte of each key, and of its scale."""
    start = page.to(tl.int64) * cache.page_stride
    key_bytes = tl.multiple_of(cache.data + (start + place * HEAD_SIZE), (ALIGNMENT, ALIGNMENT))
    return key_bytes, cache.scales + (start + place * 4)


@triton.jit
def _largest(
    keys: Matrices,
    token: tl.tensor,
    is_live: tl.tensor,
    floor: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each key's largest magnitude, at least `floor`. It is found on the bits, where NaN wins."""
    bits = tl.full(token.shape, floor, tl.float32).to(tl.int32, bitcast=True)
    for left in range(0, HEAD_SIZE, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(address(keys, 0, token, column), is_live & (column < HEAD_SIZE), other=0.0).to(tl.float32)
        bits = tl.maximum(bits, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _store_scales(scale_bytes: tl.tensor, scales: tl.tensor, is_live: tl.tensor, ALIGNMENT: tl.constexpr) -> None:
    if ALIGNMENT >= 4:
        tl.store(scale_bytes.to(tl.pointer_type(tl.float32)), scales, is_live)
    else:
        for byte in tl.static_range(4):
            tl.store(scale_bytes + byte, (scales.to(tl.int32, bitcast=True) >> 8 * byte).to(tl.uint8), is_live)


@triton.jit
def _load_scales(scale_bytes: tl.tensor, is_live: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    if ALIGNMENT >= 4:
        bits = tl.load(scale_bytes.to(tl.pointer_type(tl.uint32)), is_live)
    else:
        bits = tl.zeros(scale_bytes.shape, tl.uint32)
        for byte in tl.static_range(4):
            bits |= tl.load(scale_bytes + byte, is_live).to(tl.uint32) << 8 * byte
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _find_requests(cu_lengths: Matrices, row: tl.tensor, requests: tl.tensor, halvings: tl.tensor) -> tl.tensor:
    """The last request that starts at or before each row. Whatever `cu_lengths` holds, it is one that exists."""
    request = tl.zeros_like(row)
    for halving in range(halvings):
        later = tl.minimum(request + (1 << (halvings - 1 - halving)), requests - 1)
        request = tl.where(tl.load(address(cu_lengths, 0, later, 0)) <= row, later, request)
    return request


@triton.jit
def _bound(cu_lengths: Matrices, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(address(cu_lengths, 0, index, 0)), 0), total).to(tl.int32)
