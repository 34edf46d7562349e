"""Multiply stages of FP8 operands.

Tensor cores sum FP8 products with few bits, so each scale block's product goes to a bank of scratch registers, and is
then scaled and added to FP32 totals. Another MMA runs meanwhile: the other warpgroup's, or one in a second bank.
All else that a warp has to do is placed under an MMA of its own, and that includes storing the previous tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.device import ring, unfolded
from anygemm.gemm.backends.hopper.records import Memory, Seat, State
from anygemm.primitives import sm90, wgmma

KEPT_COLUMNS = gl.constexpr(96)  # Whose scales a stacked tile has registers for while its MMA runs.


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
    SKIPPED_PASSES: gl.constexpr = 0,
) -> State:
    """Take BLOCKS stages, of which the first is full, and wait for the next if the tile has any `remaining`.

    With an EPILOGUE this is a tile's first block. `previous` is then the tile before: if any, its output and place.
    """
    GROUPS: gl.constexpr = TILE.groups
    PER_BLOCK: gl.constexpr = (TILE.passes - SKIPPED_PASSES) * GROUPS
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
            address = ring.scales(memory, stage, new % GROUPS, TILE)
            row_scales = _read_row_scales(address, new % PER_BLOCK // GROUPS, TILE)
            if TILE.keeps_column_scales and new % PER_BLOCK > 0 and EPILOGUE is None:
                scales += ((row_scales, scales[new - 1][1]),)
            else:
                scales += ((row_scales, read_column_scales(address, new % PER_BLOCK // GROUPS, TILE)),)
            if new % PER_BLOCK == PER_BLOCK - 1:
                stage, phase = sm90.advance(stage, phase, memory.stages)
                sm90.wait(ring.full_barrier(memory, stage), phase, remaining == 0 if new == PRODUCTS - 1 else 0)
        for old in gl.static_range(max(new - BANKS + 1, 0), new - BANKS + 2):  # The oldest in flight, if any is due.
            partial = wgmma.finish(banks[old % BANKS], min(new, PRODUCTS - 1) - old)
            total = totals[old % PER_BLOCK // GROUPS]
            if TILE.fp4 is not None and unfolded.is_needed(scales[old][1]):  # Rare, so the product was tried anyway.
                position = memory, stages[old], seat.warp
                total, partial = unfolded.add_products(
                    total, partial, scales[old][0], *position, old % PER_BLOCK // GROUPS, old % GROUPS, TILE
                )
                _release(seat, stages[old], old, PER_BLOCK)
            elif TILE.keeps_column_scales:  # The late ones go in the registers that the first chunk frees.
                first = _promote(total[:1], partial[:1], *scales[old], TILE)
                late = _read_each_column(ring.scales(memory, stages[old], 0, TILE), KEPT_COLUMNS, TILE.width, TILE)
                _release(seat, stages[old], old, PER_BLOCK)
                total = first + _promote(total[1:], partial[1:], scales[old][0], scales[old][1][1:] + late, TILE)
            else:
                _release(seat, stages[old], old, PER_BLOCK)
                total = _promote(total, partial, *scales[old], TILE)
            banks = _replace(banks, old % BANKS, partial)
            totals = _replace(totals, old % PER_BLOCK // GROUPS, total)
    return State(totals, banks, stage, phase)


@gluon.jit
def _release(seat: Seat, stage: gl.tensor, PRODUCT: gl.constexpr, PER_BLOCK: gl.constexpr) -> None:
    if PRODUCT % PER_BLOCK == PER_BLOCK - 1:
        sm90.arrive(seat.releases + 8 * stage, seat.is_releaser)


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
    ALONG: gl.constexpr = PRODUCT % TILE.groups * TILE.scale_depth
    left, right = ring.descriptors(memory, stage, warpgroup, ALONG, PRODUCT // TILE.groups, TILE)
    if (TILE.gathers or TILE.fp4 is not None) and PRODUCT == 0:
        sm90.fence_proxy_before_wgmma()
    if TILE.takes_turns:
        sm90.ping_pong_wait(warpgroup)
    pending = wgmma.start(left, right, bank, TILE.scale_depth)
    if TILE.takes_turns:
        sm90.ping_pong_signal(1 - warpgroup)
    return pending


@gluon.jit
def _read_row_scales(address: gl.tensor, PASS: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    rows = gl.arange(0, TILE.rows, gl.SliceLayout(1, wgmma.layout(TILE.rows)))
    return wgmma.load_for_rows(address + 4 * rows + 4 * PASS * TILE.pass_rows)[:, None]


@gluon.jit
def read_column_scales(address: gl.tensor, PASS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """For each chunk, a scalar or a row."""
    WIDTH: gl.constexpr = TILE.width
    address += 4 * (PASS * TILE.pass_columns // TILE.scale_span)
    column_scales = ()
    if TILE.scale_span == 1:
        column_scales = _read_each_column(address, 0, KEPT_COLUMNS if TILE.keeps_column_scales else WIDTH, TILE)
    else:
        for span in gl.static_range(WIDTH // TILE.scale_span):
            scale = sm90.load_float(address + 4 * (TILE.row_scales + span))
            column_scales += (scale,) * (TILE.scale_span // wgmma.CHUNK)
    return column_scales


@gluon.jit
def _read_each_column(address: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    columns, rows = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, wgmma.layout(TILE.rows))), ()
    for first in gl.static_range(FIRST, END, wgmma.CHUNK):
        rows += (wgmma.load_for_columns(address + 4 * columns + 4 * (TILE.row_scales + first))[None, :],)
    return rows


@gluon.jit
def _promote(
    totals: gl.tuple, partials: gl.tuple, row_scales: gl.tensor, column_scales: gl.tuple, TILE: gl.constexpr
) -> gl.tuple:
    """Every tiling of one weight rounds alike here, which is what keeps a row's bits the same in any batch."""
    promoted = ()
    for chunk in gl.static_range(len(totals)):
        if not TILE.scales_in_turn:
            partial, scale = partials[chunk], row_scales * column_scales[chunk]
        elif TILE.swapped:
            partial, scale = partials[chunk] * column_scales[chunk], row_scales
        else:
            partial, scale = partials[chunk] * row_scales, column_scales[chunk]
        promoted += (wgmma.promote(totals[chunk], partial, scale),)
    return promoted


@gluon.jit
def _replace(items: gl.tuple, INDEX: gl.constexpr, item: gl.tuple) -> gl.tuple:
    return items[:INDEX] + (item,) + items[INDEX + 1 :]
