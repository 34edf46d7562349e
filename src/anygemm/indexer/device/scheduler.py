"""The arithmetic of the tile scheduler, for Triton and Gluon kernels alike.

Work is balanced as in stream-K. A group's *span* is the interval of keys that any of its rows scores, and its *cost*
is the number of key tiles in that span. The groups' costs are laid end to end, and each partition takes an equal
interval of the total. No reduction follows, as each key tile has its own columns of the result.

Every CTA computes this for itself from the ranges. So no launch has to come first, and time follows the lengths.
"""

import triton
import triton.language as tl

from anygemm.indexer.device.ranges import row_range
from anygemm.indexer.records import Ranges

_QUERY_LOAD_COST = tl.constexpr(1)  # Loading a group's queries takes as long as this many key tiles.
_SPAN_ALIGNMENT = tl.constexpr(16)  # A span starts on a multiple of this many keys, so that stores fill whole sectors.


@triton.jit
def group_span(ranges: Ranges, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The span's first key, and the one after its last."""
    span_start, span_end = group * 0 + ranges.max_end, group * 0
    for row in range(ranges.rows_per_group):
        start, end = row_range(ranges, group, row)
        span_start = tl.where(start < end, tl.minimum(span_start, start), span_start)
        span_end = tl.where(start < end, tl.maximum(span_end, end), span_end)
    return tl.minimum(span_start, span_end) & -_SPAN_ALIGNMENT, span_end


@triton.jit
def span_cost(span_start: tl.tensor, span_end: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    return tl.where(span_end > span_start, (span_end - span_start + BLOCK_KEYS - 1) // BLOCK_KEYS + _QUERY_LOAD_COST, 0)


@triton.jit
def keys_in_partition(
    span_start: tl.tensor,
    span_end: tl.tensor,
    cost_end: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The part of a group's span that lies in the interval [begin, end) of the total cost. It may be empty.

    `cost_end` is the cumulative cost up to and including this group.
    """
    tiles = (span_end - span_start + BLOCK_KEYS - 1) // BLOCK_KEYS
    first_tile, end_tile = tl.maximum(tiles - (cost_end - begin), 0), tiles - tl.maximum(cost_end - end, 0)
    return span_start + first_tile * BLOCK_KEYS, tl.minimum(span_start + end_tile * BLOCK_KEYS, span_end)
