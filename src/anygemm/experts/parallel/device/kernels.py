"""Plain Triton kernels that write into the symmetric memory of other ranks.

The batch index of a matrix in that memory is the distance to a rank's copy of it, which `peers` lists.
"""

import triton
import triton.language as tl

from anygemm.experts.backends.portable.device.permutation import weighted_sum
from anygemm.experts.device.arrivals import arrival_row, arrived_tokens
from anygemm.experts.records import Arrivals, Peers
from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def send_tokens(
    x: Matrices,
    x_scales: Matrices,
    ids: Matrices,
    weights: Matrices,
    inbox_data: Matrices,
    inbox_scales: Matrices,
    inbox_ids: Matrices,
    inbox_weights: Matrices,
    inbox_counts: Matrices,
    peers: Peers,
    return_rows: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    local_experts: tl.tensor,
    token_shift: tl.tensor,
    block_shift: tl.tensor,
    floor: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A token goes only to the ranks of its experts, and its slots to all. `return_rows` notes where it went."""
    wait_for_previous_grid(ARCH)
    across, slot = tl.cdiv(columns, COLUMNS), tl.arange(0, SLOTS)
    for tile in range(tl.program_id(0), tokens * across, tl.num_programs(0)):
        token, part = tile // across, tile % across
        column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        block = part * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
        is_copied = slot < tl.where(part == 0, top_k, 0)
        chosen = tl.load(address(ids, 0, token, slot), slot < top_k, other=-1)
        factors = tl.load(address(weights, 0, token, slot), is_copied, other=0.0)
        values = tl.load(address(x, 0, token, column), column < columns, other=0)
        if x_scales is not None:
            scale = tl.load(address(x_scales, 0, token >> token_shift, block >> block_shift), block * BLOCK < columns)
        elif inbox_scales is not None:
            values, scale = quantize_tile(values.to(tl.float32), floor, 1, BLOCK, False, ARCH)
        row = peers.rank * peers.capacity + token
        for turn in range(peers.rank, peers.rank + peers.ranks):  # Or all would start with the link to rank 0.
            rank = turn - tl.where(turn < peers.ranks, 0, peers.ranks)
            peer = tl.load(peers.distances + rank)
            is_theirs = (chosen >= rank * local_experts) & (chosen < (rank + 1) * local_experts)
            local = tl.where(is_theirs, chosen - rank * local_experts, -1).to(tl.int32)
            is_needed = tl.max(local) >= 0
            width = tl.where(is_needed, columns, 0)
            tl.store(address(inbox_data, peer, row, column), values, column < width)
            if inbox_scales is not None:
                tl.store(address(inbox_scales, peer, row, block), scale, block * BLOCK < width)
            tl.store(address(inbox_ids, peer, row, slot), local, is_copied)
            tl.store(address(inbox_weights, peer, row, slot), factors.to(tl.float32), is_copied & is_theirs)
            return_row = tl.where(is_needed, rank * peers.capacity + token, -1)
            tl.store(return_rows + token * peers.ranks + rank, return_row, part == 0)
    if tl.program_id(0) == 0:
        for other in range(peers.ranks):
            tl.store(address(inbox_counts, tl.load(peers.distances + other), 0, peers.rank), tokens)


@triton.jit
def return_sums(
    y: Matrices,
    slot_rows: Matrices,
    weights: Matrices,
    returns: Matrices,
    arrivals: Arrivals,
    peers: Peers,
    rows: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Sum each arrived token's rows into its owner's memory. Blocks share the live tiles evenly."""
    wait_for_previous_grid(ARCH)
    across = tl.cdiv(columns, COLUMNS)
    tiles = arrived_tokens(arrivals) * across
    span = tl.cdiv(tiles, tl.num_programs(0))
    start = tl.program_id(0) * span
    for tile in range(start, tl.minimum(start + span, tiles)):
        token, column = tile // across, tile % across * COLUMNS + tl.arange(0, COLUMNS)
        row = arrival_row(arrivals, token)
        owner = row // peers.capacity
        peer = tl.load(peers.distances + owner)
        total, live = weighted_sum(y, slot_rows, weights, token, row, column, rows, top_k, columns, SLOTS, COLUMNS)
        place = address(returns, peer, row + (peers.rank - owner) * peers.capacity, column)
        tl.store(place, total, column < tl.where(live > 0, columns, 0))
