"""The K loop's body for BF16. The tensor cores add to the accumulators themselves, and one MMA is always in flight."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread
from anygemm.primitives import sm90, wgmma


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
) -> ConsumerState:
    """Like `fp8.multiply`, with BLOCKS always 1. The stage is released by the next call, or by `drain`."""
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    IS_FIRST: gl.constexpr = EPILOGUE is not None
    accumulators, partials, stage, phase = state
    if IS_FIRST:
        if previous[0]:
            for subtile in gl.static_range(SUBTILES):
                EPILOGUE(previous[1], accumulators, previous[2], smem, thread.warp, subtile, SPEC)
    a, b = pipeline.descriptors(smem, stage, thread.warp >> 2, 0, 0, SPEC)
    chunks = wgmma.add_bf16(a, b, _join(accumulators), IS_FIRST, SPEC.operands.a_mn_major, SPEC.operands.b_mn_major)
    if not IS_FIRST:
        chunks = wgmma.finish(chunks, 1)
        _release_previous(stage, smem, thread)
    stage, phase = sm90.advance(stage, phase, smem.stages)
    sm90.wait(pipeline.full_barrier(smem, stage), phase, remaining == 0)
    return ConsumerState(_split(chunks, SUBTILES), partials, stage, phase)


@gluon.jit
def drain(state: ConsumerState, smem: SmemArgs, thread: ConsumerThread) -> ConsumerState:
    """Wait for a tile's last MMA, and release its stage."""
    accumulators = _split(wgmma.finish(_join(state.accumulators), 0), len(state.accumulators))
    _release_previous(state.stage, smem, thread)
    return ConsumerState(accumulators, state.partials, state.stage, state.phase)


@gluon.jit
def _release_previous(stage: gl.tensor, smem: SmemArgs, thread: ConsumerThread) -> None:
    pipeline.release(thread, gl.where(stage == 0, smem.stages, stage) - 1)


@gluon.jit
def _join(accumulators: gl.tuple) -> gl.tuple:
    """The chunks of all subtiles in one tuple, as one MMA spans them."""
    chunks = ()
    for subtile in gl.static_range(len(accumulators)):
        chunks += accumulators[subtile]
    return chunks


@gluon.jit
def _split(chunks: gl.tuple, SUBTILES: gl.constexpr) -> gl.tuple:
    COUNT: gl.constexpr = len(chunks) // SUBTILES
    accumulators = ()
    for subtile in gl.static_range(SUBTILES):
        accumulators += (chunks[subtile * COUNT : (subtile + 1) * COUNT],)
    return accumulators
