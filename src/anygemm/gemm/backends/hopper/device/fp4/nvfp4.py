"""The K loop for NVFP4 weights and BF16 tokens, with swap-AB.

A value times its E4M3 scale is exact in BF16 but not in FP8. So the consumers decode the weights to BF16 in registers,
where the MMA takes its A, and the tensor cores sum all of K. An MMA gives each lane one byte of every word in a row, so
all four lanes of a quad read the whole row. Decoding takes about as long as an MMA of 64 tokens.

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
STEP = gl.constexpr(32)  # Values of a row in one load from shared memory: two MMAs, each with its own scale.


@gluon.jit
def multiply(
    state: ConsumerState,
    blocks: gl.tensor,
    tile: WorkTile,
    output: WeightOnlyOutputArgs,
    smem: SmemArgs,
    thread: ConsumerThread,
    SPEC: gl.constexpr,
) -> ConsumerState:
    """Multiply all of a tile's K blocks. There is a loop for each N, and the narrowest that covers the tokens runs."""
    CHUNKS: gl.constexpr = SPEC.tile.subtile_n // wgmma.CHUNK
    totals, stage, phase = state.accumulators, state.stage, state.phase
    pointer = output.global_scales
    if output.scale_expert_stride is not None:
        pointer += tile.expert.to(gl.int64) * output.scale_expert_stride
    global_scales = load_by_row(pointer, output.scale_stride, tile, SPEC)  # Now, so that the loop hides the latency.
    live = gl.minimum(gl.maximum((tile.column_end - tile.column + wgmma.CHUNK - 1) >> 4, 1), CHUNKS)
    for chunks in gl.static_range(1, CHUNKS + 1):
        if live == chunks:
            totals, stage, phase = _multiply_blocks(stage, phase, blocks, global_scales, smem, thread, chunks, SPEC)
    return ConsumerState(totals, state.partials, stage, phase)


@gluon.jit
def load_by_row(vector: gl.tensor, stride: gl.tensor, tile: WorkTile, SPEC: gl.constexpr) -> gl.tuple:
    """For each subtile, a column of FP32 from a vector that has a number for each row of the weights."""
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    rows, columns = _rows(SPEC), ()
    for subtile in gl.static_range(SUBTILES):
        row = _first_row(rows >> 4, rows & 7, subtile, SPEC) + (rows >> 3 & 1)
        feature = gl.minimum(tile.row + row % SPEC.features, tile.row_end - 1)
        if SPEC.grouping.gating is not None:
            feature += subtile * tile.row_end
        columns += (gl.load(vector + feature.to(gl.int64) * stride).to(gl.float32)[:, None],)
    return columns


@gluon.jit
def _rows(SPEC: gl.constexpr) -> gl.tensor:
    return gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, wgmma.layout(SPEC.tile.subtile_m)))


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
    blocks: gl.tensor,
    global_scales: gl.tuple,
    smem: SmemArgs,
    thread: ConsumerThread,
    CHUNKS: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    zeros = wgmma.zeros(SPEC.tile.subtile_m, SPEC.tile.subtile_n)
    sums, nans = (zeros[:CHUNKS],) * SUBTILES, (gl.to_tensor(0),) * (2 * SUBTILES)
    for _ in range(blocks):
        sm90.wait(pipeline.full_barrier(smem, stage), phase)
        sums, nans = _add_stage(sums, nans, stage, smem, thread.warp, SPEC)
        pipeline.release(thread, stage)
        stage, phase = sm90.advance(stage, phase, smem.stages)
    results, is_lower = (), (_rows(SPEC) & 8 != 0)[:, None]
    for subtile in gl.static_range(SUBTILES):
        has_nan = gl.where(is_lower, nans[2 * subtile + 1], nans[2 * subtile]) != 0
        factor, scaled = gl.where(has_nan, float("nan"), global_scales[subtile] * decode.SMALL_SUMS), ()
        for chunk in gl.static_range(CHUNKS):
            scaled += (sums[subtile][chunk] * factor,)
        results += (scaled + zeros[CHUNKS:],)
    return results, stage, phase


