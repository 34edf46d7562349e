"""The main loop of the multiplying warpgroups.

Tensor cores sum FP8 products with few bits, so each scale block's product goes to a bank of scratch registers, and is
then scaled and added to FP32 totals. Another MMA runs meanwhile: the other warpgroup's, or one in a second bank.
All else that a warp has to do is placed under an MMA of its own, and that includes storing the previous tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm import problem
from anygemm.gemm.hopper import ring, split_k
from anygemm.gemm.hopper.records import Memory, Work
from anygemm.primitives import sm90, wgmma

ROW_BYTES = gl.constexpr(problem.K_BLOCK)


class State(NamedTuple):
    """What the main loop carries."""

    totals: Any  # For each pass, its chunks.
    banks: Any
    stage: Any
    phase: Any


class Seat(NamedTuple):
    """A thread's place among the consumers."""

    warp: Any
    releases: Any  # The first of the empty barriers that it arrives on, if it `is_releaser`.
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
    """`EPILOGUE(output, totals, place, memory, warp, PASS, TILE)` stores one pass; the later ones are still whole."""
    PASSES: gl.constexpr = TILE.passes
    BANKS: gl.constexpr = TILE.banks
    UNROLL: gl.constexpr = TILE.unroll
    seat = _take_seat(work, memory, warp, TILE)
    first_k, end_k = ring.k_run(work)
    later_blocks = end_k - first_k - 1
    zeros = wgmma.zeros(TILE.rows, TILE.width)
    totals, banks, stage, phase = (zeros,) * PASSES, (zeros,) * BANKS, gl.to_tensor(0), gl.to_tensor(0)
    turn = gl.to_tensor(0)
    while SCHEDULER.has_tile(schedule, memory, turn):
        previous = SCHEDULER.locate(schedule, work, memory, gl.maximum(turn - 1, 0), TILE)
        if SCHEDULER.release is not None:
            SCHEDULER.release(memory, turn - 1)
        sm90.wait(ring.full_barrier(memory, stage), phase)
        state = State(totals, banks, stage, phase)
        state = _multiply(state, later_blocks, memory, seat, 1, TILE, EPILOGUE, (turn > 0, output, previous))
        blocks = later_blocks
        if TILE.is_grouped:
            place = SCHEDULER.locate(schedule, work, memory, turn, TILE)
            blocks = gl.where(place.row + 64 * (warp >> 2) < place.busy_end, later_blocks, 0)
        for remaining in range(blocks - UNROLL, -1, -UNROLL):
            state = _multiply(state, remaining, memory, seat, UNROLL, TILE, None, ())
        if UNROLL > 1:
            for remaining in range(blocks % UNROLL - 1, -1, -1):
                state = _multiply(state, remaining, memory, seat, 1, TILE, None, ())
        totals, banks, stage, phase = state.totals, state.banks, state.stage, state.phase
        if TILE.is_grouped:
            stage, phase = _stand_by(stage, phase, later_blocks - blocks, memory, seat, TILE)
        turn += 1
    if TILE.takes_turns and warp < 4:
        sm90.wait_for_turn(0)  # The last turn that was given must be taken.

    stores = turn > 0
    if TILE.can_split and work.splits > 1:
        stores, combined = split_k.combine(totals[0], work.splits, memory, warp, TILE)
        totals = (combined,)
    if stores:
        last = SCHEDULER.locate(schedule, work, memory, turn - 1, TILE)
        for part in gl.static_range(PASSES):
            EPILOGUE(output, totals, last, memory, warp, part, TILE)
    sm90.wait_for_stores()


