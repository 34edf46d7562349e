"""Prefetches that the producer warps issue while DRAM has time for them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, OutputArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import memory, ptx, sm90

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
WEIGHT_LINES = gl.constexpr(256)  # Cache lines of weights for each CTA. More would hold up its other warps.
ADDEND_K_BLOCKS = gl.constexpr(16)  # The most K blocks over which the prefetch of an addend is spread.


@gluon.jit
def tensor_maps(a: OperandArgs, b: OperandArgs) -> None:
    if a.tensor_map is not None:
        sm90.prefetch_tensor_map(a.tensor_map)
    if a.tail_map is not None and a.tail_rows < a.box_rows:
        sm90.prefetch_tensor_map(a.tail_map)
    if b.tensor_map is not None:
        sm90.prefetch_tensor_map(b.tensor_map)


@gluon.jit
def first_weights(weights: OperandArgs, tile: WorkTile, mainloop: MainloopArgs, SPEC: gl.constexpr) -> None:
    """Prefetch the start of the CTA's first weights to L2.

    TMA delivers its first data about 1.3 us into a launch, as it needs the barriers and its tensor map. This does not.
    """
    ROWS: gl.constexpr = SPEC.features
    BLOCKS: gl.constexpr = WEIGHT_LINES // ROWS
    first, end = (tile.row, tile.row_end) if SPEC.tile.swap_ab else (tile.column, tile.column_end)
    first_block = pipeline.k_blocks(mainloop)[0]
    last_byte = mainloop.k.to(gl.int64) * SPEC.operands.weights.mma_bytes - 1
    for offset in gl.static_range(0, ROWS, 32):
        rows = weights.prefetch_data + gl.minimum(first + offset + ptx.lane(), end - 1) * weights.prefetch_stride
        for block in gl.static_range(BLOCKS):
            memory.prefetch_to_l2(rows + gl.minimum((first_block + block).to(gl.int64) * ROW_BYTES, last_byte))


@gluon.jit
def addend(
    output: OutputArgs, tile: WorkTile, rows: gl.tensor, total_k: gl.tensor, remaining_k: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    """Prefetch more of an output tile that will be added to, or its epilogue would wait for DRAM.

    The rows are spread over the second half of K, as the previous tile is stored during the first. Takes and returns
    the number of rows prefetched so far.
    """
    BOX_N: gl.constexpr = SPEC.tile.store_box_n(output.pointer.dtype.element_ty.primitive_bitwidth // 8)
    matrix = () if output.expert_stride is None else (tile.expert,)
    window = gl.minimum((total_k + 1) >> 1, ADDEND_K_BLOCKS * SPEC.mainloop.block_k)
    elapsed = window - gl.minimum(gl.maximum(remaining_k, 0), window)
    while (rows * window < SPEC.tile.block_m * elapsed) & (tile.row + rows < tile.padded_end):
        for column in range(tile.column, gl.minimum(tile.column + SPEC.tile.block_n, tile.column_end), BOX_N):
            sm90.tma_prefetch(output.tensor_map, (column, tile.row + rows) + matrix)
        rows += 16
    return rows
