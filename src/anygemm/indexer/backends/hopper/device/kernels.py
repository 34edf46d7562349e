"""The Hopper kernel for logits. Its warps have these roles:

    0-7     Two consumer warpgroups multiply, sum the heads and store the logits.
    8       A producer loads keys and their scales.
    9       A producer loads each work tile's queries, weights and ranges.
    10-11   These write -inf outside the ranges.

Both producers run the tile scheduler. The consumers read each work tile from the header of its query stage.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.device import producer
from anygemm.indexer.backends.hopper.device.consumer import consume
from anygemm.indexer.backends.hopper.device.epilogue import fill_outside_ranges
from anygemm.indexer.backends.hopper.device.scheduler import for_each_work_tile, sum_group_costs
from anygemm.indexer.backends.hopper.records import KeySource, QuerySource
from anygemm.indexer.records import Fill, PageTable, Ranges, Schedule
from anygemm.primitives import memory, ptx, sm90
from anygemm.runtime.kernels import Matrices


@gluon.jit
def hopper_logits(
    queries: QuerySource,
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    schedule: Schedule,
    out: Matrices,
    fill: Fill,
    COMPRESSED: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    smem, warp = memory.smem_base(), ptx.warp()
    producer_warp = warp - records.CONSUMER_WARPS
    _init_barriers(smem, warp, TILE)
    if producer_warp == 0:
        sm90.prefetch_tensor_map(keys.tensor_map)
        sm90.prefetch_tensor_map(queries.tensor_map)
    sm90.wait_for_previous_grid()
    sum_group_costs(ranges, smem, warp, TILE)
    ptx.sync_block()
    if producer_warp < 0:
        sm90.set_registers(records.CONSUMER_REGISTERS, True)
        consume(out, smem, warp, COMPRESSED, TILE)
    else:
        sm90.set_registers(records.PRODUCER_REGISTERS, False)
        if producer_warp == 0:
            for_each_work_tile(keys, table, ranges, schedule, smem, producer.load_keys, TILE)
            memory.cp_async_wait_all()
        elif producer_warp == 1:
            stage, phase = for_each_work_tile(queries, None, ranges, schedule, smem, producer.load_queries, TILE)
            producer.stop_consumers(smem, stage, phase, TILE)
        elif fill is not None:
            fill_warp = producer_warp - (records.PRODUCER_WARPS - records.FILL_WARPS)
            fill_outside_ranges(out, ranges, fill, fill_warp, COMPRESSED)


@gluon.jit
def _init_barriers(smem: gl.tensor, warp: gl.tensor, TILE: gl.constexpr) -> None:
    """The first four warps initialise a quarter of the barriers each."""
    KEY_STAGES: gl.constexpr = TILE.key_stages
    if warp < 4:
        for stage in gl.static_range(0, KEY_STAGES, 4):
            # One arrival announces the TMA bytes, and each lane arrives when its copies of scales have landed.
            sm90.init_barrier(smem + records.KEY_FULL + 8 * (stage + warp), 1 + 32)
            sm90.init_barrier(smem + records.KEY_EMPTY + 8 * (stage + warp), records.CONSUMER_WARPS)
        sm90.init_barrier(smem + records.QUERY_FULL + 8 * warp, 2)  # For the TMA bytes, and for the header.
        sm90.init_barrier(smem + records.QUERY_EMPTY + 8 * warp, records.CONSUMER_WARPS)
        sm90.fence_barrier_init()
