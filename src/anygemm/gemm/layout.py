"""A grouped layout as a kernel argument. `gemm.segments` reads it on the device."""

from typing import Any, NamedTuple

from anygemm.core.integers import ceil_div
from anygemm.gemm.problem import GroupedProblem
from anygemm.runtime.kernels import Long, Pointer


class Layout(NamedTuple):
    """On the host its fields are kernel arguments, and in a kernel their values."""

    entries: Any
    stride: Any
    alignment: Any
    segments: Any
    experts: Any
    rows: Any
    columns: Any
    across: Any  # Tiles side by side.

    @classmethod
    def of(cls, problem: GroupedProblem, tile_columns: int) -> "Layout":
        (_, layout, alignment, _), (rows, columns) = problem.groups, problem.out.shape[-2:]
        sizes = problem.segments, problem.b.data.shape[0], rows, columns, ceil_div(columns, tile_columns)
        return cls(Pointer(layout, hinted=False), Long(layout.strides[0]), alignment, *sizes)
