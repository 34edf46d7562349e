"""Epilogues. Each warp stores its own 16 rows of one subtile, and waits for no other warp.

All take the same arguments. When one is called for a subtile, the later subtiles' accumulators are still intact.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import GatedOutputArgs, OutputArgs, SmemArgs, WeightOnlyOutputArgs
from anygemm.gemm.backends.hopper.device.fp4 import weight_only
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.gemm.backends.hopper.spec import smem as smem_spec
from anygemm.primitives import memory, ptx, sm90, wgmma
from anygemm.primitives.gating import gated

TRANSPOSED_BYTES = gl.constexpr(smem_spec.TRANSPOSED_BYTES)


@gluon.jit
def store_direct(
    output: OutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Store from registers, for swap-AB and for outputs that TMA cannot address."""
    FIRST: gl.constexpr = SUBTILE * SPEC.tile.step_n
    tile = _at_subtile(tile, SUBTILE, SPEC)
    chunks, pointer = _zero_padding(accumulators[SUBTILE], tile, warp, SPEC), output.pointer
    if output.expert_stride is not None:
        pointer += tile.expert.to(gl.int64) * output.expert_stride
    rows, columns = _coordinates(tile.row, tile.column, SPEC)
    pointers = pointer + _offsets(rows, output.row_stride, columns, output.column_stride)
    for first in gl.static_range(FIRST, FIRST + SPEC.tile.subtile_n, wgmma.CHUNK):
        values = _apply_terms(chunks[(first - FIRST) // wgmma.CHUNK], output, tile, first, SPEC)
        gl.store(pointers + _column_offset(first, output.column_stride), values, _store_mask(tile, first, SPEC))


@gluon.jit
def store_transposed(
    output: OutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """With swap-AB and aligned 16-bit rows: turn each chunk in shared memory, so that a lane stores 8 features."""
    DTYPE: gl.constexpr = output.pointer.dtype.element_ty
    lane, pointer, chunks = ptx.lane(), output.pointer, accumulators[SUBTILE]
    if output.expert_stride is not None:
        pointer += tile.expert.to(gl.int64) * output.expert_stride
    token, feature = tile.column + (lane >> 1), tile.row + 16 * warp + 8 * (lane & 1)
    pointer += token.to(gl.int64) * output.column_stride + feature
    stored, live = gl.where(feature < tile.row_end, tile.padded_end - token, 0), tile.column_end - token
    # Each 8x8 matrix takes 128 bytes. The second of a token's two is rotated by half, for the banks.
    staging = smem.staging + warp * TRANSPOSED_BYTES
    written = staging + (16 * lane ^ 8 * (lane & 8))
    read = staging + (16 * (lane & 16) + 8 * (lane & 14) ^ (lane & 1) * (128 + 64))
    for first in gl.static_range(0, len(chunks) * wgmma.CHUNK, wgmma.CHUNK):
        if tile.column + first < tile.padded_end:
            values = _apply_terms(chunks[first // wgmma.CHUNK], output, tile, first, SPEC)
            ptx.sync_warp()
            wgmma.store_halves(values.to(DTYPE), written, TRANSPOSED=True)
            ptx.sync_warp()
            words, kept = memory.load_vector(read), ()
            for word in gl.static_range(4):
                kept += (gl.where(live > first, words[word], 0),)
            memory.store_global_words(pointer + _column_offset(first, output.column_stride), kept, stored > first)


@gluon.jit
def store_tma(
    output: OutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
    ADD: gl.constexpr = False,
) -> None:
    """Store through a swizzled staging buffer and TMA, so that the warp does not wait for global memory."""
    DTYPE: gl.constexpr = output.pointer.dtype.element_ty
    SIZE: gl.constexpr = DTYPE.primitive_bitwidth // 8
    IN_PAIRS: gl.constexpr = SIZE == 4 and SPEC.operands.separate_scales  # Other kernels lack the registers.
    FIRST: gl.constexpr = SUBTILE * SPEC.tile.step_n
    tile = _at_subtile(tile, SUBTILE, SPEC)
    if not SPEC.grouping.is_grouped or tile.row + 16 * warp < tile.padded_end:
        chunks, first = _zero_padding(accumulators[SUBTILE], tile, warp, SPEC), tile.column + FIRST
        # The shift gives 0. It stops the compiler from keeping addresses across tiles, which a stacked tile spills.
        lane = ptx.lane() + (tile.row >> 31 if SPEC.tile.stacked else 0)
        sm90.tma_store_wait()
        for chunk in gl.static_range(0, len(chunks), 2 if IN_PAIRS else 1):
            values = _apply_terms(chunks[chunk], output, tile, FIRST + chunk * wgmma.CHUNK, SPEC)
            address = _staging_address(smem, warp, lane, chunk, SIZE, SPEC)
            if SIZE == 2:
                wgmma.store_halves(values.to(DTYPE), address)
            elif IN_PAIRS:  # Odd rows store the second of two chunks first, which avoids bank conflicts.
                second = _apply_terms(chunks[chunk + 1], output, tile, FIRST + (chunk + 1) * wgmma.CHUNK, SPEC)
                odd = lane >> 2 & 1
                wgmma.store_floats(gl.where(odd != 0, second, values), address ^ (odd * 64))
                wgmma.store_floats(gl.where(odd != 0, values, second), address ^ (odd * 64) ^ 64)
            else:
                wgmma.store_floats(values, address)
        matrix = () if output.expert_stride is None else (tile.expert,)
        gaps = () if output.gap_period is None else (output.gap_period, output.gap_start, output.gap_width)
        _issue_stores(output.tensor_map, first, gaps, (tile.row + 16 * warp,) + matrix, smem, warp, SIZE, ADD, SPEC)


@gluon.jit
def store_gated(
    output: GatedOutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Apply the activation to the gates and the ups, and store each row's 128 results in FP8 with one scale."""
    FORM: gl.constexpr = SPEC.grouping.gating
    if SUBTILE == 0 and tile.row + 16 * warp < tile.row_end:
        gates, ups = accumulators
        chunks = ()
        for chunk in gl.static_range(len(gates)):
            chunks += (gated(gates[chunk], ups[chunk], output.alpha, output.beta, output.clamp, FORM),)
        scale = wgmma.largest_in_rows(chunks, output.min_amax) * (1 / 448)
        factor = gl.fdiv(1.0, scale)[:, None]
        sm90.tma_store_wait()
        for chunk in gl.static_range(len(chunks)):
            wgmma.store_codes(chunks[chunk] * factor, _staging_address(smem, warp, ptx.lane(), chunk, 1, SPEC))
        _issue_stores(output.tensor_map, tile.column, (), (tile.row + 16 * warp,), smem, warp, 1, False, SPEC)
        rows = tile.row + wgmma.row_numbers(SPEC.tile.subtile_m)
        offsets = _offsets(
            rows, output.scale_row_stride, tile.column // SPEC.tile.subtile_n, output.scale_column_stride
        )
        gl.store(output.scales + offsets, scale, rows < tile.row_end)


@gluon.jit
def store_weight_only(
    output: WeightOnlyOutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Store all subtiles at once, from registers. A thread's features are neighbours, so it writes whole words."""
    FORM: gl.constexpr = SPEC.grouping.gating
    PAIRS: gl.constexpr = SPEC.features // SPEC.tile.subtile_m
    if SUBTILE == 0:
        quad, first_token = ptx.lane() >> 2, tile.column + 2 * (ptx.lane() & 3)
        feature = tile.row + 2 * PAIRS * (8 * warp + quad)
        live = gl.where(feature < tile.row_end, tile.column_end - first_token, 0)
        offset = first_token.to(gl.int64) * output.stride + 2 * feature.to(gl.int64)
        biases = () if output.bias is None else weight_only.load_by_row(output.bias, output.bias_stride, tile, SPEC)
        for chunk in gl.static_range(len(accumulators[0])):
            if tile.column + chunk * wgmma.CHUNK < tile.column_end:
                values = ()
                for subtile in gl.static_range(len(accumulators)):
                    sums = accumulators[subtile][chunk]
                    values += (sums if output.bias is None else sums + biases[subtile],)
                if FORM is not None:
                    values = (gated(*values, output.alpha, output.beta, output.clamp, FORM),)
                address = output.pointer.to(gl.int64) + offset + _column_offset(chunk * wgmma.CHUNK, output.stride)
                pointer = address.to(output.pointer.dtype)
                wgmma.store_columns(values, pointer, output.stride, live - chunk * wgmma.CHUNK, quad & 2)


@gluon.jit
def add_tma(
    output: OutputArgs,
    accumulators: gl.tuple,
    tile: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    SUBTILE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Add to an FP32 output by a TMA reduction. Each element gets one addition, so the result is repeatable."""
    store_tma(output, accumulators, tile, smem, warp, SUBTILE, SPEC, True)


@gluon.jit
def _staging_address(
    smem: SmemArgs, warp: gl.tensor, lane: gl.tensor, CHUNK: gl.constexpr, SIZE: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """Where a chunk goes in the staging buffer: an address for each lane, or in FP32 for each element."""
    BOX_N: gl.constexpr = SPEC.tile.store_box_n(SIZE)
    PITCH: gl.constexpr = BOX_N * SIZE
    if SIZE == 2:
        offset = (lane & 15) * PITCH + (lane & 16)
    elif SIZE == 1:
        offset = (lane >> 2) * PITCH + (lane & 3) * 2
    else:
        rows, columns = _coordinates(lane >> 5 if SPEC.tile.stacked else 0, 0, SPEC)  # 0 either way, as in `store_tma`.
        offset = (rows & 15) * PITCH + columns * SIZE
    swizzled = offset ^ ((offset >> 3) & (PITCH - 16))
    box, within = CHUNK * wgmma.CHUNK // BOX_N, CHUNK * wgmma.CHUNK % BOX_N
    return smem.staging + warp * (16 * SPEC.tile.subtile_n * SIZE) + (swizzled ^ (within * SIZE)) + box * 16 * PITCH


@gluon.jit
def _issue_stores(
    MAP: gl.constexpr,
    column: gl.tensor,
    gaps: gl.tuple,
    row: gl.tuple,
    smem: SmemArgs,
    warp: gl.tensor,
    SIZE: gl.constexpr,
    ADD: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Start the TMA stores of the warp's staged rows. `row` has the matrix too, where there are several."""
    BOX_N: gl.constexpr = SPEC.tile.store_box_n(SIZE)
    WIDTH: gl.constexpr = SPEC.tile.subtile_n
    sm90.fence_proxy_before_tma_store()
    for first in gl.static_range(0, WIDTH, BOX_N):
        destination = column + first
        if len(gaps) > 0:
            period, start, width = gaps
            destination += (destination + period - start) // period * width
        sm90.tma_store(MAP, (destination,) + row, smem.staging + (warp * WIDTH + first) * (16 * SIZE), ADD)
    sm90.tma_store_commit()


@gluon.jit
def _zero_padding(chunks: gl.tuple, tile: WorkTile, warp: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """Clear the results of the tokens after an expert's last live one, which were computed from stale data."""
    if SPEC.grouping.is_grouped and (SPEC.tile.swap_ab or tile.row_end < tile.row + 16 * warp + 16):
        rows, columns = _coordinates(tile.row, tile.column, SPEC)
        cleared = ()
        for chunk in gl.static_range(len(chunks)):
            is_live = columns < tile.column_end - chunk * wgmma.CHUNK if SPEC.tile.swap_ab else rows < tile.row_end
            cleared += (gl.where(is_live, chunks[chunk], 0.0),)
        chunks = cleared
    return chunks


@gluon.jit
def _at_subtile(tile: WorkTile, SUBTILE: gl.constexpr, SPEC: gl.constexpr) -> WorkTile:
    """The tile with `row` moved to the first row of a stacked subtile."""
    return WorkTile(tile.row + SUBTILE * SPEC.tile.step_m, *tile[1:])


@gluon.jit
def _store_mask(tile: WorkTile, FIRST: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Which elements to store of the chunk that starts at the tile's column FIRST."""
    rows, columns = _coordinates(tile.row, tile.column, SPEC)
    row_end, column_end = (tile.row_end, tile.padded_end) if SPEC.tile.swap_ab else (tile.padded_end, tile.column_end)
    return (rows < row_end) & (columns < column_end - FIRST)


@gluon.jit
def _coordinates(row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and the columns of the chunk that starts here."""
    LAYOUT: gl.constexpr = wgmma.layout(SPEC.tile.subtile_m)
    rows = row + gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, LAYOUT))
    columns = column + gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _apply_terms(
    values: gl.tensor, output: OutputArgs, tile: WorkTile, FIRST: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """Apply channel scales, alpha, bias and addend to the chunk that starts at the tile's column FIRST."""
    rows, columns = _coordinates(tile.row, tile.column, SPEC)
    if output.channel_scales is not None:
        scales = output.channel_scales
        if output.channel_expert_stride is not None:
            scales += (tile.expert >> output.channel_expert_shift).to(gl.int64) * output.channel_expert_stride
        values *= _load_by_feature(scales, output.channel_stride, tile, FIRST, SPEC)
    if output.alpha is not None:
        values *= output.alpha
    if output.bias is not None:
        values += _load_by_feature(output.bias, output.bias_stride, tile, FIRST, SPEC).to(gl.float32)
    if output.addend is not None:
        addends = output.addend
        if output.addend_expert_stride is not None:
            addends += tile.expert.to(gl.int64) * output.addend_expert_stride
        addends += _offsets(rows, output.addend_row_stride, columns, output.addend_column_stride)
        inside = _store_mask(tile, FIRST, SPEC)
        values += gl.load(addends + _column_offset(FIRST, output.addend_column_stride), inside).to(gl.float32)
    return values


@gluon.jit
def _load_by_feature(
    vector: gl.tensor, stride: gl.tensor, tile: WorkTile, FIRST: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """A chunk's part of a vector that has a number for each row of the weights."""
    rows, columns = _coordinates(tile.row, tile.column, SPEC)
    if SPEC.tile.swap_ab:
        values = gl.load(vector + rows.to(gl.int64) * stride, rows < tile.row_end)
    else:
        pointers = vector + columns.to(gl.int64) * stride
        values = gl.load(pointers + _column_offset(FIRST, stride), columns < tile.column_end - FIRST)
    return values


@gluon.jit
def _column_offset(COLUMNS: gl.constexpr, stride: gl.tensor) -> gl.tensor:
    """This is added to the first chunk's pointers, as separate pointers for each chunk would not fit the registers."""
    return gl.cast(stride, gl.int64) * COLUMNS


@gluon.jit
def _offsets(rows: gl.tensor, row_stride: gl.tensor, columns: gl.tensor, column_stride: gl.tensor) -> gl.tensor:
    return rows.to(gl.int64) * row_stride + columns.to(gl.int64) * column_stride
