"""Read a grouped layout, in Triton and Gluon kernels alike. Any contents give rows inside the matrix."""

import triton
import triton.language as tl

from anygemm.gemm.layout import Layout


@triton.jit
def read_segment(
    layout: Layout, segment: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A segment's expert, its first row, the end of its live rows, and the end of the padding that follows them.

    A dead segment, or one past the last, has its padded end at its first row. With "row_experts" both ends are that of
    the M block, and `entry` tells which rows are live.
    """
    exists = segment < layout.segments
    segment = tl.minimum(segment, layout.segments - 1)
    if KIND == "row_experts":
        first = segment * layout.alignment
        expert = entry(layout, first)
        exists &= (expert >= 0) & (expert < layout.experts)
        end = tl.minimum(first + layout.alignment, layout.rows)
        padded_end = end
    elif KIND == "ends":
        expert = segment
        first = _round_up(layout, tl.where(segment > 0, _row(layout, tl.maximum(segment - 1, 0)), 0))
        end = tl.maximum(_row(layout, segment), first)
        padded_end = _round_up(layout, end)
    else:
        expert = segment
        first = segment * 0
        end = first + layout.rows if layout.entries is None else _row(layout, segment)
        padded_end = end
    return expert, first, end, tl.where(exists, padded_end, first)


@triton.jit
def live_ends(layout: Layout, firsts: tl.tensor, padded_ends: tl.tensor) -> tl.tensor:
    """With "row_experts", where the live rows of these segments end. Dead rows come last, so it is a binary search."""
    live_before, dead_from = firsts, padded_ends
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
