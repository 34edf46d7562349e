"""Load a left tile from scattered rows, which TMA cannot do. Two warps take half of the tile each.

Eight lanes copy a row, swizzled as TMA would. A lane keeps its rows' numbers in registers for the whole tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm import problem
from anygemm.gemm.hopper.records import Place, Side
from anygemm.primitives import lanes, sm90

K_BLOCK = gl.constexpr(problem.K_BLOCK)


@gluon.jit
def find_rows(side: Side, place: Place, HALF: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Empty unless the tile gathers. Dead rows repeat the last live one."""
    COUNT: gl.constexpr = TILE.rows // 2 if TILE.gathers else 0
    rows = ()
    for first in gl.static_range(0, COUNT, 32):
        row = place.row + (HALF * COUNT + first) + 4 * (sm90.lane() & 7) + (sm90.lane() >> 3)
        sources = gl.load(side.sources + gl.minimum(row, place.row_end - 1))
        for step in gl.static_range(8):
            rows += (lanes.take_from_eight(sources, step),)
    return rows


@gluon.jit
def copy_rows(
    tile: gl.tensor, side: Side, place: Place, rows: gl.tuple, k: gl.tensor, end_k: gl.tensor, HALF: gl.constexpr
) -> None:
    """Start the copies of one K block, 16 rows at a time while any is live. `end_k` is padded to a vector."""
    FIRST: gl.constexpr = HALF * 4 * len(rows)
    quarter, vector = sm90.lane() >> 3, sm90.lane() & 7
    is_past_end = k + 16 * vector >= end_k
    base = side.data + gl.where(is_past_end, 0, k + 16 * vector)
    even, odd = (
        tile + quarter * K_BLOCK + 16 * (vector ^ quarter),
        tile + quarter * K_BLOCK + 16 * (vector ^ quarter ^ 4),
    )
    for run in gl.static_range(0, len(rows), 4):
        if FIRST + 4 * run < place.row_end - place.row:
            for step in gl.static_range(run, run + 4):
                destination = (odd if step % 2 else even) + (FIRST + 4 * step) * K_BLOCK
                sm90.copy_vector(destination, base, rows[step], side.data_stride, is_past_end)
