"""A grouped layout as a kernel argument. `gemm.segments` reads it on the device."""

from typing import Any, NamedTuple

from anygemm.core.integers import ceil_div
from anygemm.gemm.problem import GroupedProblem, Groups, KGroupedProblem
from anygemm.runtime.kernels import Long, Pointer


class Layout(NamedTuple):
    """On the host its fields are kernel arguments, and in a kernel their values."""

    entries: Any  # None where all rows are live.
    stride: Any
    alignment: Any
    segments: Any
    experts: Any
    rows: Any
    columns: Any
    across: Any  # Tiles side by side.

    @classmethod
    def of(cls, groups: Groups, experts: int, rows: int, columns: int | None, across: int) -> "Layout":
        layout = groups.layout
        entries = layout and Pointer(layout, hinted=False), Long(layout.strides[0] if layout else 0)
        return cls(*entries, groups.alignment, groups.segments(rows, experts), experts, rows, columns, across)

    @classmethod
    def of_product(cls, problem: GroupedProblem, tile_columns: int) -> "Layout":
        rows, columns = problem.out.shape[-2:]
        return cls.of(problem.groups, problem.b.data.shape[0], rows, columns, ceil_div(columns, tile_columns))


class DepthLayout(NamedTuple):
    """Like `Layout`, for groups along K. `gemm.depths` reads it."""

    entries: Any
    stride: Any
    groups: Any
    alignment: Any
    scale_alignment: Any
    depth: Any  # Of all groups. With flat operands, the whole alignments in it, as a group's rows are that long.
    scaled_depth: Any
    rows: Any
    columns: Any
    scale_padding: Any  # A group has scales for a multiple of this length.

    @classmethod
    def of(cls, problem: KGroupedProblem) -> "DepthLayout":
        (m, n, k), (_, layout, alignment, scale_alignment, is_flat, pads_scales) = problem.shape, problem.depths
        entries = Pointer(layout, hinted=False), Long(layout.strides[0]), layout.shape[0]
        lengths = k - k % alignment * is_flat, problem.scaled_depth, m, n
        return cls(*entries, alignment, scale_alignment, *lengths, alignment if pads_scales else 1)
