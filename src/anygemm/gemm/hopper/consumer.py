"""The main loop of the multiplying warpgroups.

Tensor cores sum FP8 products with few bits, so each K block gets fresh registers, and is then scaled and added
to FP32 totals. While one warpgroup does that, the other's MMA runs. Everything else that a warp has to do is placed
under an MMA of its own, and that includes storing the previous tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm import problem
from anygemm.gemm.hopper import ring, split_k
from anygemm.gemm.hopper.records import Memory, Work
from anygemm.gemm.hopper.schedulers import Place
from anygemm.primitives import sm90, wgmma

ROW_UNITS = gl.constexpr(problem.K_BLOCK // 16)  # A tile's row, in the 16-byte units of a descriptor.


@gluon.jit
def consume(
    output: gl.tuple,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    SCHEDULER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """`EPILOGUE(output, chunks, place, memory, warp, PASS, TILE)` stores one pass's totals, each warp on its own."""
    PASSES: gl.constexpr = TILE.passes
    GROUPS: gl.constexpr = TILE.groups
    warp, lane = sm90.warp(), sm90.lane()
    if ring.is_clustered(work):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other blocks' barriers exist before we arrive on them.
    sm90.follow_previous_kernel()
    first_tile, step = ring.tile_run()
    first_k, end_k = ring.k_run(work)
    operands = wgmma.descriptor(sm90.shared_base() + memory.operands)
    own_rows = (warp >> 2) * (64 * ROW_UNITS)
    releases = ring.empty_barrier(0)  # Lane i frees a stage in block i of a sharing pair.
    if work.sharers > 1:
        releases = sm90.in_block(releases, lane & 1)

    partial = wgmma.zeros(TILE.rows, TILE.width)
    totals = (partial,) * PASSES
    stage, phase, arrived, last = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    for index in range(first_tile, SCHEDULER.count(schedule), step):
        place = SCHEDULER.locate(schedule, work, gl.maximum(last, 0), TILE)
        store_at = gl.where(last >= 0, first_k, -1)
        for k in range(first_k, end_k):
            sm90.wait(ring.full_barrier(stage), phase, arrived)
            tiles = operands + stage * (TILE.operand_bytes // 16)
            next_stage, next_phase = ring.advance(stage, phase, memory)
            updated = ()
            for part in gl.static_range(PASSES):
                total = totals[part]
                for group in gl.static_range(GROUPS):
                    left = tiles + group * (TILE.scale_depth // 16)
                    right = left + (TILE.rows + part * TILE.width) * ROW_UNITS
                    pending = wgmma.start(left + own_rows, right, partial, TILE.scale_depth)
                    if group == 0 and k == store_at:
                        here = Place(sm90.pinned(place.row), sm90.pinned(place.column), place.row_end, place.column_end)
                        EPILOGUE(output, total, here, memory, warp, part, TILE)
                        total = wgmma.zeros(TILE.rows, TILE.width)
                    row_scales, column_scales = _read_scales(ring.scales(stage, group, TILE), part, TILE)
                    if part == PASSES - 1 and group == GROUPS - 1:
                        arrived = sm90.has_passed(ring.full_barrier(next_stage), next_phase)
                    partial = wgmma.finish(pending)
                    if part == PASSES - 1 and group == GROUPS - 1:
                        sm90.arrive(releases + 8 * stage, lane < work.sharers)
                    total = _promote(total, partial, row_scales, column_scales)
                updated += (total,)
            totals, stage, phase = updated, next_stage, next_phase
        last = index

    stores = last >= 0
    if TILE.can_split and work.splits > 1:
        stores, combined = split_k.combine(totals[0], work.splits, memory, warp, TILE)
        totals = (combined,)
    if stores:
        place = SCHEDULER.locate(schedule, work, last, TILE)
        for part in gl.static_range(PASSES):
            EPILOGUE(output, totals[part], place, memory, warp, part, TILE)
        sm90.wait_for_stores()


@gluon.jit
def _read_scales(address: gl.tensor, PASS: gl.constexpr, TILE: gl.constexpr) -> tuple[gl.tensor, gl.tuple]:
    """The rows' scales, and for each chunk a scalar or a row of column scales."""
    LAYOUT: gl.constexpr = wgmma.layout(TILE.rows)
    WIDTH: gl.constexpr = TILE.width
    row_scales = sm90.load_float(address + 4 * gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)))[:, None]
    address += 4 * (TILE.rows + PASS * TILE.width // TILE.scale_span)
    column_scales = ()
    if TILE.scale_span == 1:
        for first in gl.static_range(0, WIDTH, wgmma.CHUNK):
            columns = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, LAYOUT))
            column_scales += (sm90.load_float_pairs(address + 4 * columns + 4 * first)[None, :],)
    else:
        for span in gl.static_range(WIDTH // TILE.scale_span):
            column_scales += (sm90.load_float(address + 4 * span),) * (TILE.scale_span // wgmma.CHUNK)
    return row_scales, column_scales


@gluon.jit
def _promote(totals: gl.tuple, partials: gl.tuple, row_scales: gl.tensor, column_scales: gl.tuple) -> gl.tuple:
    """Every tiling rounds alike here, which is what keeps a row's bits the same in any batch."""
    promoted = ()
    for chunk in gl.static_range(len(totals)):
        promoted += (wgmma.promote(totals[chunk], partials[chunk], row_scales * column_scales[chunk]),)
    return promoted
