"""Load scattered tokens, which TMA cannot do. Two warps take half of a left tile each, and one a whole right tile.

Eight lanes copy a row, swizzled as TMA would. A lane keeps its rows' numbers in registers for the whole tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    OperandArgs,
)
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import lanes, sm90

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)


@gluon.jit
def find_rows(side: OperandArgs, place: WorkTile, HALF: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """Dead rows repeat the last live one."""
    COUNT: gl.constexpr = SPEC.tile.tokens if SPEC.tile.swap_ab else SPEC.tile.tokens // 2
    token, end = _tokens(place, SPEC)
    rows = ()
    for first in gl.static_range(0, COUNT, 32):
        row = token + (HALF * COUNT + first) + 4 * (sm90.lane() & 7) + (sm90.lane() >> 3)
        sources = gl.load(side.gather_rows + gl.minimum(row, end - 1))
        for step in gl.static_range(min(COUNT - first, 32) // 4):
            rows += (lanes.shuffle_in_eight(sources, step),)
    return rows


@gluon.jit
def copy_rows(
    stage: gl.tensor,
    side: OperandArgs,
    place: WorkTile,
    rows: gl.tuple,
    k: gl.tensor,
    HALF: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Start the copies of one stage, 16 rows at a time while any is live. K is padded to a vector."""
    FIRST: gl.constexpr = HALF * 4 * len(rows)
    RIGHT_TILES: gl.constexpr = SPEC.mainloop.b_tiles
    quarter, vector = sm90.lane() >> 3, sm90.lane() & 7
    token, end = _tokens(place, SPEC)
    for part in gl.static_range(RIGHT_TILES):
        depth = k + part * ROW_BYTES + 16 * vector
        is_past_end = depth >= place.k
        base = side.data + gl.where(is_past_end, 0, depth).to(gl.uint32)
        first = (
            stage
            + (SPEC.tile.block_m + part * SPEC.tile.block_n if SPEC.tile.swap_ab else 0) * ROW_BYTES
            + quarter * ROW_BYTES
        )
        even, odd = first + 16 * (vector ^ quarter), first + 16 * (vector ^ quarter ^ 4)
        for run in gl.static_range(0, len(rows), 4):
            if FIRST + 4 * run < end - token:
                for step in gl.static_range(run, run + 4):
                    destination = (odd if step % 2 else even) + (FIRST + 4 * step) * ROW_BYTES
                    sm90.cp_async_vector(destination, base, rows[step], side.data_stride, is_past_end)


@gluon.jit
def _tokens(place: WorkTile, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The tile's first, and the end of the live ones."""
    return (place.column, place.column_end) if SPEC.tile.swap_ab else (place.row, place.row_end)
