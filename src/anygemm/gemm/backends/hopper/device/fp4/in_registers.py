"""The K loop for FP4 weights and few tokens, with swap-AB.

The weights are A, which an MMA can take from registers. The consumers expand them there by byte permutations, so they
cross shared memory only once, and packed. With so few columns it is cheap to scale each MMA of 32 along K by itself,
which is exact for any scales. Up to 16 tokens the loop is bound by memory, and above that by its instructions.

The weights' scales are applied before the tokens', so a huge one could overflow where the result does not. A warp that
has met one does that stage again, slowly. A check ahead of the MMAs would delay them, at a cost of 12%.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import OperandArgs, SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.loads import tma
from anygemm.gemm.backends.hopper.device.mma import fp8
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import lanes, memory, ptx, sm90, wgmma
from anygemm.primitives.fp8 import decode_ue8m0

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)
ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
STEP = gl.constexpr(8)  # An MMA's N is a multiple of this.


@gluon.jit
def token_rows(tokens: OperandArgs, tile: WorkTile, SPEC: gl.constexpr) -> gl.tensor:
    """For the TMA warp: the rows of the whole boxes that cover the tile's live tokens."""
    live = gl.minimum(gl.maximum(tile.column_end - tile.column, 0), SPEC.tile.block_n)
    return (live + tokens.box_rows - 1) // tokens.box_rows * tokens.box_rows


