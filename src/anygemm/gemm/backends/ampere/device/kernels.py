"""The two kernels, which differ in how they find their tiles, and the pipeline that both run for each tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.ampere.arguments import GatingArgs, GroupArgs, Sources, Step, TokenArgs, WeightArgs, WorkTile
from anygemm.gemm.backends.ampere.device import copies, epilogue, mainloop, scales
from anygemm.primitives import lanes, memory, ptx
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.tile_order import banded
from anygemm.runtime.kernels import Matrices

_BAND_TOKENS = gl.constexpr(1024)
_SPAN = gl.constexpr(256)  # Experts in one step of the search for a tile.


@gluon.jit
def ampere_dense_gemm(
    tokens: TokenArgs,
    weights: WeightArgs,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    m: gl.tensor,
    k: gl.tensor,
    split_depth: gl.tensor,
    splits: gl.tensor,
    SPEC: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:
    """Each split of K has its own matrix of `out`."""
    wait_for_previous_grid(ARCH)
    down, across = (m - 1) // SPEC.tokens + 1, (weights.columns - 1) // SPEC.columns + 1
    for index in range(gl.program_id(0), down * across * splits, gl.num_programs(0)):
        split, m_tile, n_tile = gl.to_tensor(0), gl.to_tensor(0), index
        if splits > 1:  # Otherwise the divisions would only delay the first load.
            split, n_tile = index // (down * across), index % (down * across)
        if down > 1:
            m_tile, n_tile = banded(n_tile, down, across, _BAND_TOKENS // SPEC.tokens)
        first, start = m_tile * SPEC.tokens, split * split_depth
        live, end = gl.minimum(m - first, SPEC.tokens), start + gl.minimum(split_depth, k - start)
        tile = WorkTile(gl.to_tensor(0), first, live, n_tile * SPEC.columns, split, start, end)
        _compute_tile(tokens, weights, out, addend, bias, None, tile, SPEC)


@gluon.jit
def ampere_grouped_gemm(
    tokens: TokenArgs,
    weights: WeightArgs,
    out: Matrices,
    gating: GatingArgs,
    groups: GroupArgs,
    k: gl.tensor,
    SPEC: gl.constexpr,
    ARCH: gl.constexpr,
) -> None:
    """Each warp counts the live tiles for itself, so no kernel has to make a table of them."""
    wait_for_previous_grid(ARCH)
    across = (weights.columns - 1) // SPEC.columns + 1
    index, span, zero = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)  # `index` counts from the span's first tile.
    while span < groups.experts:
        tiles, experts, firsts, counts, before = _search_span(groups, span, index, across, SPEC)
        if index < tiles:
            downs = (counts + SPEC.tokens - 1) >> SPEC.token_bits
            within = index - before - (lanes.inclusive_scan(downs) - downs) * across
            owns = (within >= 0) & (within < downs * across)
            # Reductions, as ptxas knows those to be uniform and does not know it of shuffles.
            expert = experts + lanes.reduce_max(gl.where(owns, ptx.lane(), 0))
            first, count = lanes.reduce_max(gl.where(owns, firsts, 0)), lanes.reduce_max(gl.where(owns, counts, 0))
            m_tile, n_tile = zero, lanes.reduce_max(gl.where(owns, within, 0))
            if count > SPEC.tokens:
                down = (count + SPEC.tokens - 1) >> SPEC.token_bits
                m_tile, n_tile = banded(n_tile, down, across, _BAND_TOKENS // SPEC.tokens)
            live = gl.minimum(count - m_tile * SPEC.tokens, SPEC.tokens)
            tile = WorkTile(expert, first + m_tile * SPEC.tokens, live, n_tile * SPEC.columns, zero, zero, k)
            _compute_tile(tokens, weights, out, None, None, gating, tile, SPEC)
            index += gl.num_programs(0)
        if index >= tiles:
            index, span = index - tiles, span + _SPAN


@gluon.jit
def _search_span(
    groups: GroupArgs, span: gl.tensor, index: gl.tensor, across: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """Count a span's tiles, and find the 32 experts among which this tile lies.

    It gives the count, the first of those experts, each one's first row and rows, and the tiles before them.
    """
    own, bounds = span + ptx.lane(), ()
    for offset in gl.static_range(0, _SPAN, 32):  # All loads leave before the first use.
        exists = own < groups.experts - offset
        previous = memory.load_global_index(groups.ends + own + (offset - 1), exists & (own + offset > 0))
        bounds += ((previous, memory.load_global_index(groups.ends + own + offset, exists)),)
    zero = gl.to_tensor(0)
    tiles, experts, firsts, counts, before = zero, zero, zero, zero, zero
    for part in gl.static_range(len(bounds)):
        first = (bounds[part][0] + groups.alignment - 1) & -groups.alignment
        count, reaches = gl.maximum(bounds[part][1] - first, 0), index >= tiles
        experts, before = gl.where(reaches, span + 32 * part, experts), gl.where(reaches, tiles, before)
        firsts, counts = gl.where(reaches, first, firsts), gl.where(reaches, count, counts)
        tiles += lanes.reduce_sum((count + SPEC.tokens - 1) >> SPEC.token_bits) * across
    return tiles, experts, firsts, counts, before


@gluon.jit
def _compute_tile(
    tokens: TokenArgs,
    weights: WeightArgs,
    out: Matrices,
    addend: Matrices,
    bias: Matrices,
    gating: GatingArgs,
    tile: WorkTile,
    SPEC: gl.constexpr,
) -> None:
    HEIGHTS: gl.constexpr = SPEC.heights
    sources = copies.locate(tokens, weights, tile, SPEC)
    for stage in range(SPEC.stages - 1):
        slot, position = stage * SPEC.stage_bytes, tile.k_start + stage * SPEC.depth
        copies.start_if_inside(sources, slot, position, SPEC.tokens, SPEC)
    for level in gl.static_range(HEIGHTS):
        least = 0 if level == HEIGHTS - 1 else SPEC.tokens >> (level + 1)
        if (tile.tokens > least) & (tile.tokens <= SPEC.tokens >> level):
            _sum_products(sources, tile.k_start, SPEC.tokens >> level, SPEC)
    factors = epilogue.load_channel_scales(weights, tile, SPEC)
    ptx.sync_block()  # All sums are in shared memory.
    epilogue.store_tile(out, addend, bias, factors, gating, tile, weights.columns, SPEC)
    ptx.sync_block()  # The next tile's copies overwrite them.


@gluon.jit
def _sum_products(sources: Sources, k_start: gl.tensor, HEIGHT: gl.constexpr, SPEC: gl.constexpr) -> None:
    """Run the pipeline for the tile's first HEIGHT tokens, and leave each warp's sums in shared memory."""
    LAST: gl.constexpr = (SPEC.stages - 1) * SPEC.stage_bytes
    sums, state = mainloop.zeros(HEIGHT, SPEC), scales.initial_state(SPEC)
    full, empty = gl.to_tensor(0), gl.to_tensor(LAST)
    for position in range(k_start, sources.k_end, SPEC.depth):
        memory.cp_async_wait(SPEC.stages - 2)
        ptx.sync_block()  # Every thread's copies to `full` have landed, and its reads of `empty` are done.
        sums, state = mainloop.multiply_stage(
            sums, state, Step(memory.smem_base() + full, empty, position), sources, SPEC
        )
        full, empty = gl.where(full == LAST, 0, full + SPEC.stage_bytes), full
    memory.cp_async_wait(0)
    ptx.sync_block()  # The stages are free.
    epilogue.share_sums(sums, scales.final_factors(state, SPEC), SPEC)
