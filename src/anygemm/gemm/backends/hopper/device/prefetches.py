"""Loading warps ask L2 for what a block will soon need, while DRAM has time for it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    OperandArgs,
    OutputArgs,
)
from anygemm.gemm.backends.hopper.device import ring
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import sm90

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
EARLY_LINES = gl.constexpr(256)  # Of a block. More would hold up its other warps.
ADDEND_BLOCKS = gl.constexpr(16)  # The most K blocks over which an addend is fetched.


@gluon.jit
def first_weights(side: OperandArgs, place: WorkTile, mainloop: MainloopArgs, SPEC: gl.constexpr) -> None:
    """This need not wait until the barriers exist and TMA has read its tensor map."""
    ROWS: gl.constexpr = SPEC.features
    BLOCKS: gl.constexpr = EARLY_LINES // ROWS
    first, end = (place.row, place.row_end) if SPEC.tile.swap_ab else (place.column, place.column_end)
    first_block, last_byte = ring.k_run(mainloop)[0], mainloop.k.to(gl.int64) * SPEC.operands.weights.mma_bytes - 1
    for offset in gl.static_range(0, ROWS, 32):
        rows = side.prefetch_data + gl.minimum(first + offset + sm90.lane(), end - 1) * side.prefetch_stride
        for block in gl.static_range(BLOCKS):
            sm90.prefetch_to_l2(rows + gl.minimum((first_block + block).to(gl.int64) * ROW_BYTES, last_byte))


@gluon.jit
def addend(
    output: OutputArgs, place: WorkTile, rows: gl.tensor, depth: gl.tensor, remaining: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    """Go on from so many `rows` of a tile to those that are due when `remaining` of its `depth` is yet to be loaded.

    They are spread over the second half, as the previous tile is stored in the first. Returns their number.
    """
    STRIP: gl.constexpr = SPEC.tile.store_box_n(output.pointer.dtype.element_ty.primitive_bitwidth // 8)
    matrix = () if output.expert_stride is None else (place.expert,)
    window = gl.minimum((depth + 1) >> 1, ADDEND_BLOCKS * SPEC.mainloop.block_k)
    passed = window - gl.minimum(gl.maximum(remaining, 0), window)
    while (rows * window < SPEC.tile.block_m * passed) & (place.row + rows < place.padded_end):
        for column in range(place.column, gl.minimum(place.column + SPEC.tile.block_n, place.column_end), STRIP):
            sm90.tma_prefetch(output.tensor_map, (column, place.row + rows) + matrix)
        rows += 16
    return rows
