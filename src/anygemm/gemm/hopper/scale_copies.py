"""A warp copies scales word by word, so they may have any strides and block size and are never laid out anew.

Rows and depths past the end take the last scale: their data is zero, or their result is never stored.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper.records import Place, Side
from anygemm.primitives import sm90


@gluon.jit
def locate(
    side: Side, place: Place, COUNT: gl.constexpr, SPAN: gl.constexpr, TILE: gl.constexpr, LEFT: gl.constexpr
) -> gl.tuple:
    """This lane's pointers to the first of a tile's COUNT rows of scales. On the right, each serves SPAN columns."""
    scales = side.scales
    if side.expert_stride is not None:
        scales += (place.expert >> side.expert_shift).to(gl.int64) * side.expert_stride
    sources = ()
    for word in gl.static_range(0, COUNT, 32):
        index = word + sm90.lane()
        if LEFT:
            row = gl.minimum(place.row + index, (place.row_end if TILE.depths is None else place.reach) - 1)
            if TILE.gathers:
                row = gl.load(side.sources + row)
        elif TILE.gating is not None:
            column = index * SPAN
            row = place.column + column % TILE.width + gl.where(column < TILE.width, 0, place.column_end)
        else:
            row = gl.minimum(place.column + index * SPAN, place.column_end - 1)
        sources += (scales + (row >> side.row_shift).to(gl.int64) * side.row_stride,)
    return sources


@gluon.jit
def start(slot: gl.tensor, sources: gl.tuple, side: Side, place: Place, k: gl.tensor, COUNT: gl.constexpr) -> None:
    along = ((place.scale_start + gl.minimum(k, place.k - 1)) >> side.k_shift).to(gl.int64)
    for word in gl.static_range(0, COUNT, 32):
        enabled = gl.to_tensor(True) if word + 32 <= COUNT else sm90.lane() < COUNT - word
        sm90.copy_word(slot + 4 * sm90.lane() + 4 * word, sources[word // 32] + along * side.k_stride, enabled)
