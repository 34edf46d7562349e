"""Expand FP4 weights to FP8 on their way to the stages, so that the main loop multiplies them like any others.

One warp loads the codes and their scales into a ring of its own. An expanding warp then takes 32 rows, one for each
lane. If their scales in a K block are close powers of two, it folds them into the values, which is exact, and leaves
one scale for all. Otherwise it leaves each row's own, and a negative scale that sends the consumers to `unfolded`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import (
    MainloopArgs,
    OperandArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device import boxes, ring, scale_copies
from anygemm.gemm.backends.hopper.device.schedulers import take_tile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import lanes, sm90
from anygemm.primitives.fp8 import decode_ue8m0

COLUMNS = gl.constexpr(smem_spec.PACKED_ROWS)
BLOCKS = gl.constexpr(mainloop_spec.ROW_BYTES // formats.MX_BLOCK)
MX_BLOCK = gl.constexpr(formats.MX_BLOCK)
ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
# E2M1 times a power of two in this range is a normal E4M3 number.
LEAST_SHIFT = gl.constexpr(-5)
MOST_SHIFT = gl.constexpr(6)
UNFOLDED = gl.constexpr(-1 << 30)  # The bits of -2.0.


@gluon.jit
def load(
    side: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    stage, phase, turn = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, turn):
        place = take_tile(schedule, mainloop, smem, turn, SCHEDULER, SPEC)
        sources = scale_copies.locate(side, place, COLUMNS, 1, SPEC, False)
        first_k, end_k = ring.k_range(mainloop, place, SPEC)
        for k in range(first_k, end_k, BLOCKS * MX_BLOCK):
            full, codes = (
                smem.base + smem_spec.PACKED_FULL_BARRIERS + 8 * stage,
                smem.packed + stage * SPEC.smem.packed.stage_bytes,
            )
            sm90.wait(smem.base + smem_spec.PACKED_EMPTY_BARRIERS + 8 * stage, phase)
            sm90.arrive_expect_tx(full, SPEC.smem.packed.data_bytes)
            boxes.load(
                codes,
                side,
                sm90.tensor_map_address(side.tensor_map),
                place,
                place.column,
                k >> 1,
                full,
                PITCH=ROW_BYTES // 2,
            )
            copy = (codes + SPEC.smem.packed.data_bytes,) + sources
            scale_copies.start(
                *copy, side, place, k, full, COLUMNS, SPEC.smem.packed.scale_words, 4 * COLUMNS, 32, SPEC
            )
            stage, phase = sm90.advance(stage, phase, SPEC.smem.packed.stages)
        turn += 1
    sm90.cp_async_wait_all()


@gluon.jit
def expand(
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    warp: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """`warp` counts from the first expanding one."""
    sm90.sync_block()
    sm90.set_registers(SPEC.warps.registers.expander, False)
    if ring.is_clustered(mainloop):
        sm90.cluster_arrive()
    source, source_phase, stage, phase = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(1)
    turn = gl.to_tensor(0)
    while SCHEDULER.has_tile(schedule, smem, turn):
        first_k, end_k = ring.k_range(mainloop, take_tile(schedule, mainloop, smem, turn, SCHEDULER, SPEC), SPEC)
        for k in range(first_k, end_k, BLOCKS * MX_BLOCK):
            if SPEC.warps.expanders == 4 or (source & 1) == warp >> 2:
                sm90.wait(smem.base + smem_spec.PACKED_FULL_BARRIERS + 8 * source, source_phase)
                _expand_stage(smem, source, stage, phase, warp & 3, mainloop.k - k, SPEC)
            source, source_phase = sm90.advance(source, source_phase, SPEC.smem.packed.stages)
            stage, phase = sm90.advance(stage, phase, smem.stages)
        turn += 1
    if mainloop.split_k > 1:
        sm90.cluster_wait()


@gluon.jit
def _expand_stage(
    smem: SmemArgs,
    source: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    span: gl.tensor,
    depth: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Both tiles are swizzled as TMA does it, which also keeps a warp's 32 rows out of each other's banks."""
    GROUPS: gl.constexpr = SPEC.mainloop.scale_blocks
    row, codes = 32 * span + sm90.lane(), smem.packed + source * SPEC.smem.packed.stage_bytes
    exponents, scales, are_powers = _read_scales(codes + SPEC.smem.packed.data_bytes + 4 * row, depth, SPEC)
    words, first = (), codes + row * (ROW_BYTES // 2) + 16 * (row >> 1 & 3)
    for block in gl.static_range(BLOCKS):
        words += (sm90.load_vector(first ^ (16 * block)),)
    top = lanes.reduce_max(gl.maximum(gl.maximum(exponents[0], exponents[1]), gl.maximum(exponents[2], exponents[3])))
    common = (top - MOST_SHIFT) << 23
    sm90.wait(ring.empty_barrier(smem, stage), phase)
    if not _can_fold(exponents, top, are_powers):
        if not _can_fold(_without_zeros(exponents, top, words), top, are_powers):
            for block in gl.static_range(BLOCKS):
                scale = (
                    decode_ue8m0(scales[block]).to(gl.int32, bitcast=True)
                    if SPEC.operands.weights.scales_per_word > 1
                    else scales[block]
                )
                sm90.store_integer(ring.fine_scales(smem, stage, block, SPEC) + 4 * row, scale)
            exponents, common = (top - MOST_SHIFT,) * BLOCKS, gl.to_tensor(UNFOLDED)

    target = smem.operands + stage * SPEC.smem.operand_bytes + SPEC.tile.block_m * ROW_BYTES
    for block in gl.static_range(BLOCKS):
        shift = exponents[block] - (top - MOST_SHIFT)
        table = 0x3C383000 + shift * 0x08080800, 0x4C484440 + shift * 0x08080808  # E2M1's magnitudes in E4M3.
        for half in gl.static_range(2):
            values = _to_fp8(words[block][2 * half], *table) + _to_fp8(words[block][2 * half + 1], *table)
            offset = row * ROW_BYTES + 16 * (row & 7)
            if SPEC.tile.stacked:  # There are no registers to keep the eight offsets in.
                sm90.store_vector((target + offset) ^ (16 * (2 * block + half)), 0, values)
            else:
                sm90.store_vector(target, offset ^ (16 * (2 * block + half)), values)
    for group in gl.static_range(GROUPS):
        sm90.store_integer(ring.scales(smem, stage, group, SPEC) + 4 * (SPEC.tile.block_m + span), common)
    sm90.sync_warp()  # The consumers fence these writes for the MMA, which costs less there.
    sm90.arrive(ring.full_barrier(smem, stage), sm90.lane() == 0)
    sm90.arrive(smem.base + smem_spec.PACKED_EMPTY_BARRIERS + 8 * source, sm90.lane() == 0)


@gluon.jit
def _can_fold(exponents: gl.tuple, top: gl.tensor, are_powers: gl.tensor) -> gl.tensor:
    """Whether all of the warp's scales are normal numbers, and close enough to the largest."""
    SPREAD: gl.constexpr = MOST_SHIFT - LEAST_SHIFT
    least = gl.minimum(gl.minimum(exponents[0], exponents[1]), gl.minimum(exponents[2], exponents[3]))
    return lanes.ballot(~(are_powers & (top - least <= SPREAD) & (top > SPREAD) & (top < 255))) == 0


@gluon.jit
def _without_zeros(exponents: gl.tuple, top: gl.tensor, words: gl.tuple) -> gl.tuple:
    """Quantisers give a block of zeros a tiny scale, and every table has their code."""
    others = ()
    for block in gl.static_range(BLOCKS):
        magnitudes = (words[block][0] | words[block][1] | words[block][2] | words[block][3]) & 0x77777777
        others += (gl.where(magnitudes == 0, top, exponents[block]),)
    return others


@gluon.jit
def _read_scales(address: gl.tensor, depth: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tuple, gl.tuple, gl.tensor]:
    """A row's biased exponents, its scales as they were stored, and whether those are all powers of two."""
    exponents, scales, others = (), (), gl.to_tensor(0)
    word = sm90.load_integer(address)
    for block in gl.static_range(BLOCKS):
        if SPEC.operands.weights.scales_per_word > 1:
            scale = _byte(word, gl.where(depth > block * MX_BLOCK, block, 0))  # Past K, a byte may be anything.
            exponents += (scale,)
        else:
            scale = sm90.load_integer(address + 4 * COLUMNS * block) if block else word
            exponents += (scale >> 23 & 255,)
            others |= scale
        scales += (scale,)
    return exponents, scales, (others & ~(255 << 23)) == 0


@gluon.jit
def _byte(word: gl.tensor, index: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "prmt.b32 $0, $1, 0, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", (word, 0x4440 + index), gl.int32, is_pure=True, pack=1)


@gluon.jit
def _to_fp8(codes: gl.tensor, small: gl.tensor, large: gl.tensor) -> gl.tuple:
    """Eight codes as two words. One permutation looks four magnitudes up, and another spreads their signs."""
    TEXT: gl.constexpr = """.reg .b32 index, even, signs; and.b32 index, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 $0, $3, $4, index; prmt.b32 signs, even, $2, 0xd9c8; lop3.b32 $0, $0, signs, 0x80808080, 0xf8;
        shr.u32 index, index, 16;
        prmt.b32 $1, $3, $4, index; prmt.b32 signs, even, $2, 0xfbea; lop3.b32 $1, $1, signs, 0x80808080, 0xf8;"""
    return gl.inline_asm_elementwise(
        sm90.scoped(TEXT), "=r,=r,r,r,r", (codes, small, large), (gl.int32,) * 2, is_pure=True, pack=1
    )
