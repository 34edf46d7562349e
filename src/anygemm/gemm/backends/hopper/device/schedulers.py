"""Schedulers give a block its tiles, one for each turn from 0. Every warp role asks the same one."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    DenseScheduleArgs,
    MainloopArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import depth_queue, tile_queue
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.primitives import sm90


@dataclass(frozen=True, repr=False)
class Scheduler:
    has_tile: Any  # (schedule, memory, turn) -> whether there is one; it may wait to know
    locate: Any  # (schedule, work, memory, turn, TILE) -> Place
    release: Any = None  # (memory, turn): the warp will not locate this turn again, which may be -1
    run: Any = None  # (left, right, schedule, work, memory, TILE): the work of the spare loader


@gluon.jit
def take_tile(
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    turn: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> WorkTile:
    """For a warp that locates each tile once."""
    place = SCHEDULER.locate(schedule, mainloop, smem, turn, SPEC)
    if SCHEDULER.release is not None:
        SCHEDULER.release(smem, turn)
    return place


@gluon.jit
def _has_dense_tile(schedule: DenseScheduleArgs, smem: SmemArgs, turn: gl.tensor) -> gl.tensor:
    return _dense_index(turn) < schedule.tiles


@gluon.jit
def _dense_index(turn: gl.tensor) -> gl.tensor:
    return sm90.read("%clusterid.x") + turn * sm90.read("%nclusterid.x")


@gluon.jit
def _locate_dense(
    schedule: DenseScheduleArgs, mainloop: MainloopArgs, smem: SmemArgs, turn: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    index = _dense_index(turn)
    band = _divide(index, schedule.band_tiles_reciprocal)
    within, is_full = index - band * schedule.band_tiles, band < schedule.full_bands
    across = _divide(within, gl.where(is_full, schedule.band_height_reciprocal, schedule.last_band_reciprocal))
    down = (
        band * schedule.band_height
        + within
        - across * gl.where(is_full, schedule.band_height, schedule.last_band_height)
    )
    down = down * mainloop.multicast + (sm90.cluster_rank() & (mainloop.multicast - 1))
    return dense_place(schedule, mainloop, down * SPEC.tile.block_m, across * SPEC.tile.block_n, SPEC)


@gluon.jit
def dense_place(
    schedule: DenseScheduleArgs, mainloop: MainloopArgs, row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    rows, columns, zero = schedule.rows, schedule.columns, gl.to_tensor(0)
    reach = columns if SPEC.tile.swap_ab else rows
    return WorkTile(row, column, rows, columns, reach, zero, rows, mainloop.multicast, mainloop.k, zero, zero)


@gluon.jit
def _divide(x: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """A true division is some 30 instructions, which delay the first load."""
    wide = x.to(gl.uint32).to(gl.uint64)
    low = (wide * reciprocal.to(gl.uint32).to(gl.uint64)) >> 32
    return ((wide * (reciprocal >> 32).to(gl.uint32).to(gl.uint64) + low) >> 30).to(gl.int32)


DENSE = gl.constexpr(Scheduler(_has_dense_tile, _locate_dense))
GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, tile_queue.locate, tile_queue.release, tile_queue.fill))
K_GROUPED = gl.constexpr(Scheduler(tile_queue.has_tile, depth_queue.locate, tile_queue.release, depth_queue.fill))
