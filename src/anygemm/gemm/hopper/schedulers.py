"""Schedulers say how many tiles there are and where each lies. Every warp role asks the same one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper.records import DenseSchedule, Work
from anygemm.primitives import sm90


class Place(NamedTuple):
    """A tile's first row and column, and the ends of the live ones."""

    row: Any
    column: Any
    row_end: Any
    column_end: Any


@dataclass(frozen=True, repr=False)
class Scheduler:
    count: Any  # (schedule) -> tiles, a cluster's tiles counting as one
    locate: Any  # (schedule, work, index, TILE) -> Place


@gluon.jit
def _count_dense(schedule: DenseSchedule) -> gl.tensor:
    return schedule.tiles


@gluon.jit
def _locate_dense(schedule: DenseSchedule, work: Work, index: gl.tensor, TILE: gl.constexpr) -> Place:
    band = _divide(index, schedule.by_band_tiles)
    within, is_full = index - band * schedule.band_tiles, band < schedule.full_bands
    across = _divide(within, gl.where(is_full, schedule.by_band, schedule.by_last_band))
    down = band * schedule.band + within - across * gl.where(is_full, schedule.band, schedule.last_band)
    down = down * work.sharers + (sm90.cluster_rank() & (work.sharers - 1))
    return Place(down * TILE.rows, across * TILE.columns, schedule.rows, schedule.columns)


@gluon.jit
def _divide(x: gl.tensor, reciprocal: gl.tensor) -> gl.tensor:
    """A true division is some 30 instructions, which delay the first load."""
    wide = x.to(gl.uint32).to(gl.uint64)
    low = (wide * reciprocal.to(gl.uint32).to(gl.uint64)) >> 32
    return ((wide * (reciprocal >> 32).to(gl.uint32).to(gl.uint64) + low) >> 30).to(gl.int32)


DENSE = gl.constexpr(Scheduler(_count_dense, _locate_dense))
