"""Epilogues: each warp stores its own 16 rows of one pass, and waits for no other warp."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.hopper.arguments import (
    GatedOutputArgs,
    OutputArgs,
    SmemArgs,
)
from anygemm.gemm.backends.hopper.device.records import WorkTile
from anygemm.primitives import sm90, wgmma
from anygemm.primitives.gating import gated


@gluon.jit
def store_direct(
    output: OutputArgs,
    totals: gl.tuple,
    place: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    PASS: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """From registers to any strides."""
    FIRST: gl.constexpr = PASS * SPEC.tile.step_n
    place = _of_pass(place, PASS, SPEC)
    chunks, pointer = _with_zero_tail(totals[PASS], place, warp, SPEC), output.pointer
    if output.expert_stride is not None:
        pointer += place.expert.to(gl.int64) * output.expert_stride
    rows, columns = _coordinates(place.row, place.column, SPEC)
    pointers = pointer + _offsets(rows, output.row_stride, columns, output.column_stride)
    for first in gl.static_range(FIRST, FIRST + SPEC.tile.subtile_n, wgmma.CHUNK):
        values = _finished(chunks[(first - FIRST) // wgmma.CHUNK], output, place, first, SPEC)
        gl.store(pointers + _skip(first, output.column_stride), values, _is_written(place, first, SPEC))


@gluon.jit
def store_tma(
    output: OutputArgs,
    totals: gl.tuple,
    place: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    PASS: gl.constexpr,
    SPEC: gl.constexpr,
    ADD: gl.constexpr = False,
) -> None:
    """Through swizzled strips of shared memory and TMA, so that the warp does not wait for global memory."""
    DTYPE: gl.constexpr = output.pointer.dtype.element_ty
    SIZE: gl.constexpr = DTYPE.primitive_bitwidth // 8
    IN_PAIRS: gl.constexpr = SIZE == 4 and SPEC.operands.separate_scales  # Others lack the registers.
    FIRST: gl.constexpr = PASS * SPEC.tile.step_n
    place = _of_pass(place, PASS, SPEC)
    if not SPEC.grouping.is_grouped or place.row + 16 * warp < place.padded_end:
        chunks, first = _with_zero_tail(totals[PASS], place, warp, SPEC), place.column + FIRST
        # Adding this 0 keeps the addresses from being held between tiles, for which a stacked tile lacks registers.
        lane = sm90.lane() + (place.row >> 31 if SPEC.tile.stacked else 0)
        sm90.tma_store_wait()
        for chunk in gl.static_range(0, len(chunks), 2 if IN_PAIRS else 1):
            values = _finished(chunks[chunk], output, place, FIRST + chunk * wgmma.CHUNK, SPEC)
            address = _staging_address(smem, warp, lane, chunk, SIZE, SPEC)
            if SIZE == 2:
                wgmma.store_halves(values.to(DTYPE), address)
            elif IN_PAIRS:  # Odd rows store a strip's second chunk first, or they would meet even ones in the banks.
                second = _finished(chunks[chunk + 1], output, place, FIRST + (chunk + 1) * wgmma.CHUNK, SPEC)
                odd = lane >> 2 & 1
                wgmma.store_floats(gl.where(odd != 0, second, values), address ^ (odd * 64))
                wgmma.store_floats(gl.where(odd != 0, values, second), address ^ (odd * 64) ^ 64)
            else:
                wgmma.store_floats(values, address)
        matrix = () if output.expert_stride is None else (place.expert,)
        gaps = () if output.gap_period is None else (output.gap_period, output.gap_start, output.gap_width)
        _send_strips(output.tensor_map, first, gaps, (place.row + 16 * warp,) + matrix, smem, warp, SIZE, ADD, SPEC)


@gluon.jit
def store_gated(
    output: GatedOutputArgs,
    totals: gl.tuple,
    place: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    PASS: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Join the two passes by the activation, and store each row's 128 results in FP8 with one scale."""
    FORM: gl.constexpr = SPEC.grouping.gating
    if PASS == 0 and place.row + 16 * warp < place.row_end:
        gates, ups = totals
        chunks = ()
        for chunk in gl.static_range(len(gates)):
            chunks += (gated(gates[chunk], ups[chunk], output.alpha, output.beta, output.clamp, FORM),)
        scale = wgmma.largest_in_rows(chunks, output.min_amax) * (1 / 448)
        factor = gl.fdiv(1.0, scale)[:, None]
        sm90.tma_store_wait()
        for chunk in gl.static_range(len(chunks)):
            wgmma.store_codes(chunks[chunk] * factor, _staging_address(smem, warp, sm90.lane(), chunk, 1, SPEC))
        _send_strips(output.tensor_map, place.column, (), (place.row + 16 * warp,), smem, warp, 1, False, SPEC)
        rows = place.row + gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, wgmma.layout(SPEC.tile.subtile_m)))
        offsets = _offsets(
            rows, output.scale_row_stride, place.column // SPEC.tile.subtile_n, output.scale_column_stride
        )
        gl.store(output.scales + offsets, scale, rows < place.row_end)


