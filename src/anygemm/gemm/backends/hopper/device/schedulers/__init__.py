"""Tile schedulers. The CTAs are persistent, and each numbers its own tiles by an `iteration` that counts from 0.

Every warp role asks the same scheduler. The dense one is arithmetic that each warp does for itself. The grouped ones
must read a layout, so one warp does that and passes the tiles to the others through `tile_queue`.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, SmemArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import dense, grouped, k_grouped, tile_queue


@dataclass(frozen=True, repr=False)
class Scheduler:
    has_tile: Any  # (schedule, smem, iteration) -> whether there is one. It may wait to know.
    get_tile: Any  # (schedule, mainloop, smem, iteration, SPEC) -> WorkTile
    release: Any = None  # (smem, iteration): the warp will not get this tile again. The iteration may be -1.
    fill_queue: Any = None  # (a, b, schedule, mainloop, smem, SPEC): the scheduler warp's whole work.


DENSE = gl.constexpr(Scheduler(dense.has_tile, dense.get_tile))
GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, grouped.get_tile, tile_queue.release, grouped.fill_queue))
K_GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, k_grouped.get_tile, tile_queue.release, k_grouped.fill_queue))


@gluon.jit
def take_tile(
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    iteration: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> WorkTile:
    """Get a tile and release it at once, for a warp that keeps it in registers."""
    tile = SCHEDULER.get_tile(schedule, mainloop, smem, iteration, SPEC)
    if SCHEDULER.release is not None:
        SCHEDULER.release(smem, iteration)
    return tile
