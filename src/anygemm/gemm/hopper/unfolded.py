"""Multiply a stage of FP4 weights whose scales `expansion` could not fold: one product for each 32 of K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.core import formats
from anygemm.gemm.hopper import promotion, records, ring
from anygemm.gemm.hopper.records import Memory, Seat, State
from anygemm.primitives import lanes, sm90, wgmma

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)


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
    """`promotion.multiply` for one block, or its equal where that does not apply."""
    common = sm90.load_float(ring.scales(memory, state.stage, 0, TILE) + 4 * (TILE.rows + (sm90.lane() & 3)))
    if lanes.where_true(common < 0) == 0:
        state = promotion.multiply(state, remaining, memory, seat, BLOCKS, TILE, EPILOGUE, previous)
    else:
        if EPILOGUE is not None:
            if previous[0]:
                EPILOGUE(previous[1], state.totals, previous[2], memory, seat.warp, 0, TILE)
            state = State((wgmma.zeros(TILE.rows, TILE.width),), state.banks, state.stage, state.phase)
        state = _multiply_finely(state, remaining, memory, seat, TILE)
    return state


@gluon.jit
def _multiply_finely(state: State, remaining: gl.tensor, memory: Memory, seat: Seat, TILE: gl.constexpr) -> State:
    LAYOUT: gl.constexpr = wgmma.layout(TILE.rows)
    totals, bank, stage = state.totals[0], state.banks[0], state.stage
    left, right = ring.descriptors(memory, stage, seat.warp >> 2, 0, 0, TILE)
    rows, columns = (
        gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, LAYOUT)),
    )
    if TILE.gathers:
        sm90.publish_to_tensor_cores()
    ring.pass_turns(seat.warp, TILE)
    for block in range(records.MX_BLOCKS):
        step = block * (MX_BLOCK // 16)
        bank = wgmma.finish(wgmma.start(left + step, right + step, bank, MX_BLOCK), 0)
        scales = ring.scales(memory, stage, block // (TILE.scale_depth // MX_BLOCK), TILE)
        row_scales = sm90.load_float(scales + 4 * rows)[:, None]
        promoted = ()
        for chunk in gl.static_range(len(totals)):
            common = sm90.load_float(scales + 4 * (TILE.rows + chunk * wgmma.CHUNK // TILE.scale_span))
            own = sm90.load_float_pairs(
                ring.fine_scales(memory, stage, block, TILE) + 4 * (columns + chunk * wgmma.CHUNK)
            )
            column_scales = gl.where(common < 0, own, common)[None, :]
            promoted += (wgmma.promote(totals[chunk], bank[chunk] * row_scales, column_scales),)
        totals = promoted
    sm90.sync_warp()
    sm90.arrive(seat.releases + 8 * stage, seat.is_releaser)
    stage, phase = sm90.advance(stage, state.phase, memory.stages)
    sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0)
    return State((totals,), (bank,), stage, phase)
