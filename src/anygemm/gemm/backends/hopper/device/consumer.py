"""The consumer warpgroups: the main loop over a CTA's tiles and their K blocks.

The epilogue runs one tile late. Each iteration issues the first MMA of its tile and stores the previous tile while
that runs, and the last tile is stored after the loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import MainloopArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline, split_k
from anygemm.gemm.backends.hopper.device.fp4 import folded, in_registers, weight_only
from anygemm.gemm.backends.hopper.device.mma import bf16, fp8
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.device.schedulers import dense
from anygemm.primitives import ptx, sm90, wgmma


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
    MULTIPLY: gl.constexpr = fp8.multiply if SPEC.operands.weights.is_scaled else bf16.multiply
    IN_REGISTERS: gl.constexpr = SPEC.mainloop.expands_in_registers
    NEEDS_TILE: gl.constexpr = SPEC.grouping.is_grouped or IN_REGISTERS
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    BUFFERS: gl.constexpr = SPEC.partial_buffers if SPEC.operands.weights.is_scaled and not IN_REGISTERS else 0
    thread = _set_up(mainloop, smem, warp, SPEC)
    first_block, end_block = pipeline.k_blocks(mainloop)
    zeros = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
    accumulators, partials, stage, phase = (zeros,) * SUBTILES, (zeros,) * BUFFERS, gl.to_tensor(0), gl.to_tensor(0)
    iteration, row, column = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)

    while SCHEDULER.has_tile(schedule, smem, iteration):
        # Find the previous tile, whose result the accumulators still hold.
        if SPEC.schedule.caches_origin:
            previous = dense.tile_at(schedule, mainloop, row, column, SPEC)
            current = SCHEDULER.get_tile(schedule, mainloop, smem, iteration, SPEC)
            row, column = ptx.pinned(current.row), ptx.pinned(current.column)
        else:
            previous = SCHEDULER.get_tile(schedule, mainloop, smem, gl.maximum(iteration - 1, 0), SPEC)
        if SCHEDULER.release is not None:
            SCHEDULER.release(smem, iteration - 1)

        # Store it, and multiply this tile's first K block meanwhile.
        remaining = end_block - first_block - 1
        if SPEC.grouping.k_layout is not None:
            remaining = (SCHEDULER.get_tile(schedule, mainloop, smem, iteration, SPEC).k - 1) // SPEC.mainloop.block_k
        if SPEC.schedule.serial_epilogue:
            if iteration > 0:
                for subtile in gl.static_range(SUBTILES):
                    EPILOGUE(output, accumulators, previous, smem, warp, subtile, SPEC)
            accumulators, remaining = (zeros,) * SUBTILES, remaining + 1
        sm90.wait(pipeline.full_barrier(smem, stage), phase)
        state = ConsumerState(accumulators, partials, stage, phase)
        if not SPEC.schedule.serial_epilogue:
            state = MULTIPLY(state, remaining, smem, thread, 1, SPEC, EPILOGUE, (iteration > 0, output, previous))

        # Multiply its remaining K blocks.
        tile = SCHEDULER.get_tile(schedule, mainloop, smem, iteration, SPEC) if NEEDS_TILE else None
        if SPEC.operands.weights.is_weight_only:
            state = weight_only.multiply(state, first_block, end_block, tile, output, smem, thread, SPEC)
        elif SPEC.mainloop.folds_scales:
            state = folded.multiply(state, tile, smem, thread, SPEC)
        elif IN_REGISTERS:
            state = in_registers.multiply(state, remaining, tile, smem, thread, SPEC)
        else:
            state = _multiply_rest(state, remaining, tile, smem, thread, MULTIPLY, SPEC)
        accumulators, partials, stage, phase = state.accumulators, state.partials, state.stage, state.phase
        iteration += 1

    if SPEC.mainloop.ping_pong and warp < 4:
        sm90.ping_pong_wait(0)  # The other warpgroup's last signal must be consumed.

    # Store the last tile. With split-K it is the only one, and each CTA stores the rows that it reduces.
    stores = iteration > 0
    if SPEC.schedule.can_split_k and mainloop.split_k > 1:
        stores, reduced = split_k.reduce(accumulators[0], mainloop.split_k, smem, warp, SPEC)
        accumulators = (reduced,)
    if stores:
        if SPEC.schedule.caches_origin:
            last = dense.tile_at(schedule, mainloop, row, column, SPEC)
        else:
            last = SCHEDULER.get_tile(schedule, mainloop, smem, iteration - 1, SPEC)
        for subtile in gl.static_range(SUBTILES):
            EPILOGUE(output, accumulators, last, smem, warp, subtile, SPEC)
    sm90.tma_store_wait()


@gluon.jit
def _set_up(mainloop: MainloopArgs, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr) -> ConsumerThread:
    pipeline.init_barriers(mainloop, smem, warp, SPEC)
    ptx.sync_block()
    sm90.set_registers(SPEC.warps.registers.consumer, True)
    if pipeline.is_clustered(mainloop):
        sm90.cluster_arrive()
        sm90.cluster_wait()  # The other CTAs' barriers must exist before this one arrives on them.
    sm90.wait_for_previous_grid()
    if SPEC.mainloop.ping_pong and warp >= 4:
        sm90.ping_pong_signal(0)  # The first warpgroup goes first.
    empty_barriers = pipeline.empty_barrier(smem, 0)
    if mainloop.multicast > 1:  # Both CTAs write into this one's stages, so lane i releases them in CTA i.
        empty_barriers = sm90.map_to_cluster_rank(empty_barriers, ptx.lane() & 1)
    return ConsumerThread(warp, empty_barriers, ptx.lane() < mainloop.multicast)


@gluon.jit
def _multiply_rest(
    state: ConsumerState,
    blocks: gl.tensor,
    tile: WorkTile,
    smem: SmemArgs,
    thread: ConsumerThread,
    MULTIPLY: gl.constexpr,
    SPEC: gl.constexpr,
) -> ConsumerState:
    """The K loop. In a grouped tile a warpgroup may have no live rows, or have them only in the first subtile."""
    UNROLL: gl.constexpr = SPEC.unroll
    full_blocks = blocks
    if SPEC.grouping.is_grouped:
        rows = tile.mma_end - tile.row - 64 * (thread.warp >> 2)
        full_blocks = gl.where(rows > SPEC.tile.block_m - SPEC.tile.subtile_m, blocks, 0)
        idle_blocks = gl.where(rows > 0, 0, blocks)

    for remaining in range(full_blocks - UNROLL, -1, -UNROLL):
        state = MULTIPLY(state, remaining, smem, thread, UNROLL, SPEC, None, ())
    if UNROLL > 1:
        for remaining in range(full_blocks % UNROLL - 1, -1, -1):
            state = MULTIPLY(state, remaining, smem, thread, 1, SPEC, None, ())

    if SPEC.grouping.is_grouped and SPEC.tile.stacked:
        for remaining in range(blocks - full_blocks - idle_blocks - 1, -1, -1):
            state = MULTIPLY(state, remaining, smem, thread, 1, SPEC, None, (), SKIPPED_SUBTILES=1)
            _skip_ping_pong(thread, SPEC.mainloop.scale_blocks, SPEC)
    if not SPEC.operands.weights.is_scaled:
        state = bf16.drain(state, smem, thread)
    if SPEC.grouping.is_grouped:
        position = _skip_blocks(state.stage, state.phase, idle_blocks, smem, thread, SPEC)
        state = ConsumerState(state.accumulators, state.partials, *position)
    return state


@gluon.jit
def _skip_blocks(
    stage: gl.tensor, phase: gl.tensor, blocks: gl.tensor, smem: SmemArgs, thread: ConsumerThread, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A warpgroup with no live rows only releases its stages, and leaves the tensor cores to the other."""
    for remaining in range(blocks - 1, -1, -1):
        pipeline.release(thread, stage)
        _skip_ping_pong(thread, SPEC.tile.subtiles * SPEC.mainloop.scale_blocks, SPEC)
        stage, phase = sm90.advance(stage, phase, smem.stages)
        sm90.wait(pipeline.full_barrier(smem, stage), phase, remaining == 0)
    return stage, phase


@gluon.jit
def _skip_ping_pong(thread: ConsumerThread, MMAS: gl.constexpr, SPEC: gl.constexpr) -> None:
    """The other warpgroup waits for a signal before each of its MMAs, even when this one issues none."""
    if SPEC.mainloop.ping_pong:
        for _ in gl.static_range(MMAS):
            sm90.ping_pong_wait(thread.warp >> 2)
            sm90.ping_pong_signal(1 - (thread.warp >> 2))
