"""Fill a stage by `cp.async`. What lies past an operand's end arrives as zeros, and is not read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.ampere.arguments import Sources, TokenArgs, WeightArgs, WorkTile
from anygemm.primitives import memory, ptx


@gluon.jit
def place(row: gl.tensor, vector: gl.tensor, PITCH: gl.constexpr, FOLDS: gl.constexpr) -> gl.tensor:
    """The offset of a row's 16-byte vector. The swizzle gives the lanes that load together different banks.

    FOLDS is for quads whose runs span two 128-byte lines. A vector's bits each flip a fixed set of the offset's.
    """
    swizzle = (((row & 1) * 5) ^ (row & 2)) & (PITCH // 16 - 1)
    if FOLDS:
        swizzle ^= (vector >> 2) & 2
    return row * PITCH + ((vector ^ swizzle) << 4)


@gluon.jit
def locate(tokens: TokenArgs, weights: WeightArgs, tile: WorkTile, SPEC: gl.constexpr) -> Sources:
    TOKENS: gl.constexpr = SPEC.tokens
    ROWS: gl.constexpr = SPEC.rows
    THREADS: gl.constexpr = SPEC.threads
    thread, token_rows, scale_rows = ptx.thread(), (), ()
    for first in gl.static_range(0, TOKENS, THREADS // SPEC.token_lanes):
        token = first + thread // SPEC.token_lanes
        if tokens.sources is None:
            token_rows += (gl.where(token < tile.tokens, tile.first_token + token, -1),)
        else:
            token_rows += (memory.load_global_index(tokens.sources + tile.first_token + token, token < tile.tokens),)

    expert_scales = (tile.expert >> weights.scale_expert_shift).to(gl.int64) * weights.scale_expert_stride
    for first in gl.static_range(0, ROWS, THREADS * SPEC.scale_rows):
        in_tile = (first + thread * SPEC.scale_rows) % ROWS
        row = gl.minimum(tile.first_column + in_tile % SPEC.columns, weights.columns - 1)
        row += in_tile // SPEC.columns * weights.columns
        offset = (row >> weights.scale_row_shift).to(gl.int64) * weights.scale_row_stride
        scale_rows += (weights.scales + expert_scales + offset,)

    row = tile.first_column + thread // SPEC.weight_lanes
    return Sources(
        weights.data + tile.expert.to(gl.int64) * weights.expert_stride + row.to(gl.int64) * weights.stride,
        weights.stride,
        weights.columns - row,
        weights.columns,
        tokens.data,
        tokens.stride,
        token_rows,
        scale_rows,
        weights.scale_k_stride,
        weights.scale_k_shift,
        tile.k_end,
    )


@gluon.jit
def start(sources: Sources, slot: gl.tensor, position: gl.tensor, HEIGHT: gl.constexpr, SPEC: gl.constexpr) -> None:
    """Start copying the stage at this position along K, as one group. With no branch, it can overlap MMAs."""
    _copy_stage(sources, slot, position, HEIGHT, SPEC)
    memory.cp_async_commit()


@gluon.jit
def start_if_inside(
    sources: Sources, slot: gl.tensor, position: gl.tensor, HEIGHT: gl.constexpr, SPEC: gl.constexpr
) -> None:
    """Likewise, but the group is empty past the end of K."""
    if position < sources.k_end:
        _copy_stage(sources, slot, position, HEIGHT, SPEC)
    memory.cp_async_commit()


@gluon.jit
def _copy_stage(
    sources: Sources, slot: gl.tensor, position: gl.tensor, HEIGHT: gl.constexpr, SPEC: gl.constexpr
) -> None:
    stage = memory.smem_base() + slot
    _copy_weights(sources, stage, position, SPEC)
    _copy_scales(sources, stage + SPEC.scales_offset, position, SPEC)
    _copy_tokens(sources, stage + SPEC.tokens_offset, position, HEIGHT, SPEC)


@gluon.jit
def _copy_weights(sources: Sources, stage: gl.tensor, position: gl.tensor, SPEC: gl.constexpr) -> None:
    LANES: gl.constexpr = SPEC.weight_lanes
    PITCH: gl.constexpr = SPEC.weight_pitch
    ROWS: gl.constexpr = SPEC.rows
    SHIFT: gl.constexpr = 1 if SPEC.is_fp4 else 0
    own = stage + place(ptx.thread() // LANES, ptx.thread() % LANES, PITCH, False)
    for across in gl.static_range(0, PITCH, 16 * LANES):
        byte = (position >> SHIFT) + across + 16 * (ptx.thread() % LANES)
        data, left = sources.weights + byte, gl.where(byte < sources.k_end >> SHIFT, sources.rows_left, 0)
        for first in gl.static_range(0, ROWS, SPEC.threads // LANES):
            row = first % SPEC.columns + first // SPEC.columns * sources.gate_rows
            is_past = left <= first % SPEC.columns
            memory.cp_async_vector(
                own + (first * PITCH + across), data, row, sources.weight_stride, is_past, PITCH < 256
            )


@gluon.jit
def _copy_tokens(
    sources: Sources, stage: gl.tensor, position: gl.tensor, HEIGHT: gl.constexpr, SPEC: gl.constexpr
) -> None:
    LANES: gl.constexpr = SPEC.token_lanes
    PITCH: gl.constexpr = SPEC.token_pitch
    PASS: gl.constexpr = SPEC.threads // LANES
    own = stage + place(ptx.thread() // LANES, ptx.thread() % LANES, PITCH, SPEC.run == 32)
    for across in gl.static_range(0, PITCH, 16 * LANES):
        column = position + across // 2 + 8 * (ptx.thread() % LANES)
        data = sources.tokens + 2 * column.to(gl.int64)
        dead = ptx.pinned(gl.where(column < sources.k_end, -1, 0x7FFFFFFF))  # One comparison then tests both ends.
        for first in gl.static_range(0, HEIGHT, PASS):
            row = sources.token_rows[first // PASS]
            memory.cp_async_vector(own + (first * PITCH + across), data, row, sources.token_stride, row <= dead)


@gluon.jit
def _copy_scales(sources: Sources, stage: gl.tensor, position: gl.tensor, SPEC: gl.constexpr) -> None:
    """A block past the end of K has the last one's scales."""
    WORDS: gl.constexpr = SPEC.scale_words
    ROWS: gl.constexpr = SPEC.rows // SPEC.scale_rows
    THREADS: gl.constexpr = SPEC.threads
    for first in gl.static_range(0, WORDS, THREADS):
        block = first // ROWS + ptx.thread() // ROWS
        column = gl.minimum(position + block * SPEC.scale_depth, sources.k_end - 1) >> sources.scale_k_shift
        source = sources.scale_rows[first % ROWS // THREADS] + column.to(gl.int64) * sources.scale_k_stride
        memory.cp_async_word(stage + 4 * ptx.thread() + 4 * first, source, ptx.thread() < WORDS - first)
