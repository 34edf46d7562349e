"""Multiply stages of FP4 weights by few tokens.

The weights are the left operand, which an MMA takes from registers, so they cross shared memory once and unexpanded.
With so few columns it is cheap to scale each product of 32 apart, which is exact for any scales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import (
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import promotion, ring
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import sm90, wgmma

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)
ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
STEP = gl.constexpr(8)  # Between the widths that an MMA can have.


@gluon.jit
def multiply(
    state: ConsumerState, blocks: gl.tensor, place: WorkTile, smem: SmemArgs, seat: ConsumerThread, SPEC: gl.constexpr
) -> ConsumerState:
    """Take all of a tile's stages, in the narrowest loop that covers its live tokens."""
    WIDTH: gl.constexpr = SPEC.tile.subtile_n
    total, stage, phase = state.accumulators[0], state.stage, state.phase
    width = gl.minimum(gl.maximum(place.column_end - place.column + STEP - 1 & -STEP, STEP), WIDTH)
    zero = sm90.lane() * smem.stages >> 16  # ptxas would load a known constant anew for each permutation.
    tables = zero + 0x3C383000, zero + 0x01010101
    for columns in gl.static_range(STEP, WIDTH + 1, STEP):
        for _ in range(gl.where(width == columns, blocks, 0)):
            sm90.wait(ring.full_barrier(smem, stage), phase)
            total = _add_stage(total, stage, tables, smem, seat, columns, SPEC)
            stage, phase = sm90.advance(stage, phase, smem.stages)
    return ConsumerState((total,), state.partials, stage, phase)


@gluon.jit
def _add_stage(
    total: gl.tuple,
    stage: gl.tensor,
    tables: gl.tuple,
    smem: SmemArgs,
    seat: ConsumerThread,
    COLUMNS: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    PRODUCTS: gl.constexpr = SPEC.mainloop.block_k // MX_BLOCK
    PER_GROUP: gl.constexpr = SPEC.operands.scale_k // MX_BLOCK
    BANKS: gl.constexpr = (
        SPEC.partial_buffers if COLUMNS < 32 else 2
    )  # Wider products outlast the scaling of the one before.
    codes = _read_codes(smem.operands + stage * SPEC.smem.operand_bytes, seat.warp, PRODUCTS)
    row_scales = _read_row_scales(smem, stage, SPEC)
    tokens = ring.descriptors(smem, stage, 0, 0, 0, SPEC)[1]
    if SPEC.grouping.gathers:
        sm90.fence_proxy_before_wgmma()
    pending, sums = (), ()
    for new in gl.static_range(PRODUCTS + BANKS - 1):
        if new < PRODUCTS:
            left = ()
            for word in gl.static_range(4):
                left += (_to_negated_fp8(codes[4 * new + word], *tables),)
            right = tokens + (new // 4 * SPEC.tile.block_n * ROW_BYTES + new % 4 * MX_BLOCK) // 16
            pending += (wgmma.start_negated(left, right, SPEC.tile.subtile_m, COLUMNS),)
        for old in gl.static_range(max(new - BANKS + 1, 0), new - BANKS + 2):  # The oldest in flight, if any is due.
            if old % PER_GROUP == 0:
                address = ring.scales(smem, stage, old // PER_GROUP, SPEC)
                column_scales = promotion.read_column_scales(address, 0, SPEC)
                sums = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
            partial = wgmma.finish(pending[old], min(new, PRODUCTS - 1) - old)
            if old == PRODUCTS - 1:
                sm90.arrive(seat.empty_barriers + 8 * stage, seat.signals)
            sums = _add_scaled(sums, partial, (row_scales[old],) * len(partial), COLUMNS)
            if old % PER_GROUP == PER_GROUP - 1:
                total = _add_scaled(total, sums, column_scales, COLUMNS)
    return total


@gluon.jit
def _add_scaled(totals: gl.tuple, chunks: gl.tuple, scales: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    results = ()
    for first in gl.static_range(0, COLUMNS, wgmma.CHUNK):
        results += (wgmma.promote(totals[len(results)], chunks[len(results)], scales[len(results)], COLUMNS - first),)
    return results + totals[len(results) :]


@gluon.jit
def _read_codes(tile: gl.tensor, warp: gl.tensor, PRODUCTS: gl.constexpr) -> gl.tuple:
    """Four codes for each of this thread's words in each product, from a tile that TMA has swizzled."""
    row = sm90.lane() >> 2
    first = tile + ((16 * warp + row) * ROW_BYTES + 16 * row + 2 * (sm90.lane() & 3))
    codes = ()
    for product in gl.static_range(PRODUCTS):
        for word in gl.static_range(4):
            codes += (sm90.load_half_word((first ^ (16 * product)) + (word % 2 * 8 * ROW_BYTES + word // 2 * 8)),)
    return codes


@gluon.jit
def _read_row_scales(smem: SmemArgs, stage: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """A column for each product."""
    WORDS: gl.constexpr = SPEC.smem.packed.scale_words
    rows = gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, wgmma.layout(SPEC.tile.subtile_m)))[:, None]
    scales = ()
    for word in gl.static_range(WORDS):
        address = ring.fine_scales(smem, stage, word, SPEC) + 4 * rows
        if SPEC.operands.weights.scales_per_word > 1:
            exponents = sm90.load_integer(address)
            even, odd = _decode_two(exponents << 7), _decode_two(exponents >> 1)
            scales += (even[0], odd[0], even[1], odd[1])
        else:
            scales += (sm90.load_float(address),)
    return scales


@gluon.jit
def _decode_two(halves: gl.tensor) -> gl.tuple:
    """UE8M0 codes in the places of two BF16 exponents. The maximum makes code 0 into 2^-127, and the sum 255 NaN."""
    TEXT: gl.constexpr = """.reg .b32 two, least, zero; and.b32 two, $2, 0x7f807f80; mov.b32 least, 0x00400040;
        mov.b32 zero, 0; max.bf16x2 two, two, least; fma.rn.bf16x2 two, two, zero, two;
        shl.b32 $0, two, 16; and.b32 $1, two, 0xffff0000;"""
    return gl.inline_asm_elementwise(sm90.scoped(TEXT), "=f,=f,r", (halves,), (gl.float32,) * 2, is_pure=True, pack=1)


@gluon.jit
def _to_negated_fp8(codes: gl.tensor, small: gl.tensor, ones: gl.tensor) -> gl.tensor:
    """One permutation looks four magnitudes up. Another gives 1 for each code without a sign, and 0 for the others."""
    TEXT: gl.constexpr = """.reg .b32 index, signs; and.b32 index, $1, 0x7777; prmt.b32 index, $2, 0x4c484440, index;
        prmt.b32 signs, $3, $3, $1; mad.lo.u32 $0, signs, 128, index;"""
    return gl.inline_asm_elementwise(
        sm90.scoped(TEXT), "=r,r,r,r", (codes, small, ones), gl.int32, is_pure=True, pack=1
    )
