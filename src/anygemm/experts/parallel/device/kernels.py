"""Plain Triton kernels that write into the symmetric memory of other ranks.

A matrix in that memory is addressed as a batch, whose index is a rank's entry in `peers.offsets`.
"""

import triton
import triton.language as tl

from anygemm.experts.backends.portable.device.permutation import add_biases, weighted_sum
from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.experts.device.recv import recv_row, recv_token_count
from anygemm.experts.parallel.launch import Peers
from anygemm.experts.records import RecvTokens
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
    recv_data: Matrices,
    recv_scales: Matrices,
    recv_ids: Matrices,
    recv_weights: Matrices,
    recv_counts: Matrices,
    peers: Peers,
    sum_rows: tl.tensor,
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
    """The dispatch. A token's data goes only to the ranks of its experts. Its ids go to all, as -1 if not theirs.

    `sum_rows` gets the row in which each rank's partial sum will come back, or -1.
    """
    wait_for_previous_grid(ARCH)
    column_tiles, slot = tl.cdiv(columns, COLUMNS), tl.arange(0, SLOTS)
    for tile in range(tl.program_id(0), tokens * column_tiles, tl.num_programs(0)):
        token, column_tile = tile // column_tiles, tile % column_tiles
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        block = column_tile * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
        copies_slot = slot < tl.where(column_tile == 0, top_k, 0)
        token_ids = tl.load(address(ids, 0, token, slot), slot < top_k, other=-1)
        token_weights = tl.load(address(weights, 0, token, slot), copies_slot, other=0.0)
        values = tl.load(address(x, 0, token, column), column < columns, other=0)
        if x_scales is not None:
            scale = tl.load(address(x_scales, 0, token >> token_shift, block >> block_shift), block * BLOCK < columns)
        elif recv_scales is not None:
            values, scale = quantize_tile(values.to(tl.float32), floor, 1, BLOCK, False, ARCH)
        row = peers.rank * peers.capacity + token
        for step in range(peers.rank, peers.rank + peers.ranks):  # Staggered, so that the ranks use different links.
            rank = step - tl.where(step < peers.ranks, 0, peers.ranks)
            peer = tl.load(peers.offsets + rank)
            is_on_rank = (token_ids >= rank * local_experts) & (token_ids < (rank + 1) * local_experts)
            local_ids = tl.where(is_on_rank, token_ids - rank * local_experts, -1).to(tl.int32)
            is_needed = tl.max(local_ids) >= 0
            width = tl.where(is_needed, columns, 0)
            tl.store(address(recv_data, peer, row, column), values, column < width)
            if recv_scales is not None:
                tl.store(address(recv_scales, peer, row, block), scale, block * BLOCK < width)
            tl.store(address(recv_ids, peer, row, slot), local_ids, copies_slot)
            tl.store(address(recv_weights, peer, row, slot), token_weights.to(tl.float32), copies_slot & is_on_rank)
            sum_row = tl.where(is_needed, rank * peers.capacity + token, -1)
            tl.store(sum_rows + token * peers.ranks + rank, sum_row, column_tile == 0)
    if tl.program_id(0) == 0:
        for other in range(peers.ranks):
            tl.store(address(recv_counts, tl.load(peers.offsets + other), 0, peers.rank), tokens)


@triton.jit
def return_sums(
    y: Matrices,
    slot_rows: Matrices,
    weights: Matrices,
    bias: Matrices,
    routing: RoutingParams,
    partial_sums: Matrices,
    recv: RecvTokens,
    peers: Peers,
    rows: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The combine: write each received token's weighted sum to its source rank. CTAs share the live tiles evenly."""
    wait_for_previous_grid(ARCH)
    column_tiles = tl.cdiv(columns, COLUMNS)
    tiles = recv_token_count(recv) * column_tiles
    tiles_per_cta = tl.cdiv(tiles, tl.num_programs(0))
    start = tl.program_id(0) * tiles_per_cta
    for tile in range(start, tl.minimum(start + tiles_per_cta, tiles)):
        token, column = tile // column_tiles, tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        row = recv_row(recv, token)
        source_rank = row // peers.capacity
        peer = tl.load(peers.offsets + source_rank)
        total, live_slots = weighted_sum(
            y, slot_rows, weights, token, row, column, rows, top_k, columns, SLOTS, COLUMNS
        )
        if bias is not None:
            total = add_biases(total, bias, routing, weights, row, column, columns)
        destination = address(partial_sums, peer, row + (peers.rank - source_rank) * peers.capacity, column)
        tl.store(destination, total, column < tl.where(live_slots > 0, columns, 0))
