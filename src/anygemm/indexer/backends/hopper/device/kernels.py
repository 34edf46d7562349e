"""The Hopper kernel for logits: the warps' roles, and how a block finds its share of the keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.device import loaders
from anygemm.indexer.backends.hopper.device.consumer import consume, fill
from anygemm.indexer.backends.hopper.records import KeySource, QuerySource
from anygemm.indexer.device.ranges import segment_span, share_of_span, span_cost
from anygemm.indexer.records import Filling, PageTable, Ranges, Run, Teams
from anygemm.primitives import lanes, sm90
from anygemm.runtime.kernels import Matrices


@gluon.jit
def hopper_logits(
    queries: QuerySource,
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    teams: Teams,
    out: Matrices,
    filling: Filling,
    COMPRESSED: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    base, warp = sm90.smem_base(), sm90.warp()
    role = warp - records.WARPS
    _init_barriers(base, warp, TILE)
    if role == 0:
        sm90.prefetch_tensor_map(keys.map)
        sm90.prefetch_tensor_map(queries.map)
    sm90.wait_for_previous_grid()
    _measure_segments(ranges, base, warp, TILE)
    sm90.sync_block()
    if role < 0:
        sm90.set_registers(records.CONSUMER_REGISTERS, True)
        consume(out, base, warp, COMPRESSED, TILE)
    else:
        sm90.set_registers(records.LOADER_REGISTERS, False)
        if role == 0:
            _walk(keys, table, ranges, teams, base, loaders.load_keys, TILE)
            sm90.cp_async_wait_all()
        elif role == 1:
            slot, phase = _walk(queries, None, ranges, teams, base, loaders.load_queries, TILE)
            loaders.end_runs(base, slot, phase, TILE)
        elif filling is not None:
            fill(out, ranges, filling, role - (records.LOADER_WARPS - records.FILLING_WARPS), COMPRESSED)


@gluon.jit
def _init_barriers(base: gl.tensor, warp: gl.tensor, TILE: gl.constexpr) -> None:
    """The first four warps take a quarter each."""
    STAGES: gl.constexpr = TILE.stages
    if warp < 4:
        for stage in gl.static_range(0, STAGES, 4):
            sm90.init_barrier(base + records.STAGE_FULL + 8 * (stage + warp), 1 + 32)
            sm90.init_barrier(base + records.STAGE_EMPTY + 8 * (stage + warp), records.WARPS)
        sm90.init_barrier(base + records.SLOT_FULL + 8 * warp, 2)
        sm90.init_barrier(base + records.SLOT_EMPTY + 8 * warp, records.WARPS)
        sm90.fence_barrier_init()


@gluon.jit
def _segments_per_warp(ranges: Ranges) -> gl.tensor:
    THREADS: gl.constexpr = 32 * (records.WARPS + records.LOADER_WARPS)
    return (ranges.segments + THREADS - 1) // THREADS * 32


@gluon.jit
def _measure_segments(ranges: Ranges, base: gl.tensor, warp: gl.tensor, TILE: gl.constexpr) -> None:
    """Every warp of every block sums the costs of a run of segments, so no launch has to come before this one."""
    each, cost = _segments_per_warp(ranges), gl.to_tensor(0)
    for start in range(warp * each, gl.minimum((warp + 1) * each, ranges.segments), 32):
        cost += span_cost(*segment_span(ranges, start + sm90.lane()), TILE.keys)
    sm90.store_integer(base + records.WARP_COSTS + 4 * warp, lanes.reduce_sum(cost))


@gluon.jit
def _walk(
    source: gl.tuple,
    table: PageTable,
    ranges: Ranges,
    teams: Teams,
    base: gl.tensor,
    LOAD: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Call LOAD for each of this block's runs. It takes and returns its place in its ring: an index and a phase."""
    lane = sm90.lane()
    costs = gl.where(
        lane < records.WARPS + records.LOADER_WARPS, sm90.load_integer(base + records.WARP_COSTS + 4 * lane), 0
    )
    total = lanes.reduce_sum(costs)
    share = (total + teams.count - 1) // teams.count
    begin = gl.program_id(0) // teams.members * share
    end = gl.minimum(begin + share, total)
    is_before = lanes.inclusive_scan(costs) <= begin
    passed = lanes.reduce_sum(gl.where(is_before, costs, 0))
    start = lanes.first_lane(lanes.ballot(~is_before)) * _segments_per_warp(ranges)
    index, phase = gl.to_tensor(0), gl.to_tensor(1)
    while (begin < end) & (start < ranges.segments):
        firsts, reaches = segment_span(ranges, start + lane)
        cost_ends = passed + lanes.inclusive_scan(span_cost(firsts, reaches, TILE.keys))
        passed = lanes.shuffle(cost_ends, 31)
        while begin < gl.minimum(end, passed):
            owner = lanes.first_lane(lanes.ballot(cost_ends > begin))
            span, cost_end = (
                (lanes.shuffle(firsts, owner), lanes.shuffle(reaches, owner)),
                lanes.shuffle(cost_ends, owner),
            )
            first, last = share_of_span(*span, cost_end, begin, end, TILE.keys)
            for part in range(gl.program_id(0) % teams.members, gl.where(first < last, teams.parts, 0), teams.members):
                run = Run(start + owner, part * TILE.rows, first, last)
                index, phase = LOAD(source, table, ranges, run, base, index, phase, TILE)
            begin = cost_end
        start += 32
    return index, phase
