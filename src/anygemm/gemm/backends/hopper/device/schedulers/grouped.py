"""The grouped tile scheduler. CTAs take the live tiles round-robin, so dead rows cost no tile.

Each CTA's scheduler warp counts the tiles for itself, with one segment of the layout in each lane. No kernel has to run
before this one, and there is no table of tiles in memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device.loads import early
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import tile_queue
from anygemm.gemm.backends.hopper.spec import schedule as schedule_spec
from anygemm.gemm.device.segments import entry, read_segment
from anygemm.gemm.layout import Layout
from anygemm.primitives import lanes, memory, ptx
from anygemm.primitives.tile_order import banded

PREFETCHED_SEGMENTS = gl.constexpr(1024)


@gluon.jit
def get_tile(
    layout: Layout, mainloop: MainloopArgs, smem: SmemArgs, iteration: gl.tensor, SPEC: gl.constexpr
) -> WorkTile:
    expert, token, feature, token_end, padded_end, mma_end, multicast = tile_queue.read_fields(smem, iteration, 7)
    features, zero = layout.columns, gl.to_tensor(0)
    if SPEC.tile.swap_ab:
        bounds, mma_end = (feature, token, features, token_end), features
    else:
        bounds = token, feature, token_end, features
    return WorkTile(
        *bounds,
        padded_end,
        expert,
        mma_end,
        multicast if SPEC.schedule.can_multicast else mainloop.multicast,
        mainloop.k,
        zero,
        zero,
    )


@gluon.jit
def fill_queue(
    a: OperandArgs, b: OperandArgs, layout: Layout, mainloop: MainloopArgs, smem: SmemArgs, SPEC: gl.constexpr
) -> None:
    """The host forms clusters only where every expert has an even number of tiles, so both CTAs get equally many."""
    KIND: gl.constexpr = SPEC.grouping.m_layout
    TOKENS: gl.constexpr = SPEC.tile.tokens
    GRAIN: gl.constexpr = 16 if SPEC.operands.weights.is_weight_only else 64 if SPEC.tile.stacked else 0
    BAND: gl.constexpr = schedule_spec.BAND_ROWS // TOKENS
    index, iteration = gl.program_id(0), gl.to_tensor(0)  # `index` counts from the first tile of the 32 segments.
    early.wait_for_weights(mainloop)
    if layout.entries is not None:
        _prefetch_layout(layout, KIND)
    for start in range(0, layout.segments, 32):
        experts, firsts, ends, padded_ends = read_segment(layout, start + ptx.lane(), KIND)
        if KIND == "row_experts":
            padded_ends = _merge_segments(layout, experts, firsts, padded_ends)
        counts = (padded_ends - firsts + TOKENS - 1) // TOKENS * layout.across
        tiles = lanes.reduce_sum(counts)
        while index < tiles:
            # Find the lane whose segment holds the tile, and the tile's position in that segment.
            tile_ends = lanes.inclusive_scan(counts)
            owner = lanes.first_lane(lanes.ballot(tile_ends > index))
            first, padded_end = lanes.shuffle(firsts, owner), lanes.shuffle(padded_ends, owner)
            within = index - lanes.shuffle(tile_ends - counts, owner)
            m_tiles = (padded_end - first + TOKENS - 1) // TOKENS
            m_tile, n_tile, multicast = gl.to_tensor(0), within, gl.to_tensor(1)
            if m_tiles > 1:  # Otherwise the divisions would only delay the first load.
                m_tile, n_tile = banded(within, m_tiles, layout.across, BAND)
                if mainloop.multicast > 1:  # The cluster's other CTA has tile `within ^ 1`.
                    multicast += banded(within ^ 1, m_tiles, layout.across, BAND)[1] == n_tile

            # Stacked and weight-only tiles share a segment's rows evenly, in whole MMAs.
            step = ((padded_end - first + m_tiles - 1) // m_tiles + (GRAIN - 1)) & -GRAIN if GRAIN else TOKENS
            row = first + m_tile * step
            padded_end = gl.minimum(padded_end, row + step)
            if KIND == "row_experts":
                row_end = _live_end(layout, row, padded_end, TOKENS)
            else:
                row_end = gl.minimum(lanes.shuffle(ends, owner), padded_end)
            # A tile that skips MMAs can run ahead of those with the same weights, and not share its loads in L2. A
            # cluster keeps it in step, and skipping then saves power, which bounds large FP8 products.
            may_run_ahead = (m_tiles > 1) & (row_end > row)
            if SPEC.operands.weights.is_scaled:
                may_run_ahead &= mainloop.multicast == 1
            mma_end = row_end if SPEC.tile.stacked else gl.where(may_run_ahead, row + TOKENS, row_end)
            if mainloop.zeroes_padding is not None:
                padded_end = gl.where(mainloop.zeroes_padding != 0, padded_end, row_end)
            column = n_tile * SPEC.features
            fields = lanes.shuffle(experts, owner), row, column, row_end, padded_end, mma_end, multicast
            tile_queue.push(smem, iteration, fields)
            index, iteration = index + gl.num_programs(0), iteration + 1
        index -= tiles
    tile_queue.push(smem, iteration, (-1,))


@gluon.jit
def _prefetch_layout(layout: Layout, KIND: gl.constexpr) -> None:
    """The loop would otherwise wait for memory at every 32 segments."""
    for start in range(32, gl.minimum(layout.segments, PREFETCHED_SEGMENTS), 32):
        index = gl.minimum(start + ptx.lane(), layout.segments - 1)
        if KIND == "row_experts":
            index *= layout.alignment
        memory.prefetch(layout.entries + index.to(gl.int64) * layout.stride)


@gluon.jit
def _merge_segments(layout: Layout, experts: gl.tensor, firsts: gl.tensor, padded_ends: gl.tensor) -> gl.tensor:
    """New ends that give all consecutive M blocks of one expert to the first block's lane, and none to the others.

    Tiles can then span blocks, and are rasterised so that they share weights in L2.
    """
    lane = ptx.lane()
    follows_full_block = entry(layout, gl.maximum(firsts - 1, 0)) >= 0
    continues = (lane > 0) & (padded_ends > firsts) & follows_full_block & (lanes.shuffle(experts, lane - 1) == experts)
    last = lanes.first_lane(lanes.ballot(~continues) & (-2 << lane)) - 1
    return gl.where(continues, firsts, lanes.shuffle(padded_ends, last))


@gluon.jit
def _live_end(layout: Layout, row: gl.tensor, padded_end: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """With "row_experts", the end of the last live row of a tile."""
    end = row
    for offset in gl.static_range(0, ROWS, 32):
        candidate = gl.minimum(row + offset + ptx.lane(), padded_end - 1)
        end = gl.where(entry(layout, candidate) >= 0, candidate + 1, end)
    return lanes.reduce_max(end)
