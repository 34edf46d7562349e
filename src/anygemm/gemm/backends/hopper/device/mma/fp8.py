"""The K loop's body for FP8.

Tensor cores sum FP8 products with few bits. So the MMA of each scale block writes a partial accumulator, which is then
promoted: scaled, and added to the FP32 accumulator. Another MMA runs meanwhile: the other warpgroup's in ping-pong, or
this one's next into a second partial accumulator. All else that a warp does, such as loading scales or storing the
previous tile, comes between issuing an MMA and waiting for it. Only narrow tiles load their scales before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.fp4 import unfolded
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread
from anygemm.primitives import memory, sm90, wgmma

EARLY_COLUMNS = gl.constexpr(96)  # While its MMA runs, a stacked tile has the registers for this many of B's scales.


@gluon.jit
def multiply(
    state: ConsumerState,
    remaining: gl.tensor,
    smem: SmemArgs,
    thread: ConsumerThread,
    BLOCKS: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
    previous: gl.tuple,
    SKIPPED_SUBTILES: gl.constexpr = 0,
) -> ConsumerState:
    """Multiply BLOCKS stages, of which the first is already full, and wait for the next unless `remaining` is 0.

    An EPILOGUE marks a tile's first K block. `previous` then holds whether there is a tile to store, the output, and
    that tile.

    The MMAs are numbered by stage, then subtile, then scale block. Each step of the unrolled loop issues MMA `new` and
    promotes MMA `old`, which with one partial accumulator is the same one.
    """
    PER_SUBTILE: gl.constexpr = SPEC.mainloop.scale_blocks
    PER_STAGE: gl.constexpr = (SPEC.tile.subtiles - SKIPPED_SUBTILES) * PER_SUBTILE
    MMAS: gl.constexpr = BLOCKS * PER_STAGE
    BUFFERS: gl.constexpr = SPEC.partial_buffers
    READS_EARLY: gl.constexpr = SPEC.mainloop.reads_scales_early and EPILOGUE is None  # Which needs the registers.
    accumulators, partials, stage, phase = state
    stages, scales = (), ()  # For each MMA issued: its stage, and the scales of A and of B.
    for new in gl.static_range(MMAS + BUFFERS - 1):
        if new < MMAS:
            stages += (stage,)
            if READS_EARLY:
                scales += (_read_scales(scales, smem, stage, new, PER_STAGE, EPILOGUE is None, SPEC),)
            pending = _issue(partials[new % BUFFERS], smem, stage, thread.warp, new % PER_STAGE, SPEC)
            partials = _replace(partials, new % BUFFERS, pending)

            if EPILOGUE is not None and new % PER_SUBTILE == 0:
                if previous[0]:
                    EPILOGUE(previous[1], accumulators, previous[2], smem, thread.warp, new // PER_SUBTILE, SPEC)
                zeros = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
                accumulators = _replace(accumulators, new // PER_SUBTILE, zeros)

            if not READS_EARLY:
                scales += (_read_scales(scales, smem, stage, new, PER_STAGE, EPILOGUE is None, SPEC),)

            if new % PER_STAGE == PER_STAGE - 1:
                stage, phase = sm90.advance(stage, phase, smem.stages)
                sm90.wait(pipeline.full_barrier(smem, stage), phase, remaining == 0 if new == MMAS - 1 else 0)

        # One iteration or none. It is a loop because Triton cannot assign a constant again in each step.
        for old in gl.static_range(max(new - BUFFERS + 1, 0), new - BUFFERS + 2):
            partial = wgmma.finish(partials[old % BUFFERS], min(new, MMAS - 1) - old)
            total = accumulators[old % PER_STAGE // PER_SUBTILE]
            if SPEC.mainloop.expands_in_smem and unfolded.is_needed(scales[old][1]):  # Rare. It discards the MMA.
                position = smem, stages[old], thread.warp
                total, partial = unfolded.multiply(
                    total, partial, scales[old][0], *position, old % PER_STAGE // PER_SUBTILE, old % PER_SUBTILE, SPEC
                )
                _release_if_last(thread, stages[old], old, PER_STAGE)
            elif SPEC.mainloop.reuses_b_scales:  # B's other scales go into the registers that the first chunk frees.
                first = _promote(total[:1], partial[:1], *scales[old], SPEC)
                late = read_column_scales(
                    pipeline.scales(smem, stages[old], 0, SPEC), EARLY_COLUMNS, SPEC.tile.subtile_n, SPEC
                )
                _release_if_last(thread, stages[old], old, PER_STAGE)
                total = first + _promote(total[1:], partial[1:], scales[old][0], scales[old][1][1:] + late, SPEC)
            else:
                _release_if_last(thread, stages[old], old, PER_STAGE)
                total = _promote(total, partial, *scales[old], SPEC)
            partials = _replace(partials, old % BUFFERS, partial)
            accumulators = _replace(accumulators, old % PER_STAGE // PER_SUBTILE, total)
    return ConsumerState(accumulators, partials, stage, phase)


@gluon.jit
def _issue(
    partial: gl.tuple, smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, MMA: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """Issue the MMA with this number in its stage."""
    warpgroup = warp >> 2
    K_OFFSET: gl.constexpr = MMA % SPEC.mainloop.scale_blocks * SPEC.operands.scale_k
    a, b = pipeline.descriptors(smem, stage, warpgroup, K_OFFSET, MMA // SPEC.mainloop.scale_blocks, SPEC)
    if (SPEC.grouping.gathers or SPEC.mainloop.expands_in_smem) and MMA == 0:  # Threads wrote an operand, not TMA.
        sm90.fence_proxy_before_wgmma()
    if SPEC.mainloop.ping_pong:
        sm90.ping_pong_wait(warpgroup)
    pending = wgmma.start(a, b, partial, SPEC.operands.scale_k)
    if SPEC.mainloop.ping_pong:
        sm90.ping_pong_signal(1 - warpgroup)
    return pending


@gluon.jit
def _release_if_last(thread: ConsumerThread, stage: gl.tensor, MMA: gl.constexpr, PER_STAGE: gl.constexpr) -> None:
    if MMA % PER_STAGE == PER_STAGE - 1:
        pipeline.release(thread, stage)


@gluon.jit
def _read_scales(
    earlier: gl.tuple,
    smem: SmemArgs,
    stage: gl.tensor,
    MMA: gl.constexpr,
    PER_STAGE: gl.constexpr,
    MAY_KEEP: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """The scales of A and of B for this MMA. A second subtile may keep B's from the `earlier` ones."""
    PER_SUBTILE: gl.constexpr = SPEC.mainloop.scale_blocks
    SUBTILE: gl.constexpr = MMA % PER_STAGE // PER_SUBTILE
    address = pipeline.scales(smem, stage, MMA % PER_SUBTILE, SPEC)
    a_scales = _read_a_scales(address, SUBTILE, SPEC)
    if SPEC.operands.channel_scales and not SPEC.tile.swap_ab:
        b_scales = ()
    elif SPEC.mainloop.reuses_b_scales and MMA % PER_STAGE > 0 and MAY_KEEP:
        b_scales = earlier[MMA - 1][1]
    else:
        b_scales = read_b_scales(address, SUBTILE, SPEC)
    return a_scales, b_scales


