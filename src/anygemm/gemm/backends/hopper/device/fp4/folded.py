"""The K loop for MXFP4 experts with few FP8 tokens each, with swap-AB and two CTAs on each SM.

The consumers expand the weights in registers, as in `in_registers`, but to E5M2 and from a table that includes the
block's scale. E5M2 holds those products exactly over 27 powers of two, so the tensor cores can sum a whole block of
the tokens' scales. Any order of K will do for that. A lane therefore takes a whole block of 32 in each of its two
rows, which needs one load and one table, and `loads.token_words` puts the tokens in the same order.

Each row has its own window of scales, around its first one in the tile. Its accumulators leave out the scale in the
window's middle, which is applied once, at the end. If a row has a scale outside its window, or a token has one so
extreme that those accumulators could leave FP32's range, the warpgroup multiplies each block of that stage by itself.
That is four times the work, and its windows then lie around 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.formats import records as formats
from anygemm.gemm.backends.hopper.arguments import SmemArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.mma import fp8
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.primitives import memory, ptx, sm90, wgmma
from anygemm.primitives.fp8 import decode_ue8m0

MX_BLOCK = gl.constexpr(formats.MX_BLOCK)
ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
REACH = gl.constexpr(13)  # E2M1 times a power of two from 2^-13 to 2^13 is a normal E5M2 number.
NAN = gl.constexpr(255)


@gluon.jit
def multiply(
    state: ConsumerState,
    tile: WorkTile,
    smem: SmemArgs,
    thread: ConsumerThread,
    SPEC: gl.constexpr,
) -> ConsumerState:
    """Multiply all of a tile's K blocks. There is code for each N, and the narrowest that covers the tokens runs."""
    CHUNKS: gl.constexpr = SPEC.tile.subtile_n // wgmma.CHUNK
    total, stage, phase, warp = state.accumulators[0], state.stage, state.phase, thread.warp
    width = gl.minimum((tile.column_end - tile.column + wgmma.CHUNK - 1) >> 4, CHUNKS)
    ones = (ptx.lane() * smem.stages >> 16) + 0x01010101  # A constant that ptxas cannot see, or reload for each use.
    floors, is_live = (), ()
    for half in gl.static_range(2):
        first = _read_exponent(smem, stage, _row(warp, half), 0, 0, SPEC)
        floors += (gl.minimum(gl.maximum(first - REACH, 0), NAN - 1 - 2 * REACH),)
        is_live += (tile.row + _row(warp, half) < tile.row_end,)

    for k in range(0, tile.k, SPEC.mainloop.block_k):
        sm90.wait(pipeline.full_barrier(smem, stage), phase)
        sm90.fence_proxy_before_wgmma()
        shifts = ()  # For each of the stage's two scale blocks, those of the thread's two rows.
        for index in gl.static_range(4):
            exponent = _read_exponent(smem, stage, _row(warp, index % 2), index // 2, ptx.lane() & 3, SPEC)
            shifts += (exponent - floors[index % 2],)
        token_scale = memory.load_integer(pipeline.scales(smem, stage, warp & 1, SPEC) + 4 * ptx.lane())
        is_extreme = (token_scale ^ token_scale << 1) & 1 << 30 == 0  # Under 2^-63, or from 2^65.
        misfits, depth = _any_misfit(shifts, is_extreme, is_live, warp), tile.k - k
        if misfits:
            shifts = _without_zeros(shifts, floors, depth, smem, stage, warp, SPEC)
            misfits = _any_misfit(shifts, is_extreme & (token_scale != 0), is_live, warp)
            if misfits:
                total = _add_unfolded(_in_true_units(total, floors, SPEC), depth, ones, smem, stage, warp, SPEC)
                floors = (gl.to_tensor(127 - REACH),) * 2
        for chunks in gl.static_range(1, CHUNKS + 1):
            if gl.where(misfits, 0, width) == chunks:
                sums = _add_folded(total[:chunks], shifts, ones, smem, stage, warp, 0, SPEC)
                if depth > ROW_BYTES:  # The branch also keeps ptxas from overlapping the two, which would spill.
                    sums = _add_folded(sums, shifts, ones, smem, stage, warp, 1, SPEC)
                total = sums + total[chunks:]
        pipeline.release(thread, stage)
        stage, phase = sm90.advance(stage, phase, smem.stages)
    return ConsumerState((_in_true_units(total, floors, SPEC),), state.partials, stage, phase)


@gluon.jit
def _add_folded(
    total: gl.tuple,
    shifts: gl.tuple,
    ones: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    PART: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Multiply half of a stage. The SM's other warpgroups work while this one waits for its MMAs."""
    tables, promoted = (_table(shifts[2 * PART]), _table(shifts[2 * PART + 1])), ()
    partial, scales = _multiply_part(tables, ones, smem, stage, warp, PART, len(total), SPEC)
    for chunk in gl.static_range(len(total)):
        promoted += (wgmma.promote(total[chunk], partial[chunk], scales[chunk]),)
    return promoted


@gluon.jit
def _add_unfolded(
    total: gl.tuple,
    depth: gl.tensor,
    ones: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Multiply a stage up to this depth, exactly for any scales. Lanes that hold other blocks look up zeros."""
    small, large = _table(gl.to_tensor(REACH))
    for k in range(0, gl.minimum(depth, SPEC.mainloop.block_k), MX_BLOCK):
        part, block = k >> 7, k >> 5 & 3
        table = gl.where(ptx.lane() & 3 == block, small, 0), gl.where(ptx.lane() & 3 == block, large, 0)
        partial, b_scales = _multiply_part((table, table), ones, smem, stage, warp, part, len(total), SPEC)
        exponents, promoted = (), ()
        for half in gl.static_range(2):
            exponents += (_read_exponent(smem, stage, _row(warp, half), part, block, SPEC),)
        a_scales = decode_ue8m0(_by_row(exponents, SPEC))
        for chunk in gl.static_range(len(total)):
            promoted += (wgmma.promote_in_range(total[chunk], partial[chunk], a_scales, b_scales[chunk]),)
        total = promoted
    return total


@gluon.jit
def _multiply_part(
    tables: gl.tuple,
    ones: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    part: gl.tensor,
    CHUNKS: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The product over one of the stage's two scale blocks, and the tokens' scales for it."""
    upper, lower = (
        _read_codes(smem, stage, _row(warp, 0), part, SPEC),
        _read_codes(smem, stage, _row(warp, 1), part, SPEC),
    )
    a = ()
    for word in gl.static_range(4):
        first, second = _to_negated_e5m2(upper[word], *tables[0], ones), _to_negated_e5m2(lower[word], *tables[1], ones)
        a += (first[0], second[0], first[1], second[1])
    tokens = pipeline.descriptors(smem, stage, 0, 0, 0, SPEC)[1] + part * (SPEC.tile.block_n * ROW_BYTES // 16)
    partial = wgmma.finish(
        wgmma.start_negated_e5m2(a, tokens, wgmma.zeros(SPEC.tile.subtile_m, CHUNKS * wgmma.CHUNK)), 0
    )
    return partial, fp8.read_column_scales(pipeline.scales(smem, stage, part, SPEC), 0, CHUNKS * wgmma.CHUNK, SPEC)


@gluon.jit
def _any_misfit(shifts: gl.tuple, has_extreme_token: gl.tensor, is_live: gl.tuple, warp: gl.tensor) -> gl.tensor:
    """Whether any of the warpgroup's threads cannot fold this stage. Rows past the end have stale scales."""
    misfits = has_extreme_token
    for half in gl.static_range(2):
        misfits |= is_live[half] & (gl.maximum(shifts[half].to(gl.uint32), shifts[half + 2].to(gl.uint32)) > 2 * REACH)
    return sm90.any_in_warpgroup(misfits, warp >> 2)


@gluon.jit
def _without_zeros(
    shifts: gl.tuple,
    floors: gl.tuple,
    depth: gl.tensor,
    smem: SmemArgs,
    stage: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """The shifts, with 0 for a block of zeros, to which quantisers give a tiny scale, and for one past the `depth`."""
    kept = ()
    for index in gl.static_range(4):
        codes = _read_codes(smem, stage, _row(warp, index % 2), index // 2, SPEC)
        is_zero = (codes[0] | codes[1] | codes[2] | codes[3]) & 0x77777777 == 0
        is_past_end = MX_BLOCK * (index // 2 * 4 + (ptx.lane() & 3)) >= depth
        kept += (gl.where(is_zero & (shifts[index] + floors[index % 2] != NAN) | is_past_end, 0, shifts[index]),)
    return kept


@gluon.jit
def _in_true_units(total: gl.tuple, floors: gl.tuple, SPEC: gl.constexpr) -> gl.tuple:
    units, scaled = (_by_row(floors, SPEC) + REACH << 23).to(gl.float32, bitcast=True), ()
    for chunk in gl.static_range(len(total)):
        scaled += (total[chunk] * units,)
    return scaled


@gluon.jit
def _by_row(halves: gl.tuple, SPEC: gl.constexpr) -> gl.tensor:
    """A column of the accumulator's rows, from a value for each of the thread's two."""
    rows = wgmma.row_numbers(SPEC.tile.subtile_m)
    return gl.where((rows & 8 != 0)[:, None], halves[1], halves[0])


@gluon.jit
def _row(warp: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    return 16 * warp + (ptx.lane() >> 2) + 8 * HALF


@gluon.jit
def _read_exponent(
    smem: SmemArgs, stage: gl.tensor, row: gl.tensor, part: gl.tensor, block: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    return memory.load_byte(pipeline.fine_scales(smem, stage, part, SPEC) + (4 * row + block))


@gluon.jit
def _read_codes(smem: SmemArgs, stage: gl.tensor, row: gl.tensor, part: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """This lane's block of the row. TMA has swizzled the tile."""
    vector = (4 * part + (ptx.lane() & 3)) ^ (ptx.lane() >> 2)
    return memory.load_vector(pipeline.operands(smem, stage, SPEC) + (row * ROW_BYTES + 16 * vector))


@gluon.jit
def _table(shift: gl.tensor) -> gl.tuple:
    """E2M1's eight magnitudes in E5M2, times 2^(shift - REACH)."""
    return 0x0A080400 + shift * 0x04040400, 0x12100E0C + shift * 0x04040404


@gluon.jit
def _to_negated_e5m2(codes: gl.tensor, small: gl.tensor, large: gl.tensor, ones: gl.tensor) -> gl.tuple:
    """Eight FP4 values as two words with the opposite signs, by the method of `in_registers`.

    `dp2a` takes a word's high half, as shifts would share an execution unit with the permutations.
    """
    TEXT: gl.constexpr = """.reg .b32 index, low, signs; and.b32 index, $2, 0x77777777;
        prmt.b32 low, $3, $4, index; prmt.b32 signs, $5, $5, $2; mad.lo.u32 $0, signs, 128, low;
        dp2a.lo.u32.u32 index, index, 256, 0; dp2a.lo.u32.u32 signs, $2, 256, 0;
        prmt.b32 index, $3, $4, index; prmt.b32 signs, $5, $5, signs; mad.lo.u32 $1, signs, 128, index;"""
    operands = codes, small, large, ones
    return gl.inline_asm_elementwise(
        ptx.scoped(TEXT), "=&r,=r,r,r,r,r", operands, (gl.int32,) * 2, is_pure=True, pack=1
    )
