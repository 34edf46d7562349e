"""Arguments of the portable kernels. On the host their fields are kernel arguments, and in a kernel their values.

The main loop multiplies a `left` operand, whose rows are the accumulator's rows, by a `right` one, whose rows are
its columns.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.core.formats import Operand
from anygemm.core.integers import log2
from anygemm.core.views import View
from anygemm.gemm.portable.tiling import Tiling
from anygemm.gemm.problem import MMA_DEPTH
from anygemm.runtime.kernels import Hinted, Matrices, Pointer


class Side(NamedTuple):
    """One operand, contiguous along K. Element (i, k) takes the scale at (i >> row_shift, k >> k_shift)."""

    data: Any
    row_stride: Any
    scales: Any
    scale_row_stride: Any
    scale_k_stride: Any
    rows: Any
    row_shift: Any
    k_shift: Any
    sources: Any  # If not None, row i is stored as row `sources[i]`.
    expert_stride: Any
    scale_expert_stride: Any
    expert_shift: Any

    @classmethod
    def of(cls, operand: Operand, is_weight: bool, sources: View | None = None) -> "Side":
        """Only a weight's row count is compiled for: a change of M must cost no kernel."""
        (rows, k), block = operand.data.shape[-2:], (1, *operand.block)[-3:]
        data, scales = Matrices.vectorised(operand.data), Matrices.scattered(operand.scales)
        return cls(
            data.pointer,
            Hinted(k) if rows == 1 else data.row_stride,
            scales.pointer,
            scales.row_stride,
            scales.column_stride,
            Hinted(rows, wide=False) if is_weight else rows,
            log2(block[1]),
            log2(block[2]),
            sources and Pointer(sources, hinted=False),
            data.batch_stride,
            scales.batch_stride,
            log2(block[0]),
        )


class Run(NamedTuple):
    """A tile's rows of one operand, in a kernel."""

    expert: Any
    first: Any
    end: Any  # Of the live ones.


@dataclass(frozen=True)
class Mode:
    """The main loop's compile-time switches."""

    fine_scales: bool
    ragged_k: bool
    left_shares_scale: bool  # All rows of a tile.
    right_shares_scale: bool
    slabs: int
    stages: int

    @classmethod
    def of(cls, tiling: Tiling, k: int, scale_depth: int, weight_block: int) -> "Mode":
        return cls(
            fine_scales=scale_depth < MMA_DEPTH,
            ragged_k=k % max(scale_depth, MMA_DEPTH) != 0,
            left_shares_scale=tiling.swapped and weight_block >= tiling.rows,
            right_shares_scale=not tiling.swapped and weight_block >= tiling.columns,
            slabs=tiling.slabs,
            stages=tiling.stages,
        )
