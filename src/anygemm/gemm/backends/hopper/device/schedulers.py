"""Schedulers give a block its tiles, one for each turn from 0. Every warp role asks the same one."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.device import depth_queue, tile_queue
from anygemm.gemm.backends.hopper.records import DenseSchedule, Memory, Place, Work
from anygemm.primitives import sm90


@dataclass(frozen=True, repr=False)
class Scheduler:
    has_tile: Any  # (schedule, memory, turn) -> whether there is one; it may wait to know
    locate: Any  # (schedule, work, memory, turn, TILE) -> Place
    release: Any = None  # (memory, turn): the warp will not locate this turn again, which may be -1
    run: Any = None  # (left, right, schedule, work, memory, TILE): the work of the spare loader


@gluon.jit
def take_tile(
    schedule: gl.tuple, work: Work, memory: Memory, turn: gl.tensor, SCHEDULER: gl.constexpr, TILE: gl.constexpr
) -> Place:
    """For a warp that locates each tile once."""
    place = SCHEDULER.locate(schedule, work, memory, turn, TILE)
    if SCHEDULER.release is not None:
        SCHEDULER.release(memory, turn)
    return place


@gluon.jit
def _has_dense_tile(schedule: DenseSchedule, memory: Memory, turn: gl.tensor) -> gl.tensor:
    return _dense_index(turn) < schedule.tiles


@gluon.jit
def _dense_index(turn: gl.tensor) -> gl.tensor:
    return sm90.read("%clusterid.x") + turn * sm90.read("%nclusterid.x")


@gluon.jit
def _locate_dense(schedule: DenseSchedule, work: Work, memory: Memory, turn: gl.tensor, TILE: gl.constexpr) -> Place:
    index = _dense_index(turn)
    band = _divide(index, schedule.by_band_tiles)
    within, is_full = index - band * schedule.band_tiles, band < schedule.full_bands
    across = _divide(within, gl.where(is_full, schedule.by_band, schedule.by_last_band))
    down = band * schedule.band + within - across * gl.where(is_full, schedule.band, schedule.last_band)
    down = down * work.sharers + (sm90.cluster_rank() & (work.sharers - 1))
    return dense_place(schedule, work, down * TILE.height, across * TILE.columns, TILE)


@gluon.jit
def dense_place(schedule: DenseSchedule, work: Work, row: gl.tensor, column: gl.tensor, TILE: gl.constexpr) -> Place:
    rows, columns, zero = schedule.rows, schedule.columns, gl.to_tensor(0)
    reach = columns if TILE.swapped else rows
    return Place(row, column, rows, columns, reach, zero, rows, work.sharers, work.k, zero, zero)


@gluon.jit
def _divide(x: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """A true division is some 30 instructions, which delay the first load."""
    wide = x.to(gl.uint32).to(gl.uint64)
    low = (wide * reciprocal.to(gl.uint32).to(gl.uint64)) >> 32
    return ((wide * (reciprocal >> 32).to(gl.uint32).to(gl.uint64) + low) >> 30).to(gl.int32)


DENSE = gl.constexpr(Scheduler(_has_dense_tile, _locate_dense))
GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, tile_queue.locate, tile_queue.release, tile_queue.fill))
K_GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, depth_queue.locate, tile_queue.release, depth_queue.fill))
