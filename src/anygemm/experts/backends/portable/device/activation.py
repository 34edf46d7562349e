"""The activation of the experts' live rows in plain Triton."""

import triton
import triton.language as tl

from anygemm.formats.backends.portable.device.kernels import quantize_tile
from anygemm.gemm.device.segments import entry, live_ends, read_segment
from anygemm.gemm.layout import Layout
from anygemm.primitives.dependent_launch import start_next_grid, wait_for_previous_grid
from anygemm.primitives.gating import gated
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def activate_rows(
    gate_up: Matrices,
    bias: Matrices,
    data: Matrices,
    scales: Matrices,
    layout: Layout,
    columns: tl.tensor,
    padded_columns: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    clamp: tl.tensor,
    floor: tl.tensor,
    awaits_only_rows: tl.tensor,
    KIND: tl.constexpr,
    FORM: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A persistent kernel over the live tiles, so dead rows cost nothing. With no KIND of layout, all rows are live.

    A segment is one expert's rows, or one aligned block of them. A prefix sum of tile counts finds a tile's own.
    GATES are "first" in a row, "interleaved" with the ups, or None. `bias` has a row for each expert.
    """
    if awaits_only_rows != 0:  # It finds its first tile, and the next kernel starts, while the previous one runs.
        start_next_grid(ARCH)
    else:
        wait_for_previous_grid(ARCH)
    index = tl.program_id(0)
    for start in range(0, 1 if KIND is None else layout.segments, SEGMENTS):
        if KIND is None:
            tiles_per_matrix = tl.cdiv(layout.rows, ROWS) * layout.across
            tiles = layout.segments * tiles_per_matrix
        else:
            _, firsts, ends, reaches = read_segment(layout, start + tl.arange(0, SEGMENTS), KIND)
            ends = live_ends(layout, firsts, reaches) if KIND == "row_experts" else tl.minimum(ends, reaches)
            tile_ends = tl.cumsum(tl.cdiv(ends - firsts, ROWS) * layout.across, 0)
            tiles = tl.max(tile_ends)
        while index < tiles:
            if KIND is None:
                batch, within, first, end = index // tiles_per_matrix, index % tiles_per_matrix, 0, layout.rows
            else:
                is_before = tile_ends <= index
                segment = tl.sum(is_before.to(tl.int32))
                if KIND == "row_experts":
                    batch, first = 0, (start + segment) * layout.alignment
                    end = tl.sum(tl.where(tl.arange(0, SEGMENTS) == segment, ends, 0))
                else:
                    batch, first, end, _reach = read_segment(layout, start + segment, KIND)
                within = index - tl.max(tl.where(is_before, tile_ends, 0))
            row = first + within // layout.across * ROWS + tl.arange(0, ROWS)[:, None]
            is_live = row < end
            column_tile = within % layout.across
            column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            if GATES == "interleaved":
                source, width = column_tile * (2 * COLUMNS) + tl.arange(0, 2 * COLUMNS)[None, :], 2 * columns
            else:
                source, width = column, columns
            gates, mask = address(gate_up, batch, row, source), is_live & (source < width)
            if awaits_only_rows != 0:
                wait_for_previous_grid(ARCH)
            gate, up = tl.load(gates, mask, other=0.0), 1.0
            if GATES == "first":
                up = tl.load(gates + tl.cast(columns, tl.int64) * gate_up.column_stride, mask, other=0.0)
            gate, up = gate.to(tl.float32), tl.cast(up, tl.float32)
            if bias is not None:
                if KIND is None:
                    expert = 0
                elif KIND == "row_experts":
                    expert = entry(layout, first)
                else:
                    expert = start + segment
                gate += tl.load(address(bias, 0, expert, source), source < width, other=0.0).to(tl.float32)
                if GATES == "first":
                    up += tl.load(address(bias, 0, expert, columns + source), source < width, other=0.0).to(tl.float32)
            if GATES == "interleaved":
                gate, up = tl.split(gate.reshape(ROWS, COLUMNS, 2))
            values = gated(gate, up, alpha, beta, clamp, FORM)
            if scales is not None:
                values, scale = quantize_tile(values, floor, 1, BLOCK, POWER_OF_TWO, ARCH)
            # A gate of zero gives zero in every form, which fills the padded columns.
            tl.store(address(data, batch, row, column), values, is_live & (column < padded_columns))
            if scales is not None:
                block = column_tile * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
                tl.store(address(scales, batch, row, block), scale, is_live & (block * BLOCK < columns))
            index += tl.num_programs(0)
        index -= tiles
    if tl.program_id(0) == 0:  # It may have had no tile, and the next kernel waits only for this one.
        wait_for_previous_grid(ARCH)
