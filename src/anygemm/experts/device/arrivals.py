"""Walk the tokens that have arrived from several ranks, in a kernel. See `records.Arrivals`."""

import triton
import triton.language as tl

from anygemm.experts.records import Arrivals


@triton.jit
def arrived_tokens(arrivals: Arrivals) -> tl.tensor:
    """How many the chunk has."""
    total = _count(arrivals, 0)
    for rank in range(1, arrivals.ranks):
        total += _count(arrivals, rank)
    return tl.minimum(tl.maximum(total - arrivals.first, 0), arrivals.limit)


@triton.jit
def arrival_row(arrivals: Arrivals, token: tl.tensor) -> tl.tensor:
    """Where a token of the chunk lies: past the unused rows of each rank before its own."""
    row = arrivals.first + token
    for rank in range(arrivals.ranks - 1):
        count = _count(arrivals, rank)
        row += tl.where(row >= rank * arrivals.capacity + count, arrivals.capacity - count, 0)
    return row


@triton.jit
def _count(arrivals: Arrivals, rank: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(arrivals.counts + rank), 0), arrivals.capacity)
