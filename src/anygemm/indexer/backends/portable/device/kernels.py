"""The persistent kernel for logits. Each CTA runs the tile scheduler for itself, and waits for no other."""

import triton
import triton.language as tl

from anygemm.indexer.backends.portable.device.mainloop import score_work_tile
from anygemm.indexer.backends.portable.records import KeySource
from anygemm.indexer.device.ranges import chunk_to_fill
from anygemm.indexer.device.scheduler import group_span, keys_in_partition, span_cost
from anygemm.indexer.records import Fill, PageTable, Ranges, Schedule, WorkTile
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_SCANNED_GROUPS = tl.constexpr(256)  # The scheduler computes the costs of this many groups at a time.
_FILL_COLUMNS = tl.constexpr(1024)


@triton.jit
def portable_logits(
    q: Matrices,
    q_scales: Matrices,
    weights: Matrices,
    heads: tl.tensor,
    keys: KeySource,
    table: PageTable,
    ranges: Ranges,
    schedule: Schedule,
    out: Matrices,
    fill: Fill,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    if fill is not None:
        for chunk in range(tl.program_id(0), ranges.rows * fill.chunks_per_row, tl.num_programs(0)):
            row, left, live_start, live_end, right = chunk_to_fill(ranges, fill, chunk, MODE.compressed)
            _fill_columns(out, row, left, live_start)
            _fill_columns(out, row, live_end, right)

    costs = tl.zeros((_SCANNED_GROUPS,), tl.int32)
    for first_group in range(0, ranges.groups, _SCANNED_GROUPS):
        costs += _group_costs(ranges, first_group, TILE)
    total = tl.sum(costs)
    partition_cost = tl.cdiv(total, schedule.partitions)
    begin = tl.program_id(0) // schedule.ctas_per_partition * partition_cost
    end = tl.minimum(begin + partition_cost, total)
    first_group, scanned_cost = total * 0, total * 0
    while (begin < end) & (first_group < ranges.groups):
        if ranges.groups > _SCANNED_GROUPS:  # Otherwise the loop above has left each group's own cost.
            costs = _group_costs(ranges, first_group, TILE)
        cost_ends = scanned_cost + tl.cumsum(costs, 0)
        scanned_cost = tl.max(cost_ends)
        while begin < tl.minimum(end, scanned_cost):
            group = first_group + tl.sum((cost_ends <= begin).to(tl.int32))
            span_start, span_end = group_span(ranges, group)
            cost_end = tl.min(tl.where(cost_ends > begin, cost_ends, scanned_cost))
            first_key, end_key = keys_in_partition(span_start, span_end, cost_end, begin, end, TILE.block_keys)
            rank = tl.program_id(0) % schedule.ctas_per_partition
            query_tiles = tl.where(first_key < end_key, schedule.query_tiles, 0)
            for query_tile in range(rank, query_tiles, schedule.ctas_per_partition):
                work = WorkTile(group, query_tile * TILE.block_queries, first_key, end_key)
                score_work_tile(q, q_scales, weights, heads, keys, table, ranges, work, out, TILE, MODE, ARCH)
            begin = cost_end
        first_group += _SCANNED_GROUPS


@triton.jit
def _group_costs(ranges: Ranges, first_group: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    span_start, span_end = group_span(ranges, first_group + tl.arange(0, _SCANNED_GROUPS))
    return span_cost(span_start, span_end, TILE.block_keys)


@triton.jit
def _fill_columns(out: Matrices, row: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    for left in range(first & -32, end, _FILL_COLUMNS):
        column = left + tl.arange(0, _FILL_COLUMNS)
        tl.store(
            address(out, 0, row, column),
            tl.full(column.shape, float("-inf"), tl.float32),
            (column >= first) & (column < end),
        )
