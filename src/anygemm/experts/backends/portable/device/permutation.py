"""Plain Triton kernels that pass once over the rows around the experts' GEMMs."""

import triton
import triton.language as tl

from anygemm.experts.device.arrivals import arrival_row, arrived_tokens
from anygemm.experts.records import Arrivals, Labels
from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def spread_tokens(
    x: Matrices,
    x_scales: Matrices,
    data: Matrices,
    scales: Matrices,
    labels: Labels,
    arrivals: Arrivals,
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
    LABELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Copy each token to its rows, quantised if only those have scales. The first tiles label the rows instead."""
    wait_for_previous_grid(ARCH)
    across = tl.cdiv(columns, COLUMNS)
    if arrivals is not None:
        tiles = label_tiles + arrived_tokens(arrivals) * across
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if tile < label_tiles:
            if labels is not None:
                _label_rows(labels, tile * LABELS + tl.arange(0, LABELS))
        else:
            token, part = (tile - label_tiles) // across, (tile - label_tiles) % across
            column = part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            block = part * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
            own_rows, slot = slot_rows + token * top_k, tl.arange(0, SLOTS)[:, None]
            rows = tl.load(own_rows + slot, slot < top_k, other=-1)
            if arrivals is not None:
                token = arrival_row(arrivals, token)
            values = tl.load(address(x, 0, token, column), column < columns, other=0)
            if scales is None:
                codes = values
            elif x_scales is None:
                codes, scale = quantize_tile(values.to(tl.float32), floor, 1, BLOCK, False, ARCH)
            else:
                codes = values
                scale = tl.load(address(x_scales, 0, token >> token_shift, block), block < scale_columns)
            for following in range(SLOTS, top_k + SLOTS, SLOTS):
                tl.store(address(data, 0, rows, column), codes, (rows >= 0) & (column < columns))
                if scales is not None:
                    tl.store(address(scales, 0, rows, block), scale, (rows >= 0) & (block < scale_columns))
                rows = tl.load(own_rows + following + slot, following + slot < top_k, other=-1)


@triton.jit
def sum_slots(
    y: Matrices,
    slot_rows: Matrices,
    weights: Matrices,
    addend: Matrices,
    out: Matrices,
    scale: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    span: tl.tensor,
    tiles: tl.tensor,
    columns: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is a run of one token's columns. A block takes `span` tiles in a row, and finds their slots in cache."""
    wait_for_previous_grid(ARCH)
    across = tl.cdiv(columns, COLUMNS)
    for start in range(tl.program_id(0) * span, tiles, tl.num_programs(0) * span):
        for tile in range(start, tl.minimum(start + span, tiles)):
            token, column = tile // across, tile % across * COLUMNS + tl.arange(0, COLUMNS)
            total, _ = weighted_sum(y, slot_rows, weights, token, token, column, rows, top_k, columns, SLOTS, COLUMNS)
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
    """A token's sum in slot order, and its live slots. With no `weights`, each slot counts once."""
    total, live = tl.zeros((COLUMNS,), tl.float32), tl.zeros((), tl.int32)
    for first in range(0, top_k, SLOTS):
        own_rows = address(slot_rows, 0, token, first)
        if weights is not None:
            own_weights = address(weights, 0, weights_row, first)
        found, terms, factors = (), (), ()
        for slot in tl.static_range(SLOTS):
            found += (tl.load(own_rows + slot * slot_rows.column_stride, slot < top_k - first, other=-1),)
        for slot in tl.static_range(SLOTS):  # All of these loads start before the first is added.
            row = tl.cast(found[slot], tl.uint32)  # A negative row becomes too large.
            is_live = row < tl.cast(rows, tl.uint32)
            live += is_live.to(tl.int32)
            terms += (tl.load(address(y, 0, row, column), column < tl.where(is_live, columns, 0), other=0.0),)
            if weights is not None:
                factors += (tl.load(own_weights + slot * weights.column_stride, is_live, other=0.0),)
        for slot in tl.static_range(SLOTS):
            if weights is None:
                total += terms[slot].to(tl.float32)
            else:
                total += terms[slot].to(tl.float32) * factors[slot].to(tl.float32)
    return total, live


@triton.jit
def _label_rows(labels: Labels, row: tl.tensor) -> None:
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
