"""Expand FP4 weights to FP8 in shared memory, so that the FP8 main loop multiplies them like any others.

A producer warp loads the packed weights and their scales into a pipeline of their own. An expanding warp then takes 32
rows, one for each lane, and looks their values up by byte permutations in a table of E2M1's eight magnitudes.

If the warp's scales in a K block are powers of two within 2^11 of each other, it folds them into the table, which is
exact, and leaves one common scale. Otherwise it leaves each row's own scales, and a negative common one that sends the
consumers to `unfolded`. The weights cross shared memory twice, which is why a tile of 256 tokens pays here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import MainloopArgs, OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline, schedulers
from anygemm.gemm.backends.hopper.device.loads import scales as scale_loads
from anygemm.gemm.backends.hopper.device.loads import tma
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import lanes, memory, ptx, sm90
from anygemm.primitives.fp8 import decode_ue8m0

ROWS = gl.constexpr(smem_spec.PACKED_ROWS)
BLOCKS = gl.constexpr(mainloop_spec.ROW_BYTES // formats.MX_BLOCK)  # Scales of a row in a K block.
MX_BLOCK = gl.constexpr(formats.MX_BLOCK)
ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
# E2M1 times a power of two in this range is a normal E4M3 number.
MIN_SHIFT = gl.constexpr(-5)
MAX_SHIFT = gl.constexpr(6)
UNFOLDED = gl.constexpr(-1 << 30)  # The common scale of rows that are not folded: the bits of -2.0.


@gluon.jit
def load_packed(
    weights: OperandArgs,
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The main loop of the producer warp that fills the packed stages."""
    stage, phase, iteration = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0)
    sm90.wait_for_previous_grid()
    while SCHEDULER.has_tile(schedule, smem, iteration):
        tile = schedulers.take_tile(schedule, mainloop, smem, iteration, SCHEDULER, SPEC)
        sources = scale_loads.locate(weights, tile, ROWS, 1, SPEC, False)
        first_k, end_k = pipeline.k_range(mainloop, tile, SPEC)
        for k in range(first_k, end_k, BLOCKS * MX_BLOCK):
            full = pipeline.packed_full_barrier(smem, stage)
            codes = smem.packed + stage * SPEC.smem.packed.stage_bytes
            sm90.wait(pipeline.packed_empty_barrier(smem, stage), phase)
            sm90.arrive_expect_tx(full, SPEC.smem.packed.data_bytes)
            tma.load(codes, weights, tma.map_address(weights), tile, tile.column, k >> 1, full, PITCH=ROW_BYTES // 2)
            copy = (codes + SPEC.smem.packed.data_bytes,) + sources
            scale_loads.copy(*copy, weights, tile, k, full, ROWS, SPEC.smem.packed.scale_words, 4 * ROWS, 32, SPEC)
            stage, phase = sm90.advance(stage, phase, SPEC.smem.packed.stages)
        iteration += 1
    memory.cp_async_wait_all()


@gluon.jit
def expand(
    schedule: gl.tuple,
    mainloop: MainloopArgs,
    smem: SmemArgs,
    warp: gl.tensor,
    SCHEDULER: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """An expanding warp's main loop. `warp` counts from the first of them."""
    ptx.sync_block()
    sm90.set_registers(SPEC.warps.registers.expander, False)
    if pipeline.is_clustered(mainloop):
        sm90.cluster_arrive()
    packed_stage, packed_phase, stage, phase = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(1)
    iteration = gl.to_tensor(0)
    while SCHEDULER.has_tile(schedule, smem, iteration):
        tile = schedulers.take_tile(schedule, mainloop, smem, iteration, SCHEDULER, SPEC)
        first_k, end_k = pipeline.k_range(mainloop, tile, SPEC)
        for k in range(first_k, end_k, BLOCKS * MX_BLOCK):
            if SPEC.warps.expanders == 4 or (packed_stage & 1) == warp >> 2:
                sm90.wait(pipeline.packed_full_barrier(smem, packed_stage), packed_phase)
                _expand_stage(smem, packed_stage, stage, phase, warp & 3, mainloop.k - k, SPEC)
            packed_stage, packed_phase = sm90.advance(packed_stage, packed_phase, SPEC.smem.packed.stages)
            stage, phase = sm90.advance(stage, phase, smem.stages)
        iteration += 1
    if mainloop.split_k > 1:
        sm90.cluster_wait()


@gluon.jit
def _expand_stage(
    smem: SmemArgs,
    packed_stage: gl.tensor,
    stage: gl.tensor,
    phase: gl.tensor,
    warp: gl.tensor,
    remaining_k: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Both the packed and the expanded tile are swizzled as TMA does it, which also avoids bank conflicts."""
    SCALE_BLOCKS: gl.constexpr = SPEC.mainloop.scale_blocks
    row, codes = 32 * warp + ptx.lane(), smem.packed + packed_stage * SPEC.smem.packed.stage_bytes
    exponents, scales, are_powers = _read_scales(codes + SPEC.smem.packed.data_bytes + 4 * row, remaining_k, SPEC)
    words, first = (), codes + row * (ROW_BYTES // 2) + 16 * (row >> 1 & 3)
    for block in gl.static_range(BLOCKS):
        words += (memory.load_vector(first ^ (16 * block)),)
    largest = lanes.reduce_max(
        gl.maximum(gl.maximum(exponents[0], exponents[1]), gl.maximum(exponents[2], exponents[3]))
    )
    common = (largest - MAX_SHIFT) << 23
    sm90.wait(pipeline.empty_barrier(smem, stage), phase)
    if not _can_fold(exponents, largest, are_powers):
        if not _can_fold(_without_zeros(exponents, largest, words), largest, are_powers):
            for block in gl.static_range(BLOCKS):
                scale = (
                    decode_ue8m0(scales[block]).to(gl.int32, bitcast=True)
                    if SPEC.operands.weights.scales_per_word > 1
                    else scales[block]
                )
                memory.store_integer(pipeline.fine_scales(smem, stage, block, SPEC) + 4 * row, scale)
            exponents, common = (largest - MAX_SHIFT,) * BLOCKS, gl.to_tensor(UNFOLDED)

    target = pipeline.operands(smem, stage, SPEC) + SPEC.tile.block_m * ROW_BYTES
    for block in gl.static_range(BLOCKS):
        shift = exponents[block] - (largest - MAX_SHIFT)
        table = 0x3C383000 + shift * 0x08080800, 0x4C484440 + shift * 0x08080808  # E2M1's magnitudes in E4M3.
        for half in gl.static_range(2):
            values = _to_fp8(words[block][2 * half], *table) + _to_fp8(words[block][2 * half + 1], *table)
            offset = row * ROW_BYTES + 16 * (row & 7)
            if SPEC.tile.stacked:  # It has no registers in which to keep the eight offsets.
                memory.store_vector((target + offset) ^ (16 * (2 * block + half)), 0, values)
            else:
                memory.store_vector(target, offset ^ (16 * (2 * block + half)), values)
    for scale_block in gl.static_range(SCALE_BLOCKS):
        memory.store_integer(pipeline.scales(smem, stage, scale_block, SPEC) + 4 * (SPEC.tile.block_m + warp), common)
    ptx.sync_warp()  # The consumers issue the proxy fence for these writes, which costs less there.
    sm90.arrive(pipeline.full_barrier(smem, stage), ptx.lane() == 0)
    sm90.arrive(pipeline.packed_empty_barrier(smem, packed_stage), ptx.lane() == 0)


@gluon.jit
def _can_fold(exponents: gl.tuple, largest: gl.tensor, are_powers: gl.tensor) -> gl.tensor:
    """Whether all of the warp's scales are normal numbers, and close enough to the largest."""
    SPREAD: gl.constexpr = MAX_SHIFT - MIN_SHIFT
    least = gl.minimum(gl.minimum(exponents[0], exponents[1]), gl.minimum(exponents[2], exponents[3]))
    return lanes.ballot(~(are_powers & (largest - least <= SPREAD) & (largest > SPREAD) & (largest < 255))) == 0


@gluon.jit
def _without_zeros(exponents: gl.tuple, largest: gl.tensor, words: gl.tuple) -> gl.tuple:
    """The exponents, ignoring blocks of zeros. Quantisers give those a tiny scale, but any table expands them."""
    result = ()
    for block in gl.static_range(BLOCKS):
        magnitudes = (words[block][0] | words[block][1] | words[block][2] | words[block][3]) & 0x77777777
        result += (gl.where(magnitudes == 0, largest, exponents[block]),)
    return result


@gluon.jit
def _read_scales(
    address: gl.tensor, remaining_k: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tuple, gl.tuple, gl.tensor]:
    """A row's biased exponents, its scales as they were stored, and whether those are all powers of two."""
    exponents, scales, all_bits = (), (), gl.to_tensor(0)
    word = memory.load_integer(address)
    for block in gl.static_range(BLOCKS):
        if SPEC.operands.weights.scales_per_word > 1:
            scale = _byte(word, gl.where(remaining_k > block * MX_BLOCK, block, 0))  # Past K, a byte may be anything.
            exponents += (scale,)
        else:
            scale = memory.load_integer(address + 4 * ROWS * block) if block else word
            exponents += (scale >> 23 & 255,)
            all_bits |= scale
        scales += (scale,)
    return exponents, scales, (all_bits & ~(255 << 23)) == 0


@gluon.jit
def _byte(word: gl.tensor, index: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "prmt.b32 $0, $1, 0, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", (word, 0x4440 + index), gl.int32, is_pure=True, pack=1)


@gluon.jit
def _to_fp8(codes: gl.tensor, small: gl.tensor, large: gl.tensor) -> gl.tuple:
    """Eight FP4 values as two words of FP8. One permutation looks up four magnitudes, and another their signs."""
    TEXT: gl.constexpr = """.reg .b32 index, even, signs; and.b32 index, $2, 0x77777777; shl.b32 even, $2, 4;
        prmt.b32 $0, $3, $4, index; prmt.b32 signs, even, $2, 0xd9c8; lop3.b32 $0, $0, signs, 0x80808080, 0xf8;
        shr.u32 index, index, 16;
        prmt.b32 $1, $3, $4, index; prmt.b32 signs, even, $2, 0xfbea; lop3.b32 $1, $1, signs, 0x80808080, 0xf8;"""
    return gl.inline_asm_elementwise(
        ptx.scoped(TEXT), "=r,=r,r,r,r", (codes, small, large), (gl.int32,) * 2, is_pure=True, pack=1
    )
