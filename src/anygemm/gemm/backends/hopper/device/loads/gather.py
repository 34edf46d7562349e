"""Gather scattered tokens by `cp.async`, which TMA cannot do.

Two warps take one HALF of an A tile each; with swap-AB, one warp takes the whole B tile. Eight lanes copy a row,
swizzled as TMA would do it. A lane keeps its rows' indices in registers for the whole tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import OperandArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import lanes, memory, ptx

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)


@gluon.jit
def find_rows(tokens: OperandArgs, tile: WorkTile, HALF: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """The source row of each of this lane's copies. Dead rows repeat the last live one."""
    COUNT: gl.constexpr = SPEC.tile.tokens if SPEC.tile.swap_ab else SPEC.tile.tokens // 2
    token, end = _live_tokens(tile, SPEC)
    rows = ()
    for first in gl.static_range(0, COUNT, 32):
        row = token + (HALF * COUNT + first) + 4 * (ptx.lane() & 7) + (ptx.lane() >> 3)
        sources = gl.load(tokens.gather_rows + gl.minimum(row, end - 1))
        for step in gl.static_range(min(COUNT - first, 32) // 4):
            rows += (lanes.shuffle_in_eight(sources, step),)
    return rows


@gluon.jit
def copy_rows(
    a_tile: gl.tensor,
    tokens: OperandArgs,
    tile: WorkTile,
    rows: gl.tuple,
    k: gl.tensor,
    HALF: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Start the copies of the stage at `a_tile`, 16 rows at a time while any is live. K is a multiple of 16 bytes."""
    FIRST: gl.constexpr = HALF * 4 * len(rows)
    B_TILES: gl.constexpr = SPEC.mainloop.b_tiles
    SIZE: gl.constexpr = SPEC.operands.weights.mma_bytes
    quarter, vector = ptx.lane() >> 3, ptx.lane() & 7
    token, end = _live_tokens(tile, SPEC)
    for part in gl.static_range(B_TILES):
        position = k + part * (ROW_BYTES // SIZE) + (16 // SIZE) * vector
        is_past_end = position >= tile.k
        base = tokens.data + gl.where(is_past_end, 0, position).to(gl.uint32) * SIZE
        first = (
            a_tile
            + (SPEC.smem.a_bytes + part * SPEC.tile.block_n * ROW_BYTES if SPEC.tile.swap_ab else 0)
            + quarter * ROW_BYTES
        )
        even, odd = first + 16 * (vector ^ quarter), first + 16 * (vector ^ quarter ^ 4)
        for batch in gl.static_range(0, len(rows), 4):
            if FIRST + 4 * batch < end - token:
                for step in gl.static_range(batch, batch + 4):
                    destination = (odd if step % 2 else even) + (FIRST + 4 * step) * ROW_BYTES
                    memory.cp_async_vector(destination, base, rows[step], tokens.data_stride, is_past_end)


@gluon.jit
def _live_tokens(tile: WorkTile, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The tile's first token, and the end of the live ones."""
    return (tile.column, tile.column_end) if SPEC.tile.swap_ab else (tile.row, tile.row_end)
