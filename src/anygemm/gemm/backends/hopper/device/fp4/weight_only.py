"""The K loop for BF16 tokens and NVFP4, MXFP4 or MXFP8 weights, with swap-AB.

A value times its scale is exact in BF16. So the consumers decode and scale the weights in registers, where the MMA
takes its A, and the tensor cores sum all of K. An MMA gives each lane two of every eight values in a row, so all four
lanes of a quad read the whole row. Decoding takes about as long as an MMA of 64 tokens.

Any row of the weights may serve as any row of A. `_first_row` gives each thread neighbouring ones, for the epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import SmemArgs, WeightOnlyOutputArgs
from anygemm.gemm.backends.hopper.device import pipeline
from anygemm.gemm.backends.hopper.device.records import ConsumerState, ConsumerThread, WorkTile
from anygemm.gemm.backends.hopper.spec import mainloop as mainloop_spec
from anygemm.gemm.device import decode
from anygemm.primitives import memory, mma, ptx, sm90, wgmma

ROW_BYTES = gl.constexpr(mainloop_spec.ROW_BYTES)
STEP = gl.constexpr(32)  # Values of a row that are decoded together: two MMAs, and one MX block.


@gluon.jit
def multiply(
    state: ConsumerState,
    first_block: gl.tensor,
    end_block: gl.tensor,
    tile: WorkTile,
    output: WeightOnlyOutputArgs,
    smem: SmemArgs,
    thread: ConsumerThread,
    SPEC: gl.constexpr,
) -> ConsumerState:
    """Multiply all of a tile's K blocks. There is a loop for each N, and the narrowest that covers the tokens runs."""
    CHUNKS: gl.constexpr = SPEC.tile.subtile_n // wgmma.CHUNK
    totals, stage, phase = state.accumulators, state.stage, state.phase
    global_scales = ()
    if output.global_scales is not None:  # Now, so that the loop hides the latency.
        pointer = output.global_scales
        if output.scale_expert_stride is not None:
            pointer += tile.expert.to(gl.int64) * output.scale_expert_stride
        global_scales = load_by_row(pointer, output.scale_stride, tile, SPEC)
    blocks = first_block, end_block, tile.k
    live = gl.minimum(gl.maximum((tile.column_end - tile.column + wgmma.CHUNK - 1) >> 4, 1), CHUNKS)
    for chunks in gl.static_range(1, CHUNKS + 1):
        if live == chunks:
            totals, stage, phase = _multiply_blocks(stage, phase, blocks, global_scales, smem, thread, chunks, SPEC)
    return ConsumerState(totals, state.partials, stage, phase)


@gluon.jit
def load_by_row(vector: gl.tensor, stride: gl.tensor, tile: WorkTile, SPEC: gl.constexpr) -> gl.tuple:
    """For each subtile, a column of FP32 from a vector that has a number for each row of the weights."""
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    rows, columns = wgmma.row_numbers(SPEC.tile.subtile_m), ()
    for subtile in gl.static_range(SUBTILES):
        row = _first_row(rows >> 4, rows & 7, subtile, SPEC) + (rows >> 3 & 1)
        feature = gl.minimum(tile.row + row % SPEC.features, tile.row_end - 1)
        if SPEC.grouping.gating is not None:
            feature += subtile * tile.row_end
        columns += (gl.load(vector + feature.to(gl.int64) * stride).to(gl.float32)[:, None],)
    return columns


