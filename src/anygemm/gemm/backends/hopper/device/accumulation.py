"""Multiply stages of BF16 operands. Tensor cores add to the totals themselves, and one MMA is always in flight."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import ring
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread
from anygemm.primitives import sm90, wgmma


@gluon.jit
def multiply(
    state: ConsumerState,
    remaining: gl.tensor,
    smem: SmemArgs,
    seat: ConsumerThread,
    BLOCKS: gl.constexpr,
    SPEC: gl.constexpr,
    EPILOGUE: gl.constexpr,
    previous: gl.tuple,
) -> ConsumerState:
    """Like `promotion.multiply` for one block, whose stage stays held until the next call or `drain`."""
    PASSES: gl.constexpr = SPEC.tile.subtiles
    IS_FIRST: gl.constexpr = EPILOGUE is not None
    totals, banks, stage, phase = state
    if IS_FIRST:
        if previous[0]:
            for part in gl.static_range(PASSES):
                EPILOGUE(previous[1], totals, previous[2], smem, seat.warp, part, SPEC)
    left, right = ring.descriptors(smem, stage, seat.warp >> 2, 0, 0, SPEC)
    chunks = wgmma.add_bf16(left, right, _joined(totals), IS_FIRST, SPEC.operands.a_mn_major, SPEC.operands.b_mn_major)
    if not IS_FIRST:
        chunks = wgmma.finish(chunks, 1)
        _release_previous(stage, smem, seat)
    stage, phase = sm90.advance(stage, phase, smem.stages)
    sm90.wait(ring.full_barrier(smem, stage), phase, remaining == 0)
    return ConsumerState(_parted(chunks, PASSES), banks, stage, phase)


@gluon.jit
def drain(state: ConsumerState, smem: SmemArgs, seat: ConsumerThread) -> ConsumerState:
    totals = _parted(wgmma.finish(_joined(state.accumulators), 0), len(state.accumulators))
    _release_previous(state.stage, smem, seat)
    return ConsumerState(totals, state.partials, state.stage, state.phase)


@gluon.jit
def _release_previous(stage: gl.tensor, smem: SmemArgs, seat: ConsumerThread) -> None:
    sm90.arrive(seat.empty_barriers + 8 * (gl.where(stage == 0, smem.stages, stage) - 1), seat.signals)


@gluon.jit
def _joined(totals: gl.tuple) -> gl.tuple:
    chunks = ()
    for part in gl.static_range(len(totals)):
        chunks += totals[part]
    return chunks


@gluon.jit
def _parted(chunks: gl.tuple, PASSES: gl.constexpr) -> gl.tuple:
    COUNT: gl.constexpr = len(chunks) // PASSES
    totals = ()
    for part in gl.static_range(PASSES):
        totals += (chunks[part * COUNT : (part + 1) * COUNT],)
    return totals
