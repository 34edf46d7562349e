"""The main loop of the multiplying warpgroups, over a block's tiles and their stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import accumulation, fp4_left, promotion, ring, split_k
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import dense_place
from anygemm.primitives import sm90, wgmma


@gluon.jit
def consume(
    output: gl.tuple,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    warp: gl.tensor,
    SCHEDULER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """`EPILOGUE(output, totals, place, memory, warp, PASS, TILE)` stores one pass; the later ones are still whole."""
    MULTIPLY: gl.constexpr = promotion.multiply if SPEC.operands.weights.is_scaled else accumulation.multiply
    PASSES: gl.constexpr = SPEC.tile.subtiles
    BANKS: gl.constexpr = (
        SPEC.partial_buffers if SPEC.operands.weights.is_scaled and not SPEC.mainloop.expands_in_registers else 0
    )
    seat = _take_seat(mainloop, smem, warp, SPEC)
    first_k, end_k = ring.k_run(mainloop)
    zeros = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
    totals, banks, stage, phase = (zeros,) * PASSES, (zeros,) * BANKS, gl.to_tensor(0), gl.to_tensor(0)
    turn, row, column = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while SCHEDULER.has_tile(schedule, smem, turn):
        if SPEC.schedule.caches_origin:
            previous = dense_place(schedule, mainloop, row, column, SPEC)
            current = SCHEDULER.locate(schedule, mainloop, smem, turn, SPEC)
            row, column = sm90.pinned(current.row), sm90.pinned(current.column)
        else:
            previous = SCHEDULER.locate(schedule, mainloop, smem, gl.maximum(turn - 1, 0), SPEC)
        if SCHEDULER.release is not None:
            SCHEDULER.release(smem, turn - 1)
        later_blocks = end_k - first_k - 1
        if SPEC.grouping.k_layout is not None:
            later_blocks = (SCHEDULER.locate(schedule, mainloop, smem, turn, SPEC).k - 1) // SPEC.mainloop.block_k
        if SPEC.schedule.serial_epilogue:
            if turn > 0:
                for part in gl.static_range(PASSES):
                    EPILOGUE(output, totals, previous, smem, warp, part, SPEC)
            totals, later_blocks = (zeros,) * PASSES, later_blocks + 1
        sm90.wait(ring.full_barrier(smem, stage), phase)
        state = ConsumerState(totals, banks, stage, phase)
        if not SPEC.schedule.serial_epilogue:
            state = MULTIPLY(state, later_blocks, smem, seat, 1, SPEC, EPILOGUE, (turn > 0, output, previous))
        place = (
            SCHEDULER.locate(schedule, mainloop, smem, turn, SPEC)
            if SPEC.grouping.is_grouped or SPEC.mainloop.expands_in_registers
            else None
        )
        if SPEC.mainloop.expands_in_registers:
            state = fp4_left.multiply(state, later_blocks, place, smem, seat, SPEC)
        else:
            state = _finish_tile(state, later_blocks, place, smem, seat, MULTIPLY, SPEC)
        totals, banks, stage, phase = state.accumulators, state.partials, state.stage, state.phase
        turn += 1
    if SPEC.mainloop.ping_pong and warp < 4:
        sm90.ping_pong_wait(0)  # The last turn that was given must be taken.

    stores = turn > 0
    if SPEC.schedule.can_split_k and mainloop.split_k > 1:
        stores, combined = split_k.combine(totals[0], mainloop.split_k, smem, warp, SPEC)
        totals = (combined,)
    if stores:
        if SPEC.schedule.caches_origin:
            last = dense_place(schedule, mainloop, row, column, SPEC)
        else:
            last = SCHEDULER.locate(schedule, mainloop, smem, turn - 1, SPEC)
        for part in gl.static_range(PASSES):
            EPILOGUE(output, totals, last, smem, warp, part, SPEC)
    sm90.tma_store_wait()


@gluon.jit
def _finish_tile(
    state: ConsumerState,
    later_blocks: gl.tensor,
    place: WorkTile,
    smem: SmemArgs,
    seat: ConsumerThread,
    MULTIPLY: gl.constexpr,
    SPEC: gl.constexpr,
) -> ConsumerState:
    """The blocks that remain. A grouped tile has a `place`, which tells the passes that it can skip."""
    UNROLL: gl.constexpr = SPEC.unroll
    blocks = later_blocks
    if SPEC.grouping.is_grouped:
        busy_rows = place.mma_end - place.row - 64 * (seat.warp >> 2)
        blocks = gl.where(busy_rows > SPEC.tile.block_m - SPEC.tile.subtile_m, later_blocks, 0)
        idle_blocks = gl.where(busy_rows > 0, 0, later_blocks)
    for remaining in range(blocks - UNROLL, -1, -UNROLL):
        state = MULTIPLY(state, remaining, smem, seat, UNROLL, SPEC, None, ())
    if UNROLL > 1:
        for remaining in range(blocks % UNROLL - 1, -1, -1):
            state = MULTIPLY(state, remaining, smem, seat, 1, SPEC, None, ())
    if SPEC.grouping.is_grouped and SPEC.tile.stacked:
        for remaining in range(later_blocks - blocks - idle_blocks - 1, -1, -1):
            state = MULTIPLY(state, remaining, smem, seat, 1, SPEC, None, (), 1)
            _pass_turns(seat, SPEC.mainloop.scale_blocks, SPEC)
    if not SPEC.operands.weights.is_scaled:
        state = accumulation.drain(state, smem, seat)
    if SPEC.grouping.is_grouped:
        state = ConsumerState(
            state.accumulators, state.partials, *_stand_by(state.stage, state.phase, idle_blocks, smem, seat, SPEC)
        )
    return state


@gluon.jit
def _stand_by(
    stage: gl.tensor, phase: gl.tensor, blocks: gl.tensor, smem: SmemArgs, seat: ConsumerThread, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup with no live row passes its stages and its turns on, and leaves the tensor cores to the other."""
    for remaining in range(blocks - 1, -1, -1):
        sm90.arrive(seat.empty_barriers + 8 * stage, seat.signals)
        _pass_turns(seat, SPEC.tile.subtiles * SPEC.mainloop.scale_blocks, SPEC)
        stage, phase = sm90.advance(stage, phase, smem.stages)
        sm90.wait(ring.full_barrier(smem, stage), phase, remaining == 0)
    return stage, phase


@gluon.jit
def _pass_turns(seat: ConsumerThread, COUNT: gl.constexpr, SPEC: gl.constexpr) -> None:
    if SPEC.mainloop.ping_pong:
        for _ in gl.static_range(COUNT):
            sm90.ping_pong_wait(seat.warp >> 2)
            sm90.ping_pong_signal(1 - (seat.warp >> 2))


@gluon.jit
def _take_seat(mainloop: MainloopArgs, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> ConsumerThread:
    ring.init_barriers(mainloop, smem, warp, SPEC)
    sm90.sync_block()
    sm90.set_registers(SPEC.warps.registers.consumer, True)
    if ring.is_clustered(mainloop):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other blocks' barriers exist before we arrive on them.
    sm90.wait_for_previous_grid()
    if SPEC.mainloop.ping_pong and warp >= 4:
        sm90.ping_pong_signal(0)
    releases = ring.empty_barrier(smem, 0)
    if mainloop.multicast > 1:
        releases = sm90.map_to_cluster_rank(releases, sm90.lane() & 1)  # Lane i frees a stage in block i of the pair.
    return ConsumerThread(warp, releases, sm90.lane() < mainloop.multicast)