@gluon.jit
def _read_a_scales(address: gl.tensor, SUBTILE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    rows = wgmma.row_numbers(SPEC.tile.subtile_m)
    return wgmma.load_for_rows(address + 4 * rows + 4 * SUBTILE * SPEC.tile.step_m)[:, None]


@gluon.jit
def read_b_scales(address: gl.tensor, SUBTILE: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """For each chunk of the subtile, one scalar, or a row with a scale for each column."""
    COLUMNS: gl.constexpr = SPEC.tile.subtile_n
    SCALE_N: gl.constexpr = SPEC.operands.scale_n
    address += 4 * (SUBTILE * SPEC.tile.step_n // SCALE_N)
    b_scales = ()
    if SCALE_N == 1:
        b_scales = read_column_scales(address, 0, EARLY_COLUMNS if SPEC.mainloop.reuses_b_scales else COLUMNS, SPEC)
    else:
        for index in gl.static_range(COLUMNS // SCALE_N):
            scale = memory.load_float(address + 4 * (SPEC.smem.a_scales + index))
            b_scales += (scale,) * (SCALE_N // wgmma.CHUNK)
    return b_scales


@gluon.jit
def read_column_scales(address: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    columns, chunks = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, wgmma.layout(SPEC.tile.subtile_m))), ()
    for first in gl.static_range(FIRST, END, wgmma.CHUNK):
        chunks += (wgmma.load_for_columns(address + 4 * columns + 4 * (SPEC.smem.a_scales + first))[None, :],)
    return chunks


@gluon.jit
def _promote(
    totals: gl.tuple, partials: gl.tuple, a_scales: gl.tensor, b_scales: gl.tuple, SPEC: gl.constexpr
) -> gl.tuple:
    """Every kernel for a weight rounds alike here, swap-AB or not, so a token gets the same bits in any batch."""
    promoted = ()
    for chunk in gl.static_range(len(totals)):
        if SPEC.operands.channel_scales:
            partial, scale = partials[chunk], b_scales[chunk] if SPEC.tile.swap_ab else a_scales
        elif not SPEC.operands.separate_scales:
            partial, scale = partials[chunk], a_scales * b_scales[chunk]
        elif SPEC.tile.swap_ab:
            partial, scale = partials[chunk] * b_scales[chunk], a_scales
        else:
            partial, scale = partials[chunk] * a_scales, b_scales[chunk]
        promoted += (wgmma.promote(totals[chunk], partial, scale),)
    return promoted


@gluon.jit
def _replace(items: gl.tuple, INDEX: gl.constexpr, item: gl.tuple) -> gl.tuple:
    return items[:INDEX] + (item,) + items[INDEX + 1 :]