@gluon.jit
def _stand_by(
    stage: gl.tensor, phase: gl.tensor, blocks: gl.tensor, memory: Memory, seat: Seat, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup with no live row passes its stages and its turns on, and leaves the tensor cores to the other."""
    for remaining in range(blocks - 1, -1, -1):
        sm90.arrive(seat.releases + 8 * stage, seat.is_releaser)
        if TILE.takes_turns:
            for _ in gl.static_range(TILE.passes * TILE.groups):
                sm90.wait_for_turn(seat.warp >> 2)
                sm90.give_turn(1 - (seat.warp >> 2))
        stage, phase = sm90.advance(stage, phase, memory.stages)
        sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0)
    return stage, phase


@gluon.jit
def _take_seat(work: Work, memory: Memory, warp: gl.tensor, TILE: gl.constexpr) -> Seat:
    ring.init_barriers(work, memory, warp, TILE)
    sm90.sync_block()
    sm90.set_registers(TILE.consumer_registers, True)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other blocks' barriers exist before we arrive on them.
    sm90.follow_previous_kernel()
    if TILE.takes_turns and warp >= 4:
        sm90.give_turn(0)
    releases = ring.empty_barrier(memory, 0)
    if work.sharers > 1:
        releases = sm90.in_block(releases, sm90.lane() & 1)  # Lane i frees a stage in block i of the pair.
    return Seat(warp, releases, sm90.lane() < work.sharers)


@gluon.jit
def _multiply(
    state: State,
    remaining: gl.tensor,
    memory: Memory,
    seat: Seat,
    BLOCKS: gl.constexpr,
    TILE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    previous: gl.tuple,
) -> State:
    """Take BLOCKS stages, of which the first is full, and wait for the next if the tile has any `remaining`.

    With an EPILOGUE this is a tile's first block. `previous` is then the tile before: if any, its output and place.
    """
    GROUPS: gl.constexpr = TILE.groups
    PER_BLOCK: gl.constexpr = TILE.passes * GROUPS
    PRODUCTS: gl.constexpr = BLOCKS * PER_BLOCK
    BANKS: gl.constexpr = TILE.banks
    totals, banks, stage, phase = state
    stages, scales = (), ()
    for new in gl.static_range(PRODUCTS + BANKS - 1):
        if new < PRODUCTS:
            stages += (stage,)
            pending = _start(banks[new % BANKS], memory, stage, seat.warp, new % PER_BLOCK, TILE)
            banks = _replace(banks, new % BANKS, pending)
            if EPILOGUE is not None and new % GROUPS == 0:
                if previous[0]:
                    EPILOGUE(previous[1], totals, previous[2], memory, seat.warp, new // GROUPS, TILE)
                totals = _replace(totals, new // GROUPS, wgmma.zeros(TILE.rows, TILE.width))
            scales += (_read_scales(ring.scales(memory, stage, new % GROUPS, TILE), new % PER_BLOCK // GROUPS, TILE),)
            if new % PER_BLOCK == PER_BLOCK - 1:
                stage, phase = sm90.advance(stage, phase, memory.stages)
                sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0 if new == PRODUCTS - 1 else 0)
        for old in gl.static_range(max(new - BANKS + 1, 0), new - BANKS + 2):  # The oldest in flight, if any is due.
            partial = wgmma.finish(banks[old % BANKS], min(new, PRODUCTS - 1) - old)
            banks = _replace(banks, old % BANKS, partial)
            if old % PER_BLOCK == PER_BLOCK - 1:
                sm90.arrive(seat.releases + 8 * stages[old], seat.is_releaser)
            total = _promote(totals[old % PER_BLOCK // GROUPS], partial, *scales[old])
            totals = _replace(totals, old % PER_BLOCK // GROUPS, total)
    return State(totals, banks, stage, phase)


@gluon.jit
def _start(
    bank: gl.tuple,
    memory: Memory,
    stage: gl.tensor,
    warp: gl.tensor,
    PRODUCT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    warpgroup = warp >> 2
    tiles = wgmma.descriptor(memory.operands) + stage * (TILE.operand_bytes // 16)
    tiles += PRODUCT % TILE.groups * (TILE.scale_depth // 16)
    left = tiles + warpgroup * (64 * ROW_BYTES // 16)
    right = tiles + (TILE.rows + PRODUCT // TILE.groups * TILE.width) * ROW_BYTES // 16
    if TILE.gathers and PRODUCT == 0:
        sm90.publish_to_tensor_cores()
    if TILE.takes_turns:
        sm90.wait_for_turn(warpgroup)
    pending = wgmma.start(left, right, bank, TILE.scale_depth)
    if TILE.takes_turns:
        sm90.give_turn(1 - warpgroup)
    return pending


@gluon.jit
def _read_scales(address: gl.tensor, PASS: gl.constexpr, TILE: gl.constexpr) -> tuple[gl.tensor, gl.tuple]:
    """The rows' scales, and for each chunk a scalar or a row of column scales."""
    LAYOUT: gl.constexpr = wgmma.layout(TILE.rows)
    WIDTH: gl.constexpr = TILE.width
    row_scales = sm90.load_float(address + 4 * gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)))[:, None]
    address += 4 * (TILE.rows + PASS * WIDTH // TILE.scale_span)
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


@gluon.jit
def _replace(items: gl.tuple, INDEX: gl.constexpr, item: gl.tuple) -> gl.tuple:
    return items[:INDEX] + (item,) + items[INDEX + 1 :]