@gluon.jit
def _first_row(warp: gl.tensor, quad: gl.tensor, SUBTILE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Of a thread's two in a subtile. Where it has four in a run, half of the quads exchange them, for the banks."""
    if SPEC.features > SPEC.tile.subtile_m:
        row = 32 * warp + 4 * quad + (2 * SUBTILE ^ (quad & 2))
    else:
        row = SUBTILE * SPEC.tile.subtile_m + 16 * warp + 2 * quad
    return row


@gluon.jit
def _multiply_blocks(
    stage: gl.tensor,
    phase: gl.tensor,
    blocks: gl.tuple,
    global_scales: gl.tuple,
    smem: SmemArgs,
    thread: ConsumerThread,
    CHUNKS: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    zeros = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
    sums, nans = (zeros[:CHUNKS],) * SUBTILES, (gl.to_tensor(0),) * (2 * SUBTILES)
    first_block, end_block, k = blocks
    for block in range(first_block, end_block):
        sm90.wait(pipeline.full_barrier(smem, stage), phase)
        if SPEC.grouping.gathers:
            sm90.fence_proxy_before_wgmma()
        scales = _read_scales(smem, stage, thread.warp, block * SPEC.mainloop.block_k, k, SPEC)
        sums = _add_stage(sums, scales, stage, smem, thread.warp, SPEC)
        if len(global_scales) > 0:
            nans = _note_nans(nans, scales)
        pipeline.release(thread, stage)
        stage, phase = sm90.advance(stage, phase, smem.stages)
    results, is_lower = (), (wgmma.row_numbers(SPEC.tile.subtile_m) & 8 != 0)[:, None]
    for subtile in gl.static_range(SUBTILES):
        # A 1 that the compiler cannot see makes copies. Without them, it spills to share registers between the loops.
        factor, scaled = ptx.pinned(gl.to_tensor(0x3F800000)).to(gl.float32, bitcast=True), ()
        if len(global_scales) > 0:
            has_nan = gl.where(is_lower, nans[2 * subtile + 1], nans[2 * subtile]) != 0
            factor = gl.where(has_nan, float("nan"), global_scales[subtile] * decode.SMALL_SUMS)
        for chunk in gl.static_range(CHUNKS):
            scaled += (sums[subtile][chunk] * factor,)
        results += (scaled + zeros[CHUNKS:],)
    return results, stage, phase


@gluon.jit
def _add_stage(
    sums: gl.tuple, scales: gl.tuple, stage: gl.tensor, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """Each group of MMAs runs while the next is decoded.

    None stays in flight at the end, or ptxas would reserve its A registers in every other loop too.
    """
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    GROUPS: gl.constexpr = SPEC.mainloop.block_k // STEP * SUBTILES
    tokens, codes = pipeline.descriptors(smem, stage, 0, 0, 0, SPEC)[1], ()
    AHEAD: gl.constexpr = 1 if SPEC.operands.weights.stored_bytes == 1 and SUBTILES > 1 else 2  # As registers allow.
    for group in gl.static_range(AHEAD):
        codes += (_read_codes(smem, stage, warp, group % SUBTILES, group // SUBTILES, SPEC),)
    for step in gl.static_range(GROUPS // SUBTILES):
        b = tokens + (step // 2 * SPEC.tile.block_n * ROW_BYTES + step % 2 * 2 * STEP) // 16
        for subtile in gl.static_range(SUBTILES):
            a = _decode(codes[step * SUBTILES + subtile], scales[2 * subtile : 2 * subtile + 2], step, SPEC)
            if len(codes) < GROUPS:
                codes += (_read_codes(smem, stage, warp, len(codes) % SUBTILES, len(codes) // SUBTILES, SPEC),)
            sums = sums[:subtile] + (wgmma.add_from_registers(a, b, sums[subtile]),) + sums[subtile + 1 :]
            wgmma.wait(1)
    finished = ()
    for subtile in gl.static_range(SUBTILES):
        finished += (wgmma.finish(sums[subtile], 0),)
    return finished


@gluon.jit
def _read_scales(
    smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, position: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """For each of the thread's rows, the words of the stage that starts at this position along K."""
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    WORDS: gl.constexpr = SPEC.smem.packed.scale_words
    rows = ()
    for subtile in gl.static_range(SUBTILES):
        offset, upper, lower = 4 * _first_row(warp, ptx.lane() >> 2, subtile, SPEC), (), ()
        for word in gl.static_range(WORDS):
            first, second = memory.load_two_integers(pipeline.fine_scales(smem, stage, word, SPEC) + offset)
            if SPEC.operands.weights.scale_k == STEP:
                first, second = _live_exponents(first, second, position + word * 4 * STEP, k, SPEC)
            upper, lower = upper + (first,), lower + (second,)
        rows += (upper, lower)
    return rows


@gluon.jit
def _live_exponents(
    first: gl.tensor, second: gl.tensor, position: gl.tensor, k: gl.tensor, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Two words from the exponent at this position. Those past the end of K may be NaN, so they get its last one."""
    start = position // STEP % 4 if SPEC.mainloop.block_k < 4 * STEP else 0
    is_last, last = position // (4 * STEP) >= (k - 1) // (4 * STEP), (k - 1) // STEP % 4
    selector = 0
    for byte in gl.static_range(4):
        selector |= gl.minimum(start + byte, gl.where(is_last, last, 3)) << 4 * byte
    return mma.permute_bytes(first, first, selector), mma.permute_bytes(second, second, selector)


@gluon.jit
def _note_nans(nans: gl.tuple, scales: gl.tuple) -> gl.tuple:
    flagged = ()
    for row in gl.static_range(len(nans)):
        flagged += (decode.note_nans(nans[row], scales[row]),)
    return flagged


@gluon.jit
def _read_codes(
    smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, SUBTILE: gl.constexpr, INDEX: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """The words of this step in each of the thread's two rows. TMA has swizzled the tile."""
    PITCH: gl.constexpr = SPEC.mainloop.a_row_bytes
    VECTORS: gl.constexpr = STEP * PITCH // SPEC.mainloop.block_k // 16
    rows = ()
    for half in gl.static_range(2):
        offset = (_first_row(warp, ptx.lane() >> 2, SUBTILE, SPEC) + half) * PITCH
        swizzled, words = offset ^ (offset >> 3 & PITCH - 16), ()
        for vector in gl.static_range(INDEX * VECTORS, (INDEX + 1) * VECTORS):
            words += memory.load_vector(pipeline.operands(smem, stage, SPEC) + (swizzled ^ (16 * vector)))
        rows += (words,)
    return rows


@gluon.jit
def _decode(codes: gl.tuple, scales: gl.tuple, INDEX: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """The eight A registers of a step, from the codes and the scales of its two rows."""
    SCALE_K: gl.constexpr = SPEC.operands.weights.scale_k
    FIRST: gl.constexpr = INDEX * STEP // SCALE_K  # Of the stage's scales. They are decoded in twos.
    selector, factors, a = 0xC480 + 0x1111 * (ptx.lane() & 3), (), ()
    for row in gl.static_range(2):
        if SCALE_K == STEP:
            factors += (decode.ue8m0_factors(scales[row][FIRST // 4], 0x4342 if FIRST & 2 else 0x4140),)
        else:
            factors += (decode.fp4_factors(scales[row][FIRST // 4], 0xB3A2 if FIRST & 2 else 0x9180),)
    if SPEC.operands.weights.stored_bytes == 1:
        upper = decode.mxfp8(codes[0], factors[0], FIRST % 2)  # type: ignore[misc]
        lower = decode.mxfp8(codes[1], factors[1], FIRST % 2)  # type: ignore[misc]
        for word in gl.static_range(4):
            a += (upper[word], lower[word])
    else:
        for word in gl.static_range(4):
            for row in gl.static_range(2):
                pair = decode.fp4_byte(codes[row][word], selector)
                if SCALE_K == STEP:  # UE8M0 has all of BF16's range, so no factor can hold this too.
                    pair = mma.multiply_pairs(pair, gl.to_tensor(decode.FP4_FACTOR))
                a += (mma.multiply_by_half(pair, factors[row], (FIRST + 8 * word // SCALE_K) % 2),)
    return a
