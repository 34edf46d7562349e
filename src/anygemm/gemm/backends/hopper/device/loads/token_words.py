"""Copy tokens in the order of K that `fp4.folded` multiplies in, which takes 4-byte copies that TMA cannot make.

There, lane t of a quad holds the whole block t of four, and gives the m-th MMA that block's m-th eight values. So a
token's word 8t + c goes to place t of its vector c. One warp does this, with a lane for each word of 128 values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import OperandArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import lanes, memory, ptx

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
BATCH = gl.constexpr(4)  # Tokens that are copied together, if any of them is live.


@gluon.jit
def find_rows(tokens: OperandArgs, tile: WorkTile) -> gl.tensor:
    """The source rows of the tile's 32 tokens, one in each lane. Dead ones repeat the last live one."""
    row = gl.minimum(tile.column + ptx.lane(), tile.column_end - 1)
    return row if tokens.gather_rows is None else gl.load(tokens.gather_rows + row)


@gluon.jit
def copy_rows(
    a_tile: gl.tensor, tokens: OperandArgs, tile: WorkTile, rows: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Start the copies of the stage at `a_tile`. What lies past the end of K becomes zeros."""
    COUNT: gl.constexpr = SPEC.tile.tokens
    lane, data = ptx.lane(), tokens.data
    if tokens.data_expert_stride is not None:
        data += tile.expert.to(gl.int64) * tokens.data_expert_stride
    position, target = k + 4 * lane, a_tile + SPEC.smem.a_bytes + 16 * (lane & 7) + 4 * (lane >> 3)
    is_low_live, is_high_live = position < tile.k, position + ROW_BYTES < tile.k
    data += position
    for batch in gl.static_range(0, COUNT, BATCH):
        if batch < tile.column_end - tile.column:
            for token in gl.static_range(batch, batch + BATCH):
                source = data + lanes.shuffle(rows, token).to(gl.int64) * tokens.data_stride
                low = (target ^ 16 * (token % 8)) + token * ROW_BYTES
                memory.cp_async_word_or_zero(low, source, is_low_live)
                memory.cp_async_word_or_zero(low + COUNT * ROW_BYTES, source + ROW_BYTES, is_high_live)