@gluon.jit
def load_tokens(
    b_tile: gl.tensor,
    tokens: OperandArgs,
    tensor_map: gl.tensor,
    tile: WorkTile,
    rows: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """For the TMA warp: load that many rows into each B tile of a stage."""
    B_TILES: gl.constexpr = SPEC.mainloop.b_tiles
    DEPTH: gl.constexpr = SPEC.mainloop.block_k // B_TILES
    for row in range(0, rows, tokens.box_rows):
        for part in gl.static_range(B_TILES):
            target = b_tile + (part * SPEC.tile.block_n + row) * ROW_BYTES
            tma.load(target, tokens, tensor_map, tile, tile.column + row, k + part * DEPTH, full)


@gluon.jit
def multiply(
    state: ConsumerState, blocks: gl.tensor, tile: WorkTile, smem: SmemArgs, thread: ConsumerThread, SPEC: gl.constexpr
) -> ConsumerState:
    """Multiply all of a tile's K blocks. There is a loop for each N, and the narrowest that covers the tokens runs."""
    WIDTH: gl.constexpr = SPEC.tile.subtile_n
    total, stage, phase = state.accumulators[0], state.stage, state.phase
    width = gl.minimum(gl.maximum(tile.column_end - tile.column + STEP - 1 & -STEP, STEP), WIDTH)
    zero = ptx.lane() * smem.stages >> 16  # A 0 that ptxas cannot see, or it reloads the tables for each use.
    tables = zero + 0x3C383000, zero + 0x01010101
    # A scale of 2^65 or more has its exponent's top bit set, and the next. Rows past the end have stale scales.
    TOP_BITS: gl.constexpr = 0x80808080 - 2**32 if SPEC.operands.weights.scales_per_word > 1 else 1 << 30
    huge_bits = gl.where(tile.row + 16 * thread.warp + (ptx.lane() & 15) < tile.row_end, TOP_BITS, 0)
    while blocks > 0:  # The loop of the tile's width runs to the end, or to a stage with a huge scale.
        is_added = blocks > 0
        for columns in gl.static_range(STEP, WIDTH + 1, STEP):
            if width == columns:
                has_more = blocks > 0
                while has_more:
                    sm90.wait(pipeline.full_barrier(smem, stage), phase)
                    total, is_added = _add_stage(total, stage, tables, huge_bits, smem, thread, columns, SPEC)
                    if is_added:
                        stage, phase = sm90.advance(stage, phase, smem.stages)
                        blocks -= 1
                    has_more = is_added & (blocks > 0)
        if not is_added:  # Out here, one copy of the slow code serves every width.
            total = _add_stage_in_range(total, stage, tables, smem, thread.warp, SPEC)
            pipeline.release(thread, stage)
            stage, phase = sm90.advance(stage, phase, smem.stages)
            blocks -= 1
    return ConsumerState((total,), state.partials, stage, phase)


@gluon.jit
def _add_stage(
    total: gl.tuple,
    stage: gl.tensor,
    tables: gl.tuple,
    huge_bits: gl.tensor,
    smem: SmemArgs,
    thread: ConsumerThread,
    COLUMNS: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """Add the stage and release it, unless the warp has a huge scale in it. Also returns whether it did.

    As in `fp8.multiply`, each step of the unrolled loop issues MMA `new` and scales MMA `old`.
    """
    MMAS: gl.constexpr = SPEC.mainloop.block_k // MX_BLOCK
    PER_SCALE_BLOCK: gl.constexpr = SPEC.operands.scale_k // MX_BLOCK
    BUFFERS: gl.constexpr = SPEC.partial_buffers if COLUMNS < 32 else 2  # A wider MMA hides the scaling of the last.
    codes = ()
    for mma in gl.static_range(MMAS):
        codes += _read_codes(smem, stage, thread.warp, mma, SPEC)
    a_scales, has_huge = _read_weight_scales(smem, stage, SPEC), _has_huge(huge_bits, smem, stage, thread.warp, SPEC)
    tokens = pipeline.descriptors(smem, stage, 0, 0, 0, SPEC)[1]
    if SPEC.grouping.gathers:
        sm90.fence_proxy_before_wgmma()
    pending, sums, before = (), (), total
    for new in gl.static_range(MMAS + BUFFERS - 1):
        if new < MMAS:
            a = ()
            for word in gl.static_range(4):
                a += (_to_negated_fp8(codes[4 * new + word], *tables),)
            b = tokens + (new // 4 * SPEC.tile.block_n * ROW_BYTES + new % 4 * MX_BLOCK) // 16
            pending += (wgmma.start_negated(a, b, SPEC.tile.subtile_m, COLUMNS),)
        for old in gl.static_range(max(new - BUFFERS + 1, 0), new - BUFFERS + 2):
            if old % PER_SCALE_BLOCK == 0:
                address = pipeline.scales(smem, stage, old // PER_SCALE_BLOCK, SPEC)
                b_scales = fp8.read_b_scales(address, 0, SPEC)
                sums = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
            partial = wgmma.finish(pending[old], min(new, MMAS - 1) - old)
            sums = _add_scaled(sums, partial, (a_scales[old],) * len(partial), COLUMNS)
            if old % PER_SCALE_BLOCK == PER_SCALE_BLOCK - 1 and old < MMAS - 1:
                total = _add_scaled(total, sums, b_scales, COLUMNS)
    is_added = lanes.ballot(has_huge) == 0
    if is_added:
        pipeline.release(thread, stage)
        total = _add_scaled(total, sums, b_scales, COLUMNS)
    else:
        total = before
    return total, is_added


@gluon.jit
def _add_stage_in_range(
    total: gl.tuple, stage: gl.tensor, tables: gl.tuple, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """By the warp's own MMAs, as the rest of its warpgroup may have gone on. The scale undoes the codes' negation."""
    PER_WORD: gl.constexpr = SPEC.operands.weights.scales_per_word
    quad = ptx.lane() >> 2
    token = pipeline.operands(smem, stage, SPEC) + SPEC.smem.a_bytes + quad * (ROW_BYTES + 16) + 4 * (ptx.lane() & 3)
    for mma in range(ptx.pinned(gl.to_tensor(SPEC.mainloop.block_k // MX_BLOCK))):  # Pinned, so it is not unrolled.
        codes, a, promoted = _read_codes(smem, stage, warp, mma, SPEC), (), ()
        for word in gl.static_range(4):
            a += (_to_negated_fp8(codes[word], *tables),)
        rows = wgmma.row_numbers(SPEC.tile.subtile_m)[:, None]
        address = pipeline.fine_scales(smem, stage, mma // PER_WORD, SPEC) + 4 * rows + mma % PER_WORD
        a_scales = decode_ue8m0(memory.load_byte(address)) if PER_WORD > 1 else memory.load_float(address)
        b_scales = fp8.read_b_scales(
            pipeline.scales(smem, stage, mma * MX_BLOCK // SPEC.operands.scale_k, SPEC), 0, SPEC
        )
        for chunk in gl.static_range(len(total)):
            b, row = (), mma // 4 * SPEC.tile.block_n + chunk * wgmma.CHUNK
            for word in gl.static_range(4):
                b += (
                    memory.load_integer((token ^ (mma % 4 * 32 + word % 2 * 16)) + (row + word // 2 * 8) * ROW_BYTES),
                )
            partial = wgmma.multiply_in_warp(a, b, SPEC.tile.subtile_m)
            promoted += (wgmma.promote_in_range(total[chunk], partial, -a_scales, b_scales[chunk]),)
        total = promoted
    return total


@gluon.jit
def _add_scaled(totals: gl.tuple, chunks: gl.tuple, scales: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    results = ()
    for first in gl.static_range(0, COLUMNS, wgmma.CHUNK):
        results += (wgmma.promote(totals[len(results)], chunks[len(results)], scales[len(results)], COLUMNS - first),)
    return results + totals[len(results) :]


@gluon.jit
def _read_codes(smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, mma: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """The four packed values of each of this thread's four A registers in an MMA. TMA has swizzled the tile."""
    row = ptx.lane() >> 2
    first = pipeline.operands(smem, stage, SPEC) + ((16 * warp + row) * ROW_BYTES + 16 * row + 2 * (ptx.lane() & 3))
    codes = ()
    for word in gl.static_range(4):
        codes += (memory.load_half_word((first ^ (16 * mma)) + (word % 2 * 8 * ROW_BYTES + word // 2 * 8)),)
    return codes


@gluon.jit
def _has_huge(huge_bits: gl.tensor, smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Whether a scale in this lane's half of one of the warp's rows has both top bits of its exponent set."""
    WORDS: gl.constexpr = SPEC.smem.packed.scale_words
    row, found = 16 * warp + (ptx.lane() & 15), gl.to_tensor(0)
    for word in gl.static_range(0, WORDS, 2):
        bits = memory.load_integer(pipeline.fine_scales(smem, stage, word + (ptx.lane() >> 4), SPEC) + 4 * row)
        found |= bits & bits << 1
    return found & huge_bits != 0


@gluon.jit
def _read_weight_scales(smem: SmemArgs, stage: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """For each MMA, a column with the scale of each row."""
    WORDS: gl.constexpr = SPEC.smem.packed.scale_words
    rows, scales = wgmma.row_numbers(SPEC.tile.subtile_m)[:, None], ()
    for word in gl.static_range(WORDS):
        address = pipeline.fine_scales(smem, stage, word, SPEC) + 4 * rows
        if SPEC.operands.weights.scales_per_word > 1:
            exponents = memory.load_integer(address)
            even, odd = _decode_two(exponents << 7), _decode_two(exponents >> 1)
            scales += (even[0], odd[0], even[1], odd[1])
        else:
            scales += (memory.load_float(address),)
    return scales


@gluon.jit
def _decode_two(halves: gl.tensor) -> gl.tuple:
    """Decode two UE8M0 codes that lie where BF16 exponents do. `max` turns 0 into 2^-127, and `fma` 255 into NaN."""
    TEXT: gl.constexpr = """.reg .b32 two, least, zero; and.b32 two, $2, 0x7f807f80; mov.b32 least, 0x00400040;
        mov.b32 zero, 0; max.bf16x2 two, two, least; fma.rn.bf16x2 two, two, zero, two;
        shl.b32 $0, two, 16; and.b32 $1, two, 0xffff0000;"""
    return gl.inline_asm_elementwise(ptx.scoped(TEXT), "=f,=f,r", (halves,), (gl.float32,) * 2, is_pure=True, pack=1)


@gluon.jit
def _to_negated_fp8(codes: gl.tensor, small: gl.tensor, ones: gl.tensor) -> gl.tensor:
    """Four FP4 values as FP8 with the opposite signs, which the MMA undoes.

    One permutation looks up the magnitudes. Another gives 1 for each value without a sign and 0 for the others, and
    that becomes the sign bit.
    """
    TEXT: gl.constexpr = """.reg .b32 index, signs; and.b32 index, $1, 0x7777; prmt.b32 index, $2, 0x4c484440, index;
        prmt.b32 signs, $3, $3, $1; mad.lo.u32 $0, signs, 128, index;"""
    return gl.inline_asm_elementwise(ptx.scoped(TEXT), "=r,r,r,r", (codes, small, ones), gl.int32, is_pure=True, pack=1)