@gluon.jit
def add_tma(
    output: OutputArgs,
    totals: gl.tuple,
    place: WorkTile,
    smem: SmemArgs,
    warp: gl.tensor,
    PASS: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Add to an FP32 output in L2. Each element gets one addition, so the result is repeatable."""
    store_tma(output, totals, place, smem, warp, PASS, SPEC, True)


@gluon.jit
def _staging_address(
    smem: SmemArgs, warp: gl.tensor, lane: gl.tensor, CHUNK: gl.constexpr, SIZE: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """Where a chunk goes: each lane's address, or in FP32 each element's."""
    STRIP: gl.constexpr = SPEC.tile.store_box_n(SIZE)
    PITCH: gl.constexpr = STRIP * SIZE
    if SIZE == 2:
        offset = (lane & 15) * PITCH + (lane & 16)
    elif SIZE == 1:
        offset = (lane >> 2) * PITCH + (lane & 3) * 2
    else:
        rows, columns = _coordinates(
            lane >> 5 if SPEC.tile.stacked else 0, 0, SPEC
        )  # 0 either way, as in `store_staged`.
        offset = (rows & 15) * PITCH + columns * SIZE
    swizzled = offset ^ ((offset >> 3) & (PITCH - 16))
    strip, within = CHUNK * wgmma.CHUNK // STRIP, CHUNK * wgmma.CHUNK % STRIP
    return smem.staging + warp * (16 * SPEC.tile.subtile_n * SIZE) + (swizzled ^ (within * SIZE)) + strip * 16 * PITCH


@gluon.jit
def _send_strips(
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
    STRIP: gl.constexpr = SPEC.tile.store_box_n(SIZE)
    WIDTH: gl.constexpr = SPEC.tile.subtile_n
    sm90.fence_proxy_before_tma_store()
    for first in gl.static_range(0, WIDTH, STRIP):
        destination = column + first
        if len(gaps) > 0:
            period, start, width = gaps
            destination += (destination + period - start) // period * width
        sm90.tma_store(MAP, (destination,) + row, smem.staging + (warp * WIDTH + first) * (16 * SIZE), ADD)
    sm90.tma_store_commit()


@gluon.jit
def _with_zero_tail(chunks: gl.tuple, place: WorkTile, warp: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    if SPEC.grouping.is_grouped and (SPEC.tile.swap_ab or place.row_end < place.row + 16 * warp + 16):
        rows, columns = _coordinates(place.row, place.column, SPEC)
        cleared = ()
        for chunk in gl.static_range(len(chunks)):
            is_live = columns < place.column_end - chunk * wgmma.CHUNK if SPEC.tile.swap_ab else rows < place.row_end
            cleared += (gl.where(is_live, chunks[chunk], 0.0),)
        chunks = cleared
    return chunks


@gluon.jit
def _of_pass(place: WorkTile, PASS: gl.constexpr, SPEC: gl.constexpr) -> WorkTile:
    """With the first row of a stacked pass."""
    return WorkTile(place.row + PASS * SPEC.tile.step_m, *place[1:])


@gluon.jit
def _is_written(place: WorkTile, FIRST: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """For the chunk that starts at the tile's column FIRST."""
    rows, columns = _coordinates(place.row, place.column, SPEC)
    row_end, column_end = (
        (place.row_end, place.padded_end) if SPEC.tile.swap_ab else (place.padded_end, place.column_end)
    )
    return (rows < row_end) & (columns < column_end - FIRST)


@gluon.jit
def _coordinates(row: gl.tensor, column: gl.tensor, SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Those of a chunk with this corner."""
    LAYOUT: gl.constexpr = wgmma.layout(SPEC.tile.subtile_m)
    rows = row + gl.arange(0, SPEC.tile.subtile_m, gl.SliceLayout(1, LAYOUT))
    columns = column + gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def _finished(
    values: gl.tensor, output: OutputArgs, place: WorkTile, FIRST: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """With alpha, bias and addend, for the chunk that starts at the tile's column FIRST."""
    rows, columns = _coordinates(place.row, place.column, SPEC)
    if output.alpha is not None:
        values *= output.alpha
    if output.bias is not None:
        if SPEC.tile.swap_ab:
            bias = gl.load(output.bias + rows.to(gl.int64) * output.bias_stride, rows < place.row_end)
        else:
            biases = output.bias + columns.to(gl.int64) * output.bias_stride
            bias = gl.load(biases + _skip(FIRST, output.bias_stride), columns < place.column_end - FIRST)
        values += bias.to(gl.float32)
    if output.addend is not None:
        addends = output.addend
        if output.addend_expert_stride is not None:
            addends += place.expert.to(gl.int64) * output.addend_expert_stride
        addends += _offsets(rows, output.addend_row_stride, columns, output.addend_column_stride)
        inside = _is_written(place, FIRST, SPEC)
        values += gl.load(addends + _skip(FIRST, output.addend_column_stride), inside).to(gl.float32)
    return values


@gluon.jit
def _skip(COLUMNS: gl.constexpr, stride: gl.tensor) -> gl.tensor:
    """Added to the first chunk's pointers, which serve all chunks: each one's own would not fit the registers."""
    return gl.cast(stride, gl.int64) * COLUMNS


@gluon.jit
def _offsets(rows: gl.tensor, row_stride: gl.tensor, columns: gl.tensor, column_stride: gl.tensor) -> gl.tensor:
    return rows.to(gl.int64) * row_stride + columns.to(gl.int64) * column_stride
