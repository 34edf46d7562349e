"""The indexer's logits in plain Triton. Each block finds its share of the keys for itself, and waits for no other."""

import triton
import triton.language as tl

from anygemm.indexer.backends.portable.device.loops import score_run
from anygemm.indexer.backends.portable.records import KeySource
from anygemm.indexer.device.ranges import piece_to_fill, segment_span, share_of_span, span_cost
from anygemm.indexer.records import Filling, PageTable, Ranges, Run, Teams
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_SEGMENTS = tl.constexpr(256)  # That a block looks at together.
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
    teams: Teams,
    out: Matrices,
    filling: Filling,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    if filling is not None:
        for index in range(tl.program_id(0), ranges.rows * filling.pieces, tl.num_programs(0)):
            row, left, live_start, live_end, right = piece_to_fill(ranges, filling, index, MODE.compressed)
            _fill_columns(out, row, left, live_start)
            _fill_columns(out, row, live_end, right)

    costs = tl.zeros((_SEGMENTS,), tl.int32)
    for start in range(0, ranges.segments, _SEGMENTS):
        costs += _costs(ranges, start, TILE)
    total = tl.sum(costs)
    share = tl.cdiv(total, teams.count)
    begin = tl.program_id(0) // teams.members * share
    end = tl.minimum(begin + share, total)
    start, passed = total * 0, total * 0
    while (begin < end) & (start < ranges.segments):
        if ranges.segments > _SEGMENTS:
            costs = _costs(ranges, start, TILE)
        cost_ends = passed + tl.cumsum(costs, 0)
        passed = tl.max(cost_ends)
        while begin < tl.minimum(end, passed):
            segment = start + tl.sum((cost_ends <= begin).to(tl.int32))
            span_first, reach = segment_span(ranges, segment)
            cost_end = tl.min(tl.where(cost_ends > begin, cost_ends, passed))
            first, last = share_of_span(span_first, reach, cost_end, begin, end, TILE.keys)
            for part in range(tl.program_id(0) % teams.members, tl.where(first < last, teams.parts, 0), teams.members):
                run = Run(segment, part * TILE.queries, first, last)
                score_run(q, q_scales, weights, heads, keys, table, ranges, run, out, TILE, MODE, ARCH)
            begin = cost_end
        start += _SEGMENTS


@triton.jit
def _costs(ranges: Ranges, start: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    first, reach = segment_span(ranges, start + tl.arange(0, _SEGMENTS))
    return span_cost(first, reach, TILE.keys)


@triton.jit
def _fill_columns(out: Matrices, row: tl.tensor, first: tl.tensor, end: tl.tensor) -> None:
    for left in range(first & -32, end, _FILL_COLUMNS):
        column = left + tl.arange(0, _FILL_COLUMNS)
        tl.store(
            address(out, 0, row, column),
            tl.full(column.shape, float("-inf"), tl.float32),
            (column >= first) & (column < end),
        )
