"""Move keys into and out of the cache, in tiles of BLOCK_KEYS keys by BLOCK_COLUMNS bytes.

ALIGNMENT divides the address of every key in the cache. If it is 4 or more, each scale is an aligned word too.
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
    scales: Matrices,
    slots: Matrices,
    cache: Cache,
    floor: tl.tensor,
    tokens: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    KEY_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """With `scales`, a word for each key, the keys are quantised bytes already, and are only copied."""
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, BLOCK_KEYS), tl.num_programs(0)):
        token = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)[:, None]
        slot = tl.load(address(slots, 0, token, 0), token < tokens, other=-1)
        page = slot // cache.page_size
        is_live = (slot >= 0) & (page < cache.pages)
        key_pointers, scale_pointers = _locate(cache, page, slot - page * cache.page_size, KEY_BYTES, ALIGNMENT)
        # A key wider than a tile is quantised in parts. With its amax as their floor, they all get the same scale.
        key_floor = _amax(keys, token, is_live, floor, KEY_BYTES, BLOCK_COLUMNS) if KEY_BYTES > BLOCK_COLUMNS else floor
        for left in range(0, KEY_BYTES, BLOCK_COLUMNS):
            column = left + tl.arange(0, BLOCK_COLUMNS)[None, :]
            mask = is_live & (column < KEY_BYTES)
            if scales is None:
                values = tl.load(address(keys, 0, token, column), mask, other=0.0).to(tl.float32)
                if KEY_BYTES > BLOCK_COLUMNS:
                    values = tl.where(key_floor != key_floor, key_floor, values)  # A maximum would ignore a NaN floor.
                codes, scale = quantize_tile(values, key_floor, 1, BLOCK_COLUMNS, POWER_OF_TWO, ARCH)
            else:
                codes = tl.load(address(keys, 0, token, column), mask)
                scale = tl.load(address(scales, 0, token, 0), is_live).to(tl.float32, bitcast=True)
            tl.store(key_pointers + column, codes, mask)
            _store_scales(scale_pointers, scale, is_live, ALIGNMENT)


@triton.jit
def gather_from_pages(
    cache: Cache,
    page_table: Matrices,
    cu_lengths: Matrices,
    data: Matrices,
    scales: Matrices,
    requests: tl.tensor,
    search_steps: tl.tensor,
    capacity: tl.tensor,
    total: tl.tensor,
    KEY_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The tiles are over the result's rows, so the CTAs are evenly loaded whatever the requests' lengths."""
    wait_for_previous_grid(ARCH)
    live_rows = _load_offset(cu_lengths, requests, total)
    for tile in range(tl.program_id(0), tl.cdiv(live_rows, BLOCK_KEYS), tl.num_programs(0)):
        row = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)[:, None]
        request = _find_requests(cu_lengths, row, requests, search_steps)
        position = row - _load_offset(cu_lengths, request, total)
        is_live = (row < live_rows) & (position >= 0) & (position < capacity)
        page = tl.load(address(page_table, 0, request, position // cache.page_size), is_live, other=0)
        page = tl.minimum(tl.maximum(page, 0), cache.pages - 1)
        key_pointers, scale_pointers = _locate(cache, page, position % cache.page_size, KEY_BYTES, ALIGNMENT)
        scale = _load_scales(scale_pointers, is_live, ALIGNMENT)
        for left in range(0, KEY_BYTES, BLOCK_COLUMNS):
            column = left + tl.arange(0, BLOCK_COLUMNS)[None, :]
            mask = is_live & (column < KEY_BYTES)
            tl.store(address(data, 0, row, column), tl.load(key_pointers + column, mask), mask)
        tl.store(address(scales, 0, row, 0), scale, is_live)


@triton.jit
def _locate(
    cache: Cache, page: tl.tensor, position: tl.tensor, KEY_BYTES: tl.constexpr, ALIGNMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the first byte of each key, and of its scale."""
    start = page.to(tl.int64) * cache.page_stride
    key_pointers = tl.multiple_of(cache.data + (start + position * KEY_BYTES), (ALIGNMENT, ALIGNMENT))
    return key_pointers, cache.scales + (start + position * 4)


@triton.jit
def _amax(
    keys: Matrices,
    token: tl.tensor,
    is_live: tl.tensor,
    floor: tl.tensor,
    KEY_BYTES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each key's largest magnitude, at least `floor`. Comparing the bits as integers lets a NaN propagate."""
    bits = tl.full(token.shape, floor, tl.float32).to(tl.int32, bitcast=True)
    for left in range(0, KEY_BYTES, BLOCK_COLUMNS):
        column = left + tl.arange(0, BLOCK_COLUMNS)[None, :]
        values = tl.load(address(keys, 0, token, column), is_live & (column < KEY_BYTES), other=0.0).to(tl.float32)
        bits = tl.maximum(bits, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1, keep_dims=True))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _store_scales(scale_pointers: tl.tensor, scales: tl.tensor, is_live: tl.tensor, ALIGNMENT: tl.constexpr) -> None:
    if ALIGNMENT >= 4:
        tl.store(scale_pointers.to(tl.pointer_type(tl.float32)), scales, is_live)
    else:
        for byte in tl.static_range(4):
            tl.store(scale_pointers + byte, (scales.to(tl.int32, bitcast=True) >> 8 * byte).to(tl.uint8), is_live)


@triton.jit
def _load_scales(scale_pointers: tl.tensor, is_live: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    if ALIGNMENT >= 4:
        bits = tl.load(scale_pointers.to(tl.pointer_type(tl.uint32)), is_live)
    else:
        bits = tl.zeros(scale_pointers.shape, tl.uint32)
        for byte in tl.static_range(4):
            bits |= tl.load(scale_pointers + byte, is_live).to(tl.uint32) << 8 * byte
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _find_requests(cu_lengths: Matrices, row: tl.tensor, requests: tl.tensor, search_steps: tl.tensor) -> tl.tensor:
    """Binary search for the last request that starts at or before each row. Whatever `cu_lengths` holds, it exists."""
    request = tl.zeros_like(row)
    for step in range(search_steps):
        later = tl.minimum(request + (1 << (search_steps - 1 - step)), requests - 1)
        request = tl.where(tl.load(address(cu_lengths, 0, later, 0)) <= row, later, request)
    return request


@triton.jit
def _load_offset(cu_lengths: Matrices, index: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(address(cu_lengths, 0, index, 0)), 0), total).to(tl.int32)
