"""Read a grouped layout, in Triton and Gluon kernels alike. Whatever it holds, the rows lie inside the matrix."""

import triton
import triton.language as tl

from anygemm.gemm.layout import Layout


@triton.jit
def read_segment(
    layout: Layout, segment: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A segment's expert, first row, end of live rows, and reach: the end of the rows to write.

    A dead segment, or one past the last, reaches only to its first row. With "row_experts" the end is the reach,
    and `entry` tells which rows are live.
    """
    exists = segment < layout.segments
    segment = tl.minimum(segment, layout.segments - 1)
    if KIND == "row_experts":
        first = segment * layout.alignment
        expert = entry(layout, first)
        exists &= (expert >= 0) & (expert < layout.experts)
        end = tl.minimum(first + layout.alignment, layout.rows)
        reach = end
    elif KIND == "ends":
        expert = segment
        first = _round_up(layout, tl.where(segment > 0, _row(layout, tl.maximum(segment - 1, 0)), 0))
        end = tl.maximum(_row(layout, segment), first)
        reach = _round_up(layout, end)
    else:
        expert = segment
        first = segment * 0
        end = first + layout.rows if layout.entries is None else _row(layout, segment)
        reach = end
    return expert, first, end, tl.where(exists, reach, first)


@triton.jit
def live_ends(layout: Layout, firsts: tl.tensor, reaches: tl.tensor) -> tl.tensor:
    """With "row_experts", where the live rows of these segments end. Dead rows come last, so this can bisect."""
    live_before, dead_from = firsts, reaches
    span = tl.cast(layout.alignment, tl.int32)
    while span > 0:
        middle = live_before + (dead_from - live_before) // 2
        is_live = (middle < dead_from) & (entry(layout, tl.minimum(middle, layout.rows - 1)) >= 0)
        live_before, dead_from = tl.where(is_live, middle + 1, live_before), tl.where(is_live, dead_from, middle)
        span = span // 2
    return live_before


@triton.jit
def entry(layout: Layout, index: tl.tensor) -> tl.tensor:
    return tl.load(layout.entries + index.to(tl.int64) * layout.stride)


@triton.jit
def _row(layout: Layout, index: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry(layout, index), 0), layout.rows)


@triton.jit
def _round_up(layout: Layout, row: tl.tensor) -> tl.tensor:
    return tl.minimum((row + layout.alignment - 1) // layout.alignment * layout.alignment, layout.rows)
