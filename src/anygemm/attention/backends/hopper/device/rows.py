"""Whose head a row of a tile is."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.records import Schedule


@gluon.jit
def locate_row(
    schedule: Schedule, tile: gl.tensor, row: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Its token, its head, and whether those exist."""
    if SPEC.group > 1:
        HEADS: gl.constexpr = records.BLOCK_HEADS // SPEC.group
        token, head = tile * SPEC.group + row // HEADS, row % HEADS
    else:
        token = tile // schedule.head_tiles // schedule.splits
        head = tile % schedule.head_tiles * records.BLOCK_HEADS + row
    return token, head, (token < schedule.tokens) & (head < schedule.heads)
