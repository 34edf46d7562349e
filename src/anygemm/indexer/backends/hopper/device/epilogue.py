"""From an MMA's accumulators to logits in global memory, and the -inf around them. Every value is one thread's.

In wgmma's accumulator layout, a quad of four lanes holds two keys, and each lane has a quarter of every query's
heads. A query's heads are summed in the same order whatever the tile, so its bits do not depend on the batch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.device.ranges import chunk_to_fill
from anygemm.indexer.records import Fill, Ranges
from anygemm.primitives import lanes, memory, ptx
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


class OutputRow(NamedTuple):
    """A row of the result, and the range of keys that may be stored in it."""

    pointer: Any  # To the logit of key `start`.
    start: Any
    length: Any


@gluon.jit
def output_rows(
    out: Matrices, header: gl.tensor, first_query: gl.tensor, COMPRESSED: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """For each pair of the warpgroup's queries, the `OutputRow` of the one that `sum_query_pair` gives this thread."""
    QUERIES: gl.constexpr = TILE.warpgroup_queries
    rows = ()
    for pair in gl.static_range(0, QUERIES, 2):
        wanted = pair + (ptx.lane() >> 1 & 1)
        query = first_query + gl.minimum(wanted, QUERIES - 1)
        start = memory.load_integer(header + records.ROW_RANGES + 8 * query)
        length = gl.where(wanted < QUERIES, memory.load_integer(header + records.ROW_RANGES + 8 * query + 4), 0)
        row = memory.load_integer(header + records.FIRST_ROW) + query
        rows += ((address(out, 0, row, 0 if COMPRESSED else start), start, length),)
    return rows


@gluon.jit
def sum_query_pair(scores: gl.tuple, weights: gl.tuple, QUERY: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Sum the heads of QUERY and the next. Each lane of a quad gets one of the four sums: bit 0 of its number picks
    the key, and bit 1 the query."""
    first = _sum_query(scores, weights, QUERY, TILE)
    if QUERY + 1 < TILE.warpgroup_queries:
        total = _reduce_scatter(first, _sum_query(scores, weights, QUERY + 1, TILE), 2)
    else:
        total = first + lanes.shuffle_xor(first, 2)
    return total


@gluon.jit
def _sum_query(scores: gl.tuple, weights: gl.tuple, QUERY: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """For one of the quad's keys, the weighted sum over the heads that this lane and its neighbour hold."""
    THREAD_HEADS: gl.constexpr = TILE.heads // 4
    upper_key, lower_key = gl.to_tensor(0.0), gl.to_tensor(0.0)
    for head in gl.static_range(QUERY * THREAD_HEADS, (QUERY + 1) * THREAD_HEADS):
        upper_key = gl.fma(_twice_relu(scores[head // 2 * 4 + head % 2]), weights[head], upper_key)
        lower_key = gl.fma(_twice_relu(scores[head // 2 * 4 + head % 2 + 2]), weights[head], lower_key)
    return _reduce_scatter(upper_key, lower_key, 1)


@gluon.jit
def _twice_relu(score: gl.tensor) -> gl.tensor:
    """An addition has twice the throughput of a maximum. The producer halves the weights to make up for it."""
    return score + gl.abs(score)


@gluon.jit
def _reduce_scatter(first: gl.tensor, second: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Between two lanes whose numbers differ in BIT: the lower gets the sum of `first`, the higher that of `second`."""
    keeps_second = (ptx.lane() & BIT) != 0
    return gl.where(keeps_second, second, first) + lanes.shuffle_xor(gl.where(keeps_second, first, second), BIT)


@gluon.jit
def store_logit(out: Matrices, row: OutputRow, key: gl.tensor, logit: gl.tensor) -> None:
    offset = (key - row.start).to(gl.uint32)  # Unsigned, so one comparison also rejects a key before the start.
    memory.store_global(row.pointer + offset.to(gl.int64) * out.column_stride, logit, offset < row.length.to(gl.uint32))


@gluon.jit
def fill_outside_ranges(out: Matrices, ranges: Ranges, fill: Fill, warp: gl.tensor, COMPRESSED: gl.constexpr) -> None:
    workers = gl.num_programs(0) * records.FILL_WARPS
    for chunk in range(gl.program_id(0) * records.FILL_WARPS + warp, ranges.rows * fill.chunks_per_row, workers):
        row, left, live_start, live_end, right = chunk_to_fill(ranges, fill, chunk, COMPRESSED)
        _fill_columns(out, row, left, live_start)
        _fill_columns(out, row, live_end, right)


@gluon.jit
def _fill_columns(out: Matrices, row: gl.tensor, first: gl.tensor, end: gl.tensor) -> None:
    columns = OutputRow(address(out, 0, row, first), first, end - first)
    for column in range(first & -32, end, 128):
        for word in gl.static_range(0, 128, 32):
            store_logit(out, columns, column + word + ptx.lane(), float("-inf"))
