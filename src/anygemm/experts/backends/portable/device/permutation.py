"""The kernels that permute the tokens before the experts' GEMMs, and sum the results after them."""

import triton
import triton.language as tl

from anygemm.experts.backends.portable.device.routing import local_expert
from anygemm.experts.backends.portable.records import LabelParams, RoutingParams
from anygemm.experts.device.recv import recv_row, recv_token_count
from anygemm.experts.records import RecvTokens
from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_BIAS_SLOTS = tl.constexpr(4)  # A token's slots whose biases are in flight together.


@triton.jit
def spread_tokens(
    x: Matrices,
    x_scales: Matrices,
    data: Matrices,
    scales: Matrices,
    labels: LabelParams,
    recv: RecvTokens,
    slot_rows: tl.tensor,
    top_k: tl.tensor,
    token_shift: tl.tensor,
    floor: tl.tensor,
    label_tiles: tl.tensor,
    tiles: tl.tensor,
    columns: tl.tensor,
    scale_columns: tl.tensor,
    BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    LABEL_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Copy each token to the rows of its slots, and quantise it if there are `scales` but no `x_scales`.

    A tile is COLUMNS of one token. The first `label_tiles` write each row's expert instead, which saves a launch.
    """
    wait_for_previous_grid(ARCH)
    column_tiles = tl.cdiv(columns, COLUMNS)
    if recv is not None:
        tiles = label_tiles + recv_token_count(recv) * column_tiles
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if tile < label_tiles:
            if labels is not None:
                _label_rows(labels, tile * LABEL_ROWS + tl.arange(0, LABEL_ROWS))
        else:
            token, column_tile = (tile - label_tiles) // column_tiles, (tile - label_tiles) % column_tiles
            column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            block = column_tile * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
            token_rows, slot = slot_rows + token * top_k, tl.arange(0, SLOTS)[:, None]
            rows = tl.load(token_rows + slot, slot < top_k, other=-1)
            if (top_k > SLOTS) | (tl.max(rows) >= 0):  # Under expert parallelism, many tokens have no row here.
                if recv is not None:
                    token = recv_row(recv, token)
                values = tl.load(address(x, 0, token, column), column < columns, other=0)
                if scales is None:
                    codes = values
                elif x_scales is None:
                    codes, scale = quantize_tile(values.to(tl.float32), floor, 1, BLOCK, False, ARCH)
                else:
                    codes = values
                    scale = tl.load(address(x_scales, 0, token >> token_shift, block), block < scale_columns)
                for next_slot in range(SLOTS, top_k + SLOTS, SLOTS):
                    tl.store(address(data, 0, rows, column), codes, (rows >= 0) & (column < columns))
                    if scales is not None:
                        tl.store(address(scales, 0, rows, block), scale, (rows >= 0) & (block < scale_columns))
                    rows = tl.load(token_rows + next_slot + slot, next_slot + slot < top_k, other=-1)


@triton.jit
def sum_slots(
    y: Matrices,
    slot_rows: Matrices,
    weights: Matrices,
    bias: Matrices,
    routing: RoutingParams,
    addend: Matrices,
    out: Matrices,
    scale: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    tiles_per_cta: tl.tensor,
    tiles: tl.tensor,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is COLUMNS of one token. A CTA takes consecutive tiles, so that the token's slots stay in cache."""
    wait_for_previous_grid(ARCH)
    column_tiles = tl.cdiv(columns, COLUMNS)
    for start in range(tl.program_id(0) * tiles_per_cta, tiles, tl.num_programs(0) * tiles_per_cta):
        for tile in range(start, tl.minimum(start + tiles_per_cta, tiles)):
            token, column = tile // column_tiles, tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
            total, _ = weighted_sum(y, slot_rows, weights, token, token, column, rows, top_k, columns, SLOTS, COLUMNS)
            if bias is not None:
                total = add_biases(total, bias, routing, weights, token, column, columns)
            total *= scale
            if addend is not None:
                total += tl.load(address(addend, 0, token, column), column < columns).to(tl.float32)
            tl.store(address(out, 0, token, column), total, column < columns)


@triton.jit
def weighted_sum(
    y: Matrices,
    slot_rows: Matrices,
    weights: Matrices,
    token: tl.tensor,
    weights_row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token's sum in slot order, and the number of its live slots. With no `weights`, each is 1.

    It takes SLOTS at a time. With one, it skips those that are dead.
    """
    total, live_slots = tl.zeros((COLUMNS,), tl.float32), tl.zeros((), tl.int32)
    for first in range(0, top_k, SLOTS):
        token_rows = address(slot_rows, 0, token, first)
        if weights is not None:
            token_weights = address(weights, 0, weights_row, first)
        found_rows: tl.tuple = ()
        for slot in tl.static_range(SLOTS):
            found_rows += (tl.load(token_rows + slot * slot_rows.column_stride, slot < top_k - first, other=-1),)
        if SLOTS > 1 or tl.cast(found_rows[0], tl.uint32) < tl.cast(rows, tl.uint32):
            terms, factors = (), ()
            for slot in tl.static_range(SLOTS):  # Issue all loads before the first addition.
                row = tl.cast(found_rows[slot], tl.uint32)  # Unsigned, so one comparison rejects negative rows too.
                is_live = row < tl.cast(rows, tl.uint32)
                live_slots += is_live.to(tl.int32)
                terms += (tl.load(address(y, 0, row, column), column < tl.where(is_live, columns, 0), other=0.0),)
                if weights is not None:
                    factors += (tl.load(token_weights + slot * weights.column_stride, is_live, other=0.0),)
            for slot in tl.static_range(SLOTS):
                if weights is None:
                    total += terms[slot].to(tl.float32)
                else:
                    total += terms[slot].to(tl.float32) * factors[slot].to(tl.float32)
    return total, live_slots


@triton.jit
def add_biases(
    total: tl.tensor,
    bias: Matrices,
    routing: RoutingParams,
    weights: Matrices,
    token: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """Add the bias of each live slot's expert, times the slot's weight. `token` is a row of the ids and weights."""
    for first in range(0, routing.top_k, _BIAS_SLOTS):
        experts, terms, factors = (), (), ()
        for slot in tl.static_range(_BIAS_SLOTS):
            choice = tl.cast(first + slot, tl.int32)
            experts += (local_expert(routing, tl.cast(token, tl.int64), choice, choice < routing.top_k),)
        for slot in tl.static_range(_BIAS_SLOTS):
            is_live = experts[slot] >= 0
            width = tl.where(is_live, columns, 0)
            terms += (tl.load(address(bias, 0, experts[slot], column), column < width, other=0.0),)
            factors += (tl.load(address(weights, 0, token, first + slot), is_live, other=0.0),)
        for slot in tl.static_range(_BIAS_SLOTS):
            total += terms[slot].to(tl.float32) * factors[slot].to(tl.float32)
    return total


@triton.jit
def _label_rows(labels: LabelParams, row: tl.tensor) -> None:
    """A binary search counts the experts that end at or before each row. The next one owns it, or it is padding."""
    expert, previous_end = tl.zeros_like(row), tl.zeros_like(row)
    step = tl.cast(labels.first_step, tl.int32)
    while step > 0:
        exists = expert + step <= labels.experts
        end = tl.load(labels.ends + expert + step - 1, exists, other=0)
        is_past = exists & (end <= row)
        expert, previous_end = tl.where(is_past, expert + step, expert), tl.where(is_past, end, previous_end)
        step = step // 2
    is_live = (expert < labels.experts) & (row // labels.alignment * labels.alignment >= previous_end)
    tl.store(labels.row_experts + row, tl.where(is_live, expert, -1), row < labels.rows)
