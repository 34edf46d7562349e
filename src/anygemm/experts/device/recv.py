"""Index the tokens in a receive buffer, in a kernel. See `records.RecvTokens`."""

import triton
import triton.language as tl

from anygemm.experts.records import RecvTokens


@triton.jit
def recv_token_count(recv: RecvTokens) -> tl.tensor:
    """The number of tokens in the chunk."""
    total = _clamped_count(recv, 0)
    for rank in range(1, recv.ranks):
        total += _clamped_count(recv, rank)
    return tl.minimum(tl.maximum(total - recv.chunk_start, 0), recv.chunk_size)


@triton.jit
def recv_row(recv: RecvTokens, token: tl.tensor) -> tl.tensor:
    """The buffer's row for a token of the chunk: its number, plus the unused rows of all earlier ranks."""
    row = recv.chunk_start + token
    for rank in range(recv.ranks - 1):
        count = _clamped_count(recv, rank)
        row += tl.where(row >= rank * recv.capacity + count, recv.capacity - count, 0)
    return row


@triton.jit
def _clamped_count(recv: RecvTokens, rank: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(recv.counts + rank), 0), recv.capacity)
