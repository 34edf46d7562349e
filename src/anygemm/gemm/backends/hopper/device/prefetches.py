"""Loading warps ask L2 for what a block will soon need, while DRAM has time for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper import records
from anygemm.gemm.backends.hopper.device import ring
from anygemm.gemm.backends.hopper.records import Output, Place, Side, Work
from anygemm.primitives import sm90

ROW_BYTES = gl.constexpr(records.ROW_BYTES)
EARLY_LINES = gl.constexpr(256)  # Of a block. More would hold up its other warps.
ADDEND_BLOCKS = gl.constexpr(16)  # The most K blocks over which an addend is fetched.


@gluon.jit
def first_weights(side: Side, place: Place, work: Work, TILE: gl.constexpr) -> None:
    """This need not wait until the barriers exist and TMA has read its tensor map."""
    ROWS: gl.constexpr = TILE.features
    BLOCKS: gl.constexpr = EARLY_LINES // ROWS
    first, end = (place.row, place.row_end) if TILE.swapped else (place.column, place.column_end)
    first_block, last_byte = ring.k_run(work)[0], work.k.to(gl.int64) * TILE.itemsize - 1
    for offset in gl.static_range(0, ROWS, 32):
        rows = side.early_data + gl.minimum(first + offset + sm90.lane(), end - 1) * side.early_stride
        for block in gl.static_range(BLOCKS):
            sm90.prefetch_to_l2(rows + gl.minimum((first_block + block).to(gl.int64) * ROW_BYTES, last_byte))


@gluon.jit
def addend(
    output: Output, place: Place, rows: gl.tensor, depth: gl.tensor, remaining: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    """Go on from so many `rows` of a tile to those that are due when `remaining` of its `depth` is yet to be loaded.

    They are spread over the second half, as the previous tile is stored in the first. Returns their number.
    """
    STRIP: gl.constexpr = TILE.strip(output.pointer.dtype.element_ty.primitive_bitwidth // 8)
    matrix = () if output.expert_stride is None else (place.expert,)
    window = gl.minimum((depth + 1) >> 1, ADDEND_BLOCKS * TILE.depth)
    passed = window - gl.minimum(gl.maximum(remaining, 0), window)
    while (rows * window < TILE.height * passed) & (place.row + rows < place.reach):
        for column in range(place.column, gl.minimum(place.column + TILE.columns, place.column_end), STRIP):
            sm90.tma_prefetch(output.map, (column, place.row + rows) + matrix)
        rows += 16
    return rows
