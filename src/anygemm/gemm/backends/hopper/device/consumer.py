"""The main loop of the multiplying warpgroups, over a block's tiles and their stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.device import accumulation, fp4_left, promotion, ring, split_k
from anygemm.gemm.backends.hopper.device.schedulers import dense_place
from anygemm.gemm.backends.hopper.records import Memory, Place, Seat, State, Work
from anygemm.primitives import sm90, wgmma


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
    MULTIPLY: gl.constexpr = promotion.multiply if TILE.is_scaled else accumulation.multiply
    PASSES: gl.constexpr = TILE.passes
    BANKS: gl.constexpr = TILE.banks if TILE.is_scaled and not TILE.has_fp4_left else 0
    seat = _take_seat(work, memory, warp, TILE)
    first_k, end_k = ring.k_run(work)
    zeros = wgmma.zeros(TILE.rows, TILE.width)
    totals, banks, stage, phase = (zeros,) * PASSES, (zeros,) * BANKS, gl.to_tensor(0), gl.to_tensor(0)
    turn, row, column = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while SCHEDULER.has_tile(schedule, memory, turn):
        if TILE.keeps_corner:
            previous = dense_place(schedule, work, row, column, TILE)
            current = SCHEDULER.locate(schedule, work, memory, turn, TILE)
            row, column = sm90.pinned(current.row), sm90.pinned(current.column)
        else:
            previous = SCHEDULER.locate(schedule, work, memory, gl.maximum(turn - 1, 0), TILE)
        if SCHEDULER.release is not None:
            SCHEDULER.release(memory, turn - 1)
        later_blocks = end_k - first_k - 1
        if TILE.depths is not None:
            later_blocks = (SCHEDULER.locate(schedule, work, memory, turn, TILE).k - 1) // TILE.depth
        if TILE.stores_apart:
            if turn > 0:
                for part in gl.static_range(PASSES):
                    EPILOGUE(output, totals, previous, memory, warp, part, TILE)
            totals, later_blocks = (zeros,) * PASSES, later_blocks + 1
        sm90.wait(ring.full_barrier(memory, stage), phase)
        state = State(totals, banks, stage, phase)
        if not TILE.stores_apart:
            state = MULTIPLY(state, later_blocks, memory, seat, 1, TILE, EPILOGUE, (turn > 0, output, previous))
        place = SCHEDULER.locate(schedule, work, memory, turn, TILE) if TILE.is_grouped or TILE.has_fp4_left else None
        if TILE.has_fp4_left:
            state = fp4_left.multiply(state, later_blocks, place, memory, seat, TILE)
        else:
            state = _finish_tile(state, later_blocks, place, memory, seat, MULTIPLY, TILE)
        totals, banks, stage, phase = state.totals, state.banks, state.stage, state.phase
        turn += 1
    if TILE.takes_turns and warp < 4:
        sm90.ping_pong_wait(0)  # The last turn that was given must be taken.

    stores = turn > 0
    if TILE.can_split and work.splits > 1:
        stores, combined = split_k.combine(totals[0], work.splits, memory, warp, TILE)
        totals = (combined,)
    if stores:
        if TILE.keeps_corner:
            last = dense_place(schedule, work, row, column, TILE)
        else:
            last = SCHEDULER.locate(schedule, work, memory, turn - 1, TILE)
        for part in gl.static_range(PASSES):
            EPILOGUE(output, totals, last, memory, warp, part, TILE)
    sm90.tma_store_wait()


@gluon.jit
def _finish_tile(
    state: State,
    later_blocks: gl.tensor,
    place: Place,
    memory: Memory,
    seat: Seat,
    MULTIPLY: gl.constexpr,
    TILE: gl.constexpr,
) -> State:
    """The blocks that remain. A grouped tile has a `place`, which tells the passes that it can skip."""
    UNROLL: gl.constexpr = TILE.unroll
    blocks = later_blocks
    if TILE.is_grouped:
        busy_rows = place.busy_end - place.row - 64 * (seat.warp >> 2)
        blocks = gl.where(busy_rows > TILE.height - TILE.rows, later_blocks, 0)
        idle_blocks = gl.where(busy_rows > 0, 0, later_blocks)
    for remaining in range(blocks - UNROLL, -1, -UNROLL):
        state = MULTIPLY(state, remaining, memory, seat, UNROLL, TILE, None, ())
    if UNROLL > 1:
        for remaining in range(blocks % UNROLL - 1, -1, -1):
            state = MULTIPLY(state, remaining, memory, seat, 1, TILE, None, ())
    if TILE.is_grouped and TILE.stacked:
        for remaining in range(later_blocks - blocks - idle_blocks - 1, -1, -1):
            state = MULTIPLY(state, remaining, memory, seat, 1, TILE, None, (), 1)
            _pass_turns(seat, TILE.groups, TILE)
    if not TILE.is_scaled:
        state = accumulation.drain(state, memory, seat)
    if TILE.is_grouped:
        state = State(state.totals, state.banks, *_stand_by(state.stage, state.phase, idle_blocks, memory, seat, TILE))
    return state


@gluon.jit
def _stand_by(
    stage: gl.tensor, phase: gl.tensor, blocks: gl.tensor, memory: Memory, seat: Seat, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup with no live row passes its stages and its turns on, and leaves the tensor cores to the other."""
    for remaining in range(blocks - 1, -1, -1):
        sm90.arrive(seat.releases + 8 * stage, seat.is_releaser)
        _pass_turns(seat, TILE.passes * TILE.groups, TILE)
        stage, phase = sm90.advance(stage, phase, memory.stages)
        sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0)
    return stage, phase


@gluon.jit
def _pass_turns(seat: Seat, COUNT: gl.constexpr, TILE: gl.constexpr) -> None:
    if TILE.takes_turns:
        for _ in gl.static_range(COUNT):
            sm90.ping_pong_wait(seat.warp >> 2)
            sm90.ping_pong_signal(1 - (seat.warp >> 2))


@gluon.jit
def _take_seat(work: Work, memory: Memory, warp: gl.tensor, TILE: gl.constexpr) -> Seat:
    ring.init_barriers(work, memory, warp, TILE)
    sm90.sync_block()
    sm90.set_registers(TILE.registers.consumer, True)
    if ring.is_clustered(work):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other blocks' barriers exist before we arrive on them.
    sm90.wait_for_previous_grid()
    if TILE.takes_turns and warp >= 4:
        sm90.ping_pong_signal(0)
    releases = ring.empty_barrier(memory, 0)
    if work.sharers > 1:
        releases = sm90.map_to_cluster_rank(releases, sm90.lane() & 1)  # Lane i frees a stage in block i of the pair.
    return Seat(warp, releases, sm90.lane() < work.sharers)
