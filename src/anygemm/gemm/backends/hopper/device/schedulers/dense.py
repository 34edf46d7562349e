"""The dense tile scheduler. Clusters take tiles round-robin, in the order of `primitives.tile_order.banded`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import DenseScheduleArgs, MainloopArgs, SmemArgs
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.primitives import ptx, sm90


@gluon.jit
def has_tile(schedule: DenseScheduleArgs, smem: SmemArgs, iteration: gl.tensor) -> gl.tensor:
    return _tile_index(iteration) < schedule.tiles


@gluon.jit
def get_tile(
    schedule: DenseScheduleArgs, mainloop: MainloopArgs, smem: SmemArgs, iteration: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    index = _tile_index(iteration)
    band = ptx.divide(index, schedule.band_tiles_reciprocal)
    within, is_full = index - band * schedule.band_tiles, band < schedule.full_bands
    n_tile = ptx.divide(within, gl.where(is_full, schedule.band_height_reciprocal, schedule.last_band_reciprocal))
    m_tile = (
        band * schedule.band_height
        + within
        - n_tile * gl.where(is_full, schedule.band_height, schedule.last_band_height)
    )
    m_tile = m_tile * mainloop.multicast + (sm90.cluster_rank() & (mainloop.multicast - 1))
    return tile_at(schedule, mainloop, m_tile * SPEC.tile.block_m, n_tile * SPEC.tile.block_n, SPEC)


@gluon.jit
def tile_at(
    schedule: DenseScheduleArgs, mainloop: MainloopArgs, row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    rows, columns, zero = schedule.rows, schedule.columns, gl.to_tensor(0)
    tokens = columns if SPEC.tile.swap_ab else rows
    return WorkTile(row, column, rows, columns, tokens, zero, rows, mainloop.multicast, mainloop.k, zero, zero)


@gluon.jit
def _tile_index(iteration: gl.tensor) -> gl.tensor:
    return ptx.read("%clusterid.x") + iteration * ptx.read("%nclusterid.x")
