"""Multiply stages of BF16 operands. Tensor cores add to the totals themselves, and one MMA is always in flight."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.device import ring
from anygemm.gemm.backends.hopper.records import Memory, Seat, State
from anygemm.primitives import sm90, wgmma


@gluon.jit
def multiply(
    state: State,
    remaining: gl.tensor,
    memory: Memory,
    seat: Seat,
    BLOCKS: gl.constexpr,
    TILE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    previous: gl.tuple,
) -> State:
    """Like `promotion.multiply` for one block, whose stage stays held until the next call or `drain`."""
    PASSES: gl.constexpr = TILE.passes
    IS_FIRST: gl.constexpr = EPILOGUE is not None
    totals, banks, stage, phase = state
    if IS_FIRST:
        if previous[0]:
            for part in gl.static_range(PASSES):
                EPILOGUE(previous[1], totals, previous[2], memory, seat.warp, part, TILE)
    left, right = ring.descriptors(memory, stage, seat.warp >> 2, 0, 0, TILE)
    chunks = wgmma.add_bf16(left, right, _joined(totals), IS_FIRST, TILE.left_transposed, TILE.right_transposed)
    if not IS_FIRST:
        chunks = wgmma.finish(chunks, 1)
        _release_previous(stage, memory, seat)
    stage, phase = sm90.advance(stage, phase, memory.stages)
    sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0)
    return State(_parted(chunks, PASSES), banks, stage, phase)


@gluon.jit
def drain(state: State, memory: Memory, seat: Seat) -> State:
    totals = _parted(wgmma.finish(_joined(state.totals), 0), len(state.totals))
    _release_previous(state.stage, memory, seat)
    return State(totals, state.banks, state.stage, state.phase)


@gluon.jit
def _release_previous(stage: gl.tensor, memory: Memory, seat: Seat) -> None:
    sm90.arrive(seat.releases + 8 * (gl.where(stage == 0, memory.stages, stage) - 1), seat.is_releaser)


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
