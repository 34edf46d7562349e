"""The grouped scheduler: a spare warp reads the layout, and queues this block's tiles for the other warps.

Blocks take the live tiles in turn. Each counts them for itself, 32 segments at a time, so there is no launch before
this one and no table in memory. A block's n-th tile is its `turn` n, and an expert of -1 ends the queue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    OperandArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import schedule as schedule_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.gemm.device.segments import entry, read_segment
from anygemm.gemm.layout import Layout
from anygemm.primitives import lanes, sm90
from anygemm.primitives.tile_order import banded

SLOTS = gl.constexpr(smem_spec.QUEUE_SLOTS)
# Offsets in a slot.
FULL = gl.constexpr(0)
EMPTY = gl.constexpr(8)
FIELDS = gl.constexpr(16)
PREFETCHED_SEGMENTS = gl.constexpr(1024)


@gluon.jit
def init_barriers(smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> None:
    """The first four warps take a quarter each."""
    for first in gl.static_range(0, SLOTS, 4):
        sm90.init_barrier(_slot(smem, first + warp) + FULL, 1)
        sm90.init_barrier(_slot(smem, first + warp) + EMPTY, SPEC.warps.tile_readers)


@gluon.jit
def has_tile(layout: Layout, smem: SmemArgs, turn: gl.tensor) -> gl.tensor:
    sm90.wait(_slot(smem, turn) + FULL, _phase(turn))
    return read_fields(smem, turn, 1)[0] >= 0


@gluon.jit
def locate(layout: Layout, mainloop: MainloopArgs, smem: SmemArgs, turn: gl.tensor, SPEC: gl.constexpr) -> WorkTile:
    expert, token, feature, token_end, reach, busy_end, sharers = read_fields(smem, turn, 7)
    features, zero = layout.columns, gl.to_tensor(0)
    if SPEC.tile.swap_ab:
        corners, busy_end = (feature, token, features, token_end), features
    else:
        corners = token, feature, token_end, features
    return WorkTile(
        *corners,
        reach,
        expert,
        busy_end,
        sharers if SPEC.schedule.can_multicast else mainloop.multicast,
        mainloop.k,
        zero,
        zero,
    )


@gluon.jit
def release(smem: SmemArgs, turn: gl.tensor) -> None:
    sm90.sync_warp()
    sm90.arrive(_slot(smem, turn) + EMPTY, (sm90.lane() == 0) & (turn >= 0))


@gluon.jit
def fill(
    left: OperandArgs, right: OperandArgs, layout: Layout, mainloop: MainloopArgs, smem: SmemArgs, SPEC: gl.constexpr
) -> None:
    """Blocks are paired only where an expert has an even number of tiles, so both of a pair have each turn."""
    KIND: gl.constexpr = SPEC.grouping.m_layout
    TOKENS: gl.constexpr = SPEC.tile.tokens
    index, turn = gl.program_id(0), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    if layout.entries is not None:
        _prefetch(layout, KIND)
    for start in range(0, layout.segments, 32):
        experts, firsts, ends, reaches = read_segment(layout, start + sm90.lane(), KIND)
        if KIND == "row_experts":
            reaches = _join_blocks(layout, experts, firsts, reaches)
        counts = (reaches - firsts + TOKENS - 1) // TOKENS * layout.across
        tiles = lanes.reduce_sum(counts)
        while index < tiles:
            tile_ends = lanes.inclusive_scan(counts)
            owner = lanes.first_lane(lanes.ballot(tile_ends > index))
            first, reach = lanes.shuffle(firsts, owner), lanes.shuffle(reaches, owner)
            within = index - lanes.shuffle(tile_ends - counts, owner)
            height = (reach - first + TOKENS - 1) // TOKENS
            down, across, sharers = gl.to_tensor(0), within, gl.to_tensor(1)
            if height > 1:  # Else the divisions would only delay the first load.
                down, across = banded(within, height, layout.across, schedule_spec.BAND_ROWS // TOKENS)
                if mainloop.multicast > 1:
                    sharers += banded(within ^ 1, height, layout.across, schedule_spec.BAND_ROWS // TOKENS)[1] == across
            step = ((reach - first + height - 1) // height + 63) & -64 if SPEC.tile.stacked else TOKENS  # Even shares.
            row = first + down * step
            reach = gl.minimum(reach, row + step)
            if KIND == "row_experts":
                row_end = _live_end(layout, row, reach, TOKENS)
            else:
                row_end = gl.minimum(lanes.shuffle(ends, owner), reach)
            # Tiles that share weights must keep pace, or each reads them from DRAM instead of from L2.
            busy_end = row_end if SPEC.tile.stacked else gl.where((height > 1) & (row_end > row), row + TOKENS, row_end)
            column = across * SPEC.features
            push(smem, turn, (lanes.shuffle(experts, owner), row, column, row_end, reach, busy_end, sharers))
            index, turn = index + gl.num_programs(0), turn + 1
        index -= tiles
    push(smem, turn, (-1,))


@gluon.jit
def _prefetch(layout: Layout, KIND: gl.constexpr) -> None:
    """The walk would otherwise wait for memory at each of its steps."""
    for start in range(32, gl.minimum(layout.segments, PREFETCHED_SEGMENTS), 32):
        index = gl.minimum(start + sm90.lane(), layout.segments - 1)
        if KIND == "row_experts":
            index *= layout.alignment
        sm90.prefetch(layout.entries + index.to(gl.int64) * layout.stride)


@gluon.jit
def _join_blocks(layout: Layout, experts: gl.tensor, firsts: gl.tensor, reaches: gl.tensor) -> gl.tensor:
    """Give a run of one expert's full blocks to its first lane, so that tiles span blocks and share weights in L2."""
    lane = sm90.lane()
    follows_full_block = entry(layout, gl.maximum(firsts - 1, 0)) >= 0
    continues = (lane > 0) & (reaches > firsts) & follows_full_block & (lanes.shuffle(experts, lane - 1) == experts)
    last = lanes.first_lane(lanes.ballot(~continues) & (-2 << lane)) - 1
    return gl.where(continues, firsts, lanes.shuffle(reaches, last))


