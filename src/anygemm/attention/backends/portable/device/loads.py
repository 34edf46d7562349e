"""Load indices, and gather the slots that they name. All that depends on how the cache stores a slot is here."""

import triton
import triton.language as tl

from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_SCANNED_INDICES = tl.constexpr(2048)  # `live_end` reads this many at a time.
_LINE_VALUES = tl.constexpr(64)  # 16-bit values in one L2 line.
_SLOT_LINES = tl.constexpr(16)  # Enough for the widest slot that is not streamed.


@triton.jit
def load_indices(
    indices: Matrices, token: tl.tensor, start: tl.tensor, end: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """As int32, with -1 past `end` and for an index that does not fit."""
    offset = tl.arange(0, COUNT)
    pointers = address(indices, 0, token, start) + offset.to(tl.int64) * indices.column_stride
    index = tl.load(pointers, offset < end - start, other=-1)
    if index.dtype == tl.int64:
        index = tl.where(index >> 31 == 0, index, -1).to(tl.int32)
    return index


@triton.jit
def is_slot(index: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Unsigned, so one comparison also rejects a negative index."""
    return index.to(tl.uint32) < tl.cast(slots, tl.uint32)


@triton.jit
def live_end(indices: Matrices, token: tl.tensor, first: tl.tensor, end: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The position after the last valid index, so that the -1s which pad a short row cost no MMAs."""
    ends = tl.zeros((_SCANNED_INDICES,), tl.int32)
    for start in range(first, end, _SCANNED_INDICES):
        is_live = is_slot(load_indices(indices, token, start, end, _SCANNED_INDICES), slots)
        ends = tl.where(is_live, start + tl.arange(1, _SCANNED_INDICES + 1), ends)
    return tl.max(ends)


@triton.jit
def load_rows(
    source: Matrices,
    batch: tl.tensor,
    row: tl.tensor,
    is_live: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    UPCASTS: tl.constexpr,
) -> tl.tensor:
    """Some columns of a token's heads, or of slots. `width` is None where the columns need no mask."""
    mask = is_live[:, None]
    if width is not None:
        mask &= (column < width)[None, :]
    rows = tl.load(address(source, batch, row[:, None], column[None, :]), mask, other=0)
    if UPCASTS:
        rows = rows.to(tl.float32)
    return rows


@triton.jit
def prefetch_slots(latent: Matrices, slot: tl.tensor, is_live: tl.tensor, width: tl.tensor) -> None:
    """Prefetch to L2. With a single buffer of keys, Triton loads the next tile only after this one's MMAs."""
    column = tl.arange(0, _SLOT_LINES)[None, :] * _LINE_VALUES
    wanted = is_live[:, None] & (column < width)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [address(latent, 0, slot[:, None], column).to(tl.int64), wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
