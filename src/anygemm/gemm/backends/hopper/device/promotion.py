"""Multiply stages of FP8 operands.

Tensor cores sum FP8 products with few bits, so each scale block's product goes to a bank of scratch registers, and is
then scaled and added to FP32 totals. Another MMA runs meanwhile: the other warpgroup's, or one in a second bank.
All else that a warp has to do is placed under an MMA of its own, and that includes storing the previous tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import ring, unfolded
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread
from anygemm.primitives import sm90, wgmma

KEPT_COLUMNS = gl.constexpr(96)  # Whose scales a stacked tile has registers for while its MMA runs.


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
    SKIPPED_PASSES: gl.constexpr = 0,
) -> ConsumerState:
    """Take BLOCKS stages, of which the first is full, and wait for the next if the tile has any `remaining`.

    With an EPILOGUE this is a tile's first block. `previous` is then the tile before: if any, its output and place.
    """
    GROUPS: gl.constexpr = SPEC.mainloop.scale_blocks
    PER_BLOCK: gl.constexpr = (SPEC.tile.subtiles - SKIPPED_PASSES) * GROUPS
    PRODUCTS: gl.constexpr = BLOCKS * PER_BLOCK
    BANKS: gl.constexpr = SPEC.partial_buffers
    totals, banks, stage, phase = state
    stages, scales = (), ()
    for new in gl.static_range(PRODUCTS + BANKS - 1):
        if new < PRODUCTS:
            stages += (stage,)
            pending = _start(banks[new % BANKS], smem, stage, seat.warp, new % PER_BLOCK, SPEC)
            banks = _replace(banks, new % BANKS, pending)
            if EPILOGUE is not None and new % GROUPS == 0:
                if previous[0]:
                    EPILOGUE(previous[1], totals, previous[2], smem, seat.warp, new // GROUPS, SPEC)
                totals = _replace(totals, new // GROUPS, wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n))
            address = ring.scales(smem, stage, new % GROUPS, SPEC)
            row_scales = _read_row_scales(address, new % PER_BLOCK // GROUPS, SPEC)
            if SPEC.mainloop.reuses_b_scales and new % PER_BLOCK > 0 and EPILOGUE is None:
                scales += ((row_scales, scales[new - 1][1]),)
            else:
                scales += ((row_scales, read_column_scales(address, new % PER_BLOCK // GROUPS, SPEC)),)
            if new % PER_BLOCK == PER_BLOCK - 1:
                stage, phase = sm90.advance(stage, phase, smem.stages)
                sm90.wait(ring.full_barrier(smem, stage), phase, remaining == 0 if new == PRODUCTS - 1 else 0)
        for old in gl.static_range(max(new - BANKS + 1, 0), new - BANKS + 2):  # The oldest in flight, if any is due.
            partial = wgmma.finish(banks[old % BANKS], min(new, PRODUCTS - 1) - old)
            total = totals[old % PER_BLOCK // GROUPS]
            if SPEC.operands.weights.needs_expansion and unfolded.is_needed(
                scales[old][1]
            ):  # Rare, so the product was tried anyway.
                position = smem, stages[old], seat.warp
                total, partial = unfolded.add_products(
                    total, partial, scales[old][0], *position, old % PER_BLOCK // GROUPS, old % GROUPS, SPEC
                )
                _release(seat, stages[old], old, PER_BLOCK)
            elif SPEC.mainloop.reuses_b_scales:  # The late ones go in the registers that the first chunk frees.
                first = _promote(total[:1], partial[:1], *scales[old], SPEC)
                late = _read_each_column(
                    ring.scales(smem, stages[old], 0, SPEC), KEPT_COLUMNS, SPEC.tile.subtile_n, SPEC
                )
                _release(seat, stages[old], old, PER_BLOCK)
                total = first + _promote(total[1:], partial[1:], scales[old][0], scales[old][1][1:] + late, SPEC)
            else:
                _release(seat, stages[old], old, PER_BLOCK)
                total = _promote(total, partial, *scales[old], SPEC)
            banks = _replace(banks, old % BANKS, partial)
            totals = _replace(totals, old % PER_BLOCK // GROUPS, total)
    return ConsumerState(totals, banks, stage, phase)


@gluon.jit
def _release(seat: ConsumerThread, stage: gl.tensor, PRODUCT: gl.constexpr, PER_BLOCK: gl.constexpr) -> None:
    if PRODUCT % PER_BLOCK == PER_BLOCK - 1:
        sm90.arrive(seat.empty_barriers + 8 * stage, seat.signals)


@gluon.jit
def _start(
    bank: gl.tuple,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    PRODUCT: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    warpgroup = warp >> 2
    ALONG: gl.constexpr = PRODUCT % SPEC.mainloop.scale_blocks * SPEC.operands.scale_k
    left, right = ring.descriptors(smem, stage, warpgroup, ALONG, PRODUCT // SPEC.mainloop.scale_blocks, SPEC)
    if (SPEC.grouping.gathers or SPEC.operands.weights.needs_expansion) and PRODUCT == 0:
        sm90.fence_proxy_before_wgmma()
    if SPEC.mainloop.ping_pong:
        sm90.ping_pong_wait(warpgroup)
    pending = wgmma.start(left, right, bank, SPEC.operands.scale_k)
    if SPEC.mainloop.ping_pong:
        sm90.ping_pong_signal(1 - warpgroup)
    return pending


@gluon.jit
def _read_row_scales(address: gl.tensor, PASS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    rows = gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, wgmma.layout(SPEC.tile.subtile_m)))
    return wgmma.load_for_rows(address + 4 * rows + 4 * PASS * SPEC.tile.step_m)[:, None]


@gluon.jit
def read_column_scales(address: gl.tensor, PASS: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """For each chunk, a scalar or a row."""
    WIDTH: gl.constexpr = SPEC.tile.subtile_n
    address += 4 * (PASS * SPEC.tile.step_n // SPEC.operands.scale_n)
    column_scales = ()
    if SPEC.operands.scale_n == 1:
        column_scales = _read_each_column(address, 0, KEPT_COLUMNS if SPEC.mainloop.reuses_b_scales else WIDTH, SPEC)
    else:
        for span in gl.static_range(WIDTH // SPEC.operands.scale_n):
            scale = sm90.load_float(address + 4 * (SPEC.smem.a_scales + span))
            column_scales += (scale,) * (SPEC.operands.scale_n // wgmma.CHUNK)
    return column_scales


@gluon.jit
def _read_each_column(address: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    columns, rows = gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, wgmma.layout(SPEC.tile.subtile_m))), ()
    for first in gl.static_range(FIRST, END, wgmma.CHUNK):
        rows += (wgmma.load_for_columns(address + 4 * columns + 4 * (SPEC.smem.a_scales + first))[None, :],)
    return rows


@gluon.jit
def _promote(
    totals: gl.tuple, partials: gl.tuple, row_scales: gl.tensor, column_scales: gl.tuple, SPEC: gl.constexpr
) -> gl.tuple:
    """Every tiling of one weight rounds alike here, which is what keeps a row's bits the same in any batch."""
    promoted = ()
    for chunk in gl.static_range(len(totals)):
        if not SPEC.operands.separate_scales:
            partial, scale = partials[chunk], row_scales * column_scales[chunk]
        elif SPEC.tile.swap_ab:
            partial, scale = partials[chunk] * column_scales[chunk], row_scales
        else:
            partial, scale = partials[chunk] * row_scales, column_scales[chunk]
        promoted += (wgmma.promote(totals[chunk], partial, scale),)
    return promoted


@gluon.jit
def _replace(items: gl.tuple, INDEX: gl.constexpr, item: gl.tuple) -> gl.tuple:
    return items[:INDEX] + (item,) + items[INDEX + 1 :]
