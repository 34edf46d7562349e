"""Schedulers say how many tiles there are and where each lies. Every warp role asks the same one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper.records import DenseSchedule, Work
from anygemm.primitives import sm90
from anygemm.primitives.tile_order import banded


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
    return schedule.down * schedule.across


@gluon.jit
def _locate_dense(schedule: DenseSchedule, work: Work, index: gl.tensor, TILE: gl.constexpr) -> Place:
    down, across = banded(index, schedule.down, schedule.across, schedule.band)
    down = down * work.sharers + (sm90.cluster_rank() & (work.sharers - 1))
    return Place(down * TILE.rows, across * TILE.columns, schedule.rows, schedule.columns)


DENSE = gl.constexpr(Scheduler(_count_dense, _locate_dense))
