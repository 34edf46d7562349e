"""Load indices, and gather the slots that they name.

A token's second list continues its first, and the second cache's slots are numbered after the first's. So one main
loop serves both. `extra` and its cache are None where there is one list.
"""

import triton
import triton.language as tl

from anygemm.attention.backends.portable.records import Indices
from anygemm.attention.device.slots import is_slot, load_record_blocks, locate_rows, locate_scales, narrow
from anygemm.primitives.matrices import address
from anygemm.primitives.prefetch import prefetch_lines
from anygemm.runtime.kernels import Matrices

_SCANNED_INDICES = tl.constexpr(2048)  # `live_end` reads this many at a time.
_LINE_VALUES = tl.constexpr(64)  # 16-bit values in one L2 line.
_SLOT_LINES = tl.constexpr(16)  # Enough for the widest slot that is not streamed.


@triton.jit
def list_length(indices: Indices, lengths: Matrices, token: tl.tensor) -> tl.tensor:
    length = indices.k
    if lengths is not None:
        length = tl.minimum(tl.maximum(tl.load(address(lengths, 0, 0, token)), 0), length).to(tl.int32)
    return length


@triton.jit
def load_slots(
    indices: Indices,
    extra: Indices,
    token: tl.tensor,
    seam: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """The slots from position `start`, as int32, with -1 past `end`. The second list starts at position `seam`."""
    offset = tl.arange(0, COUNT)
    is_listed = offset < end - start
    if extra is None:
        slot = _load_indices(indices, token, start, offset, is_listed)
    else:
        own = _load_indices(indices, token, start, offset, is_listed & (offset < seam - start))
        other = _load_indices(extra, token, start - seam, offset, is_listed & (offset >= seam - start))
        slot = tl.where(is_slot(other, extra.slots), indices.slots + other, -1)  # It may wrap, and is read as unsigned.
        slot = tl.where(is_slot(own, indices.slots), own, slot)
    return slot


@triton.jit
def live_end(
    indices: Indices,
    extra: Indices,
    token: tl.tensor,
    seam: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    slots: tl.tensor,
) -> tl.tensor:
    """The position after the last valid index, so that the -1s which pad a short row cost no MMAs."""
    ends = tl.zeros((_SCANNED_INDICES,), tl.int32)
    for start in range(first, end, _SCANNED_INDICES):
        is_live = is_slot(load_slots(indices, extra, token, seam, start, end, _SCANNED_INDICES), slots)
        ends = tl.where(is_live, start + tl.arange(1, _SCANNED_INDICES + 1), ends)
    return tl.max(ends)


@triton.jit
def locate_slots(
    cache: Matrices,
    extra_cache: Matrices,
    slot: tl.tensor,
    own_slots: tl.tensor,
    LAYOUT: tl.constexpr,
    EXTRA_LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Pointers to the first column of each slot."""
    rows = locate_rows(cache, slot, LAYOUT)
    if extra_cache is not None:
        rows = tl.where(is_slot(slot, own_slots), rows, locate_rows(extra_cache, slot - own_slots, EXTRA_LAYOUT))
        if LAYOUT.slot_stride is not None:  # Triton 3.9 forgets the alignment of the pointers that it selects from.
            rows = tl.multiple_of(rows, 16)
    return rows


@triton.jit
def load_records(
    cache: Matrices,
    extra_cache: Matrices,
    slot: tl.tensor,
    own_slots: tl.tensor,
    is_live: tl.tensor,
    TAIL_COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    EXTRA_LAYOUT: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    rows = locate_slots(cache, extra_cache, slot, own_slots, LAYOUT, EXTRA_LAYOUT)
    scales = locate_scales(cache, slot, LAYOUT)
    if extra_cache is not None:
        scales = tl.where(is_slot(slot, own_slots), scales, locate_scales(extra_cache, slot - own_slots, EXTRA_LAYOUT))
    return load_record_blocks(rows, scales, is_live, TAIL_COLUMNS, LAYOUT, ARCH)


@triton.jit
def load_columns(
    rows: tl.tensor,
    column_stride: tl.tensor,
    is_live: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    UPCASTS: tl.constexpr,
) -> tl.tensor:
    """Some 16-bit columns of a token's heads, or of slots. `width` is None where the columns need no mask."""
    mask = is_live[:, None]
    if width is not None:
        mask &= (column < width)[None, :]
    values = tl.load(rows[:, None] + column[None, :].to(tl.int64) * column_stride, mask, other=0)
    if UPCASTS:
        values = values.to(tl.float32)
    return values


@triton.jit
def prefetch_rows(rows: tl.tensor, is_live: tl.tensor, width: tl.tensor) -> None:
    """Prefetch to L2. With a single buffer of keys, Triton loads the next tile only after this one's MMAs."""
    column = tl.arange(0, _SLOT_LINES)[None, :] * _LINE_VALUES
    wanted = is_live[:, None] & (column < width)
    prefetch_lines(rows[:, None] + column, wanted)


@triton.jit
def _load_indices(
    indices: Indices, token: tl.tensor, start: tl.tensor, offset: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    first = indices.pointer + token.to(tl.int64) * indices.row_stride + tl.cast(start, tl.int64) * indices.column_stride
    return narrow(tl.load(first + offset.to(tl.int64) * indices.column_stride, mask, other=-1))