@gluon.jit
def _add_stage(
    sums: gl.tuple, nans: gl.tuple, stage: gl.tensor, smem: SmemArgs, warp: gl.tensor, SPEC: gl.constexpr
) -> gl.tuple:
    """Each group of MMAs runs while the next is decoded.

    None stays in flight at the end, or ptxas would reserve its A registers in every other loop too.
    """
    SUBTILES: gl.constexpr = SPEC.tile.subtiles
    GROUPS: gl.constexpr = SPEC.mainloop.block_k // STEP * SUBTILES
    WORDS: gl.constexpr = SPEC.smem.packed.scale_words
    tokens = pipeline.descriptors(smem, stage, 0, 0, 0, SPEC)[1]
    if SPEC.grouping.gathers:
        sm90.fence_proxy_before_wgmma()
    codes, scales = (), ()
    for group in gl.static_range(2):
        codes += (_read_codes(smem, stage, warp, group % SUBTILES, group // SUBTILES, SPEC),)
    for word in gl.static_range(WORDS):
        for subtile in gl.static_range(SUBTILES):
            row = _first_row(warp, ptx.lane() >> 2, subtile, SPEC)
            scales += (memory.load_two_integers(pipeline.fine_scales(smem, stage, word, SPEC) + 4 * row),)
    for step in gl.static_range(GROUPS // SUBTILES):
        b = tokens + (step // 2 * SPEC.tile.block_n * ROW_BYTES + step % 2 * 2 * STEP) // 16
        for subtile in gl.static_range(SUBTILES):
            a = _decode(codes[step * SUBTILES + subtile], scales[step // 2 * SUBTILES + subtile], step % 2)
            if len(codes) < GROUPS:
                codes += (_read_codes(smem, stage, warp, subtile, len(codes) // SUBTILES, SPEC),)
            sums = sums[:subtile] + (wgmma.add_from_registers(a, b, sums[subtile]),) + sums[subtile + 1 :]
            wgmma.wait(1)
    finished, flagged = (), ()
    for subtile in gl.static_range(SUBTILES):
        finished += (wgmma.finish(sums[subtile], 0),)
        for half in gl.static_range(2):
            words = ()
            for word in gl.static_range(WORDS):
                words += (scales[word * SUBTILES + subtile][half],)
            flagged += (decode.note_nans(nans[2 * subtile + half], words),)
    return finished, flagged


@gluon.jit
def _read_codes(
    smem: SmemArgs, stage: gl.tensor, warp: gl.tensor, SUBTILE: gl.constexpr, INDEX: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """The four words of this step in each of the thread's two rows. TMA has swizzled the tile."""
    PITCH: gl.constexpr = SPEC.mainloop.a_row_bytes
    rows = ()
    for half in gl.static_range(2):
        offset = (_first_row(warp, ptx.lane() >> 2, SUBTILE, SPEC) + half) * PITCH
        swizzled = offset ^ (offset >> 3 & PITCH - 16) ^ (16 * INDEX)
        rows += (memory.load_vector(pipeline.operands(smem, stage, SPEC) + swizzled),)
    return rows


@gluon.jit
def _decode(codes: gl.tuple, scales: gl.tuple, HALF: gl.constexpr) -> gl.tuple:
    """The eight A registers of a step, from its rows' codes and this HALF of their words of scales."""
    SCALES: gl.constexpr = 0xB3A2 if HALF else 0x9180
    factors = decode.fp4_factors(scales[0], SCALES), decode.fp4_factors(scales[1], SCALES)
    selector, a = 0xC480 + 0x1111 * (ptx.lane() & 3), ()
    for word in gl.static_range(4):
        for row in gl.static_range(2):
            a += (mma.multiply_by_half(decode.fp4_byte(codes[row][word], selector), factors[row], word // 2),)
    return a
