"""Epilogues: each warp stores its own 16 rows of one pass, and waits for no other warp."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.hopper.records import Memory, Output
from anygemm.gemm.hopper.schedulers import Place
from anygemm.primitives import sm90, wgmma


@gluon.jit
def store_direct(
    output: Output,
    chunks: gl.tuple,
    place: Place,
    memory: Memory,
    warp: gl.tensor,
    PASS: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """From registers to any strides."""
    for chunk in gl.static_range(len(chunks)):
        rows, columns = _coordinates(place, PASS * TILE.width + chunk * wgmma.CHUNK, TILE)
        values = _with_addends(chunks[chunk], output, place, rows, columns, TILE)
        inside = (rows < place.row_end) & (columns < place.column_end)
        gl.store(output.pointer + _offsets(rows, output.row_stride, columns, output.column_stride), values, inside)


@gluon.jit
def store_staged(
    output: Output,
    chunks: gl.tuple,
    place: Place,
    memory: Memory,
    warp: gl.tensor,
    PASS: gl.constexpr,
    TILE: gl.constexpr,
    ADD: gl.constexpr = False,
) -> None:
    """Through swizzled strips of shared memory and TMA, so that the warp does not wait for global memory."""
    DTYPE: gl.constexpr = output.pointer.dtype.element_ty
    SIZE: gl.constexpr = DTYPE.primitive_bitwidth // 8
    STRIP: gl.constexpr = TILE.strip(SIZE)
    PITCH: gl.constexpr = STRIP * SIZE
    staging = memory.staging + warp * (16 * TILE.width * SIZE)
    if SIZE == 2:
        offset = (sm90.lane() & 15) * PITCH + (sm90.lane() & 16)
    else:
        rows, columns = _coordinates(Place(0, 0, 0, 0), 0, TILE)
        offset = (rows & 15) * PITCH + columns * SIZE
    swizzled = offset ^ ((offset >> 3) & (PITCH - 16))

    sm90.wait_for_stores()
    for chunk in gl.static_range(len(chunks)):
        rows, columns = _coordinates(place, PASS * TILE.width + chunk * wgmma.CHUNK, TILE)
        values = _with_addends(chunks[chunk], output, place, rows, columns, TILE).to(DTYPE)
        strip, within = chunk * wgmma.CHUNK // STRIP, chunk * wgmma.CHUNK % STRIP
        destination = staging + (swizzled ^ (within * SIZE)) + strip * 16 * PITCH
        if SIZE == 2:
            wgmma.store_halves(values, destination)
        else:
            wgmma.store_floats(values, destination)
    sm90.publish_to_copy_engine()
    for first in gl.static_range(0, len(chunks) * wgmma.CHUNK, STRIP):
        column = place.column + PASS * TILE.width + first
        sm90.store_box(output.map, place.row + 16 * warp, column, staging + first * 16 * SIZE, ADD)
    sm90.commit_stores()


@gluon.jit
def add_staged(
    output: Output,
    chunks: gl.tuple,
    place: Place,
    memory: Memory,
    warp: gl.tensor,
    PASS: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Add to an FP32 output in L2. Each element gets one addition, so the result is repeatable."""
    store_staged(output, chunks, place, memory, warp, PASS, TILE, True)


@gluon.jit
def _coordinates(place: Place, FIRST: gl.constexpr, TILE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = wgmma.layout(TILE.rows)
    rows = place.row + gl.arange(0, TILE.rows, gl.SliceLayout(1, LAYOUT))
    columns = place.column + gl.arange(0, wgmma.CHUNK, gl.SliceLayout(0, LAYOUT)) + FIRST
    return rows[:, None], columns[None, :]


@gluon.jit
def _with_addends(
    values: gl.tensor, output: Output, place: Place, rows: gl.tensor, columns: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    if output.bias is not None:
        along, end = (rows, place.row_end) if TILE.swapped else (columns, place.column_end)
        values += gl.load(output.bias + along.to(gl.int64) * output.bias_stride, along < end).to(gl.float32)
    if output.addend is not None:
        inside = (rows < place.row_end) & (columns < place.column_end)
        offsets = _offsets(rows, output.addend_row_stride, columns, output.addend_column_stride)
        values += gl.load(output.addend + offsets, inside).to(gl.float32)
    return values


@gluon.jit
def _offsets(rows: gl.tensor, row_stride: gl.tensor, columns: gl.tensor, column_stride: gl.tensor) -> gl.tensor:
    return rows.to(gl.int64) * row_stride + columns.to(gl.int64) * column_stride
