"""Grouped layouts as kernel arguments. On the host a field is an argument, and in a kernel its value."""

from typing import Any, NamedTuple

from anygemm.core.integers import ceil_div
from anygemm.gemm.problem import GroupedProblem, Groups, KGroupedProblem
from anygemm.runtime.kernels import Long, Pointer


class Layout(NamedTuple):
    """`Groups`, which divide the rows among experts. `gemm.device.segments` reads it."""

    entries: Any  # The layout's int32 vector, or None where all rows are live.
    stride: Any  # Between its entries.
    alignment: Any
    segments: Any  # Runs of rows with one expert: M blocks with "row_experts", else one for each expert.
    experts: Any
    rows: Any  # These two are the output's.
    columns: Any
    across: Any  # Tiles along N.

    @classmethod
    def of(cls, groups: Groups, experts: int, rows: int, columns: int | None, across: int) -> "Layout":
        layout = groups.layout
        entries = layout and Pointer(layout, hinted=False), Long(layout.strides[0] if layout else 0)
        return cls(*entries, groups.alignment, groups.segments(rows, experts), experts, rows, columns, across)

    @classmethod
    def of_product(cls, problem: GroupedProblem, tile_columns: int) -> "Layout":
        rows, columns = problem.out.shape[-2:]
        return cls.of(problem.groups, problem.b.data.shape[0], rows, columns, ceil_div(columns, tile_columns))


class KGroupLayout(NamedTuple):
    """Like `Layout`, for groups along K. `gemm.device.depths` reads it."""

    entries: Any
    stride: Any
    groups: Any
    alignment: Any
    scale_alignment: Any
    depth: Any  # The K of all groups. With flat operands it is rounded down to `alignment`, as their rows are padded.
    scaled_depth: Any  # The length of K for which both operands have scales.
    rows: Any
    columns: Any
    scale_padding: Any  # A group has scales for its K rounded up to this.

    @classmethod
    def of(cls, problem: KGroupedProblem) -> "KGroupLayout":
        (m, n, k), (_, layout, alignment, scale_alignment, is_flat, pads_scales) = problem.shape, problem.depths
        entries = Pointer(layout, hinted=False), Long(layout.strides[0]), layout.shape[0]
        lengths = k - k % alignment * is_flat, problem.scaled_depth, m, n
        return cls(*entries, alignment, scale_alignment, *lengths, alignment if pads_scales else 1)
