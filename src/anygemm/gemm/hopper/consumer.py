"""The main loop of the multiplying warpgroups.

Tensor cores sum FP8 products with few bits, so each K block gets fresh registers, and is then scaled and added
to FP32 totals. While one warpgroup does that, the other's MMA runs. Everything else that a warp has to do is placed
under an MMA of its own, and that includes storing the previous tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm import problem
from anygemm.gemm.hopper import ring, split_k
from anygemm.gemm.hopper.records import Memory, Work
from anygemm.gemm.hopper.schedulers import Place
from anygemm.primitives import sm90, wgmma

ROW_UNITS = gl.constexpr(problem.K_BLOCK // 16)  # A tile's row, in the 16-byte units of a descriptor.


class State(NamedTuple):
    """What the main loop carries."""

    totals: Any  # For each pass, its chunks.
    banks: Any  # Sets of registers for the products of one scale block.
    stage: Any
    phase: Any
    arrived: Any  # Whether that stage is known to be full.


class Seat(NamedTuple):
    """A thread's place among the consumers."""

    warp: Any
    releases: Any  # The first empty barrier that it arrives on, if it `is_releaser`.
    is_releaser: Any


@gluon.jit
def consume(
    output: gl.tuple,
    schedule: gl.tuple,
    work: Work,
    memory: Memory,
    warp: gl.tensor,
    SCHEDULER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """`EPILOGUE(output, chunks, place, memory, warp, PASS, TILE)` stores one pass's totals, each warp on its own."""
    PASSES: gl.constexpr = TILE.passes
    UNROLL: gl.constexpr = TILE.unroll
    ring.init_barriers(work, memory, warp, TILE)
    sm90.sync_block()
    sm90.set_registers(TILE.consumer_registers, True)
    if output.map is not None and warp == 0:
        sm90.prefetch_map(output.map)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other blocks' barriers exist before we arrive on them.
    sm90.follow_previous_kernel()
    sm90.stamp(4, TILE, warp == 0)
    first_tile, step = ring.tile_run()
    first_k, end_k = ring.k_run(work)
    releases = ring.empty_barrier(memory, 0)  # Lane i frees a stage in block i of a sharing pair.
    if work.sharers > 1:
        releases = sm90.in_block(releases, sm90.lane() & 1)
    seat = Seat(warp, releases, sm90.lane() < work.sharers)
    if TILE.debug & 1 and warp >= 4:
        sm90.arrive_pair(1)

    zeros = wgmma.zeros(TILE.rows, TILE.width)
    start = gl.to_tensor(0)
    state = State((zeros,) * PASSES, (zeros,) * gl.constexpr(TILE.banks), start, start, start)
    last = gl.to_tensor(-1)
    for index in range(first_tile, SCHEDULER.count(schedule), step):
        place = SCHEDULER.locate(schedule, work, gl.maximum(last, 0), TILE)
        state = _multiply(state, memory, seat, output, place, last >= 0, end_k - first_k - 1, EPILOGUE, 1, TILE)
        for left in range(end_k - first_k - 1 - UNROLL, -1, -UNROLL):
            state = _multiply(state, memory, seat, output, place, False, left, None, UNROLL, TILE)
        if UNROLL > 1:
            for left in range((end_k - first_k - 1) % UNROLL - 1, -1, -1):
                state = _multiply(state, memory, seat, output, place, False, left, None, 1, TILE)
        last = index

    totals = state.totals
    sm90.stamp(6, TILE, warp == 0)
    stores = last >= 0
    if TILE.can_split and work.splits > 1:
        stores, combined = split_k.combine(totals[0], work.splits, memory, warp, TILE)
        totals = (combined,)
    sm90.stamp(7, TILE, warp == 0)
    if stores:
        place = SCHEDULER.locate(schedule, work, last, TILE)
        for part in gl.static_range(PASSES):
            EPILOGUE(output, totals[part], place, memory, warp, part, TILE)
        sm90.wait_for_stores()
    sm90.stamp(8, TILE, warp == 0)


@gluon.jit
def _multiply(
    state: State,
    memory: Memory,
    seat: Seat,
    output: gl.tuple,
    previous: Place,
    has_previous: gl.tensor,
    left: gl.tensor,
    EPILOGUE: gl.constexpr,
    BLOCKS: gl.constexpr,
    TILE: gl.constexpr,
) -> State:
    """Take BLOCKS stages. With an EPILOGUE this is a tile's first block, which stores the previous tile."""
    GROUPS: gl.constexpr = TILE.groups
    PER_BLOCK: gl.constexpr = TILE.passes * GROUPS
    PRODUCTS: gl.constexpr = BLOCKS * PER_BLOCK
    LAG: gl.constexpr = TILE.banks - 1  # Products that start before an earlier one is finished.
    totals, banks, stage, phase, arrived = state
    stages, scales = (), ()
    for turn in gl.static_range(PRODUCTS + LAG):
        if turn < PRODUCTS:
            if turn % PER_BLOCK == 0:
                if TILE.debug & 12 == 0:
                    sm90.wait(ring.full_barrier(memory, stage), phase, arrived)
                elif EPILOGUE is not None:
                    sm90.wait(ring.full_barrier(memory, stage), phase)
                if EPILOGUE is not None:
                    sm90.stamp(5, TILE, (seat.warp == 0) & ~has_previous)
                stages += (stage,)
                stage, phase = ring.advance(stage, phase, memory)
            if TILE.debug & 1 and (EPILOGUE is not None or TILE.debug & 2 == 0):
                sm90.sync_pair(1 + (seat.warp >> 2))
            pending = _start(banks[turn % TILE.banks], memory, stages[-1], seat.warp, turn % PER_BLOCK, TILE)
            if TILE.debug & 1 and (EPILOGUE is not None or TILE.debug & 2 == 0):
                sm90.arrive_pair(2 - (seat.warp >> 2))
            banks = _replace(banks, turn % TILE.banks, pending)
            if EPILOGUE is not None and turn % GROUPS == 0:
                if has_previous:
                    EPILOGUE(output, totals[turn // GROUPS], previous, memory, seat.warp, turn // GROUPS, TILE)
                totals = _replace(totals, turn // GROUPS, wgmma.zeros(TILE.rows, TILE.width))
            scales += (_read_scales(ring.scales(memory, stages[-1], turn % GROUPS, TILE), turn % PER_BLOCK // GROUPS, TILE),)
            if turn % PER_BLOCK == PER_BLOCK - 1:
                if TILE.debug & 12 == 0:
                    arrived = sm90.has_passed(ring.full_barrier(memory, stage), phase)
                elif TILE.debug & 4:
                    sm90.wait(ring.full_barrier(memory, stage), phase, (left == 0).to(gl.int32) if turn == PRODUCTS - 1 else 0)
        if turn >= LAG:
            partial = wgmma.finish(banks[(turn - LAG) % TILE.banks], min(LAG, PRODUCTS + LAG - 1 - turn))
            banks = _replace(banks, (turn - LAG) % TILE.banks, partial)
            if (turn - LAG) % PER_BLOCK == PER_BLOCK - 1:
                sm90.arrive(seat.releases + 8 * stages[(turn - LAG) // PER_BLOCK], seat.is_releaser)
                if TILE.debug & 8:
                    sm90.wait(ring.full_barrier(memory, stage), phase, (left == 0).to(gl.int32) if turn == PRODUCTS - 1 else 0)
            total = _promote(totals[(turn - LAG) % PER_BLOCK // GROUPS], partial, *scales[turn - LAG])
            totals = _replace(totals, (turn - LAG) % PER_BLOCK // GROUPS, total)
    return State(totals, banks, stage, phase, arrived)


@gluon.jit
def _start(
    bank: gl.tuple, memory: Memory, stage: gl.tensor, warp: gl.tensor, PRODUCT: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    tiles = wgmma.descriptor(memory.operands) + stage * (TILE.operand_bytes // 16)
    tiles += PRODUCT % TILE.groups * (TILE.scale_depth // 16)
    left = tiles + (warp >> 2) * (64 * ROW_UNITS)
    right = tiles + (TILE.rows + PRODUCT // TILE.groups * TILE.width) * ROW_UNITS
    return wgmma.start(left, right, bank, TILE.scale_depth)


@gluon.jit
def _replace(items: gl.tuple, INDEX: gl.constexpr, item: gl.tuple) -> gl.tuple:
    return items[:INDEX] + (item,) + items[INDEX + 1 :]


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
