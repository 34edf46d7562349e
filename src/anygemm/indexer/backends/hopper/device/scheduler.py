"""The tile scheduler of `indexer/device/scheduler.py`, run by one warp on 32 groups at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.device.scheduler import group_span, keys_in_partition, span_cost
from anygemm.indexer.records import PageTable, Ranges, Schedule, WorkTile
from anygemm.primitives import lanes, memory, ptx


@gluon.jit
def sum_group_costs(ranges: Ranges, smem: gl.tensor, warp: gl.tensor, TILE: gl.constexpr) -> None:
    """Each warp of the CTA sums the costs of some consecutive groups into shared memory."""
    count, cost = _groups_per_warp(ranges), gl.to_tensor(0)
    for first_group in range(warp * count, gl.minimum((warp + 1) * count, ranges.groups), 32):
        cost += span_cost(*group_span(ranges, first_group + ptx.lane()), TILE.block_keys)
    memory.store_integer(smem + records.WARP_COSTS + 4 * warp, lanes.reduce_sum(cost))


@gluon.jit
def _groups_per_warp(ranges: Ranges) -> gl.tensor:
    THREADS: gl.constexpr = 32 * records.WARPS
    return (ranges.groups + THREADS - 1) // THREADS * 32


@gluon.jit
def for_each_work_tile(
    source: gl.tuple,
    table: PageTable,
    ranges: Ranges,
    schedule: Schedule,
    smem: gl.tensor,
    LOAD: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Call LOAD for each work tile of this CTA. It takes and returns its pipeline's state: a stage and a phase."""
    lane = ptx.lane()
    warp_costs = gl.where(lane < records.WARPS, memory.load_integer(smem + records.WARP_COSTS + 4 * lane), 0)
    total = lanes.reduce_sum(warp_costs)
    partition_cost = (total + schedule.partitions - 1) // schedule.partitions
    begin = gl.program_id(0) // schedule.ctas_per_partition * partition_cost
    end = gl.minimum(begin + partition_cost, total)
    # The warps' sums let the search skip most of the groups before this partition.
    is_before = lanes.inclusive_scan(warp_costs) <= begin
    scanned_cost = lanes.reduce_sum(gl.where(is_before, warp_costs, 0))
    first_group = lanes.first_lane(lanes.ballot(~is_before)) * _groups_per_warp(ranges)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    while (begin < end) & (first_group < ranges.groups):
        span_starts, span_ends = group_span(ranges, first_group + lane)
        cost_ends = scanned_cost + lanes.inclusive_scan(span_cost(span_starts, span_ends, TILE.block_keys))
        scanned_cost = lanes.shuffle(cost_ends, 31)
        while begin < gl.minimum(end, scanned_cost):
            group_lane = lanes.first_lane(lanes.ballot(cost_ends > begin))
            span = (lanes.shuffle(span_starts, group_lane), lanes.shuffle(span_ends, group_lane))
            cost_end = lanes.shuffle(cost_ends, group_lane)
            first_key, end_key = keys_in_partition(*span, cost_end, begin, end, TILE.block_keys)
            rank = gl.program_id(0) % schedule.ctas_per_partition
            query_tiles = gl.where(first_key < end_key, schedule.query_tiles, 0)
            for query_tile in range(rank, query_tiles, schedule.ctas_per_partition):
                work = WorkTile(first_group + group_lane, query_tile * TILE.block_queries, first_key, end_key)
                stage, phase = LOAD(source, table, ranges, work, smem, stage, phase, TILE)
            begin = cost_end
        first_group += 32
    return stage, phase