@gluon.jit
def _live_end(layout: Layout, row: gl.tensor, reach: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    end = row
    for offset in gl.static_range(0, ROWS, 32):
        candidate = gl.minimum(row + offset + sm90.lane(), reach - 1)
        end = gl.where(entry(layout, candidate) >= 0, candidate + 1, end)
    return lanes.reduce_max(end)


@gluon.jit
def wait_for_room(smem: SmemArgs, turn: gl.tensor) -> None:
    """Wait until the tile that had this turn's slot has been multiplied."""
    sm90.wait(_slot(smem, turn) + EMPTY, _phase(turn) ^ 1)


@gluon.jit
def push(smem: SmemArgs, turn: gl.tensor, fields: gl.tuple) -> None:
    wait_for_room(smem, turn)
    for field in gl.static_range(len(fields)):
        sm90.store_integer(_slot(smem, turn) + FIELDS + 4 * field, fields[field])
    sm90.sync_warp()
    sm90.arrive(_slot(smem, turn) + FULL, sm90.lane() == 0)


@gluon.jit
def read_fields(smem: SmemArgs, turn: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    fields = ()
    for field in gl.static_range(COUNT):
        fields += (sm90.load_integer(_slot(smem, turn) + FIELDS + 4 * field),)
    return fields


@gluon.jit
def _slot(smem: SmemArgs, turn: gl.tensor) -> gl.tensor:
    return smem.base + smem_spec.QUEUE + (turn & (SLOTS - 1)) * smem_spec.QUEUE_SLOT_BYTES


@gluon.jit
def _phase(turn: gl.tensor) -> gl.tensor:
    return ((turn & SLOTS) != 0).to(gl.int32)
