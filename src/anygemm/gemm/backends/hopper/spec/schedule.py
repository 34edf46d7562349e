"""Which tile scheduler a kernel has, and the optional code around its main loop."""

from typing import NamedTuple

from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.tile import TileShape
from anygemm.gemm.problem import KGroupKind, LayoutKind

BAND_ROWS = 2048  # Tiles are rasterised in bands this high: about the side of the square that one wave covers.


class Grouping(NamedTuple):
    """The defaults are those of a dense GEMM."""

    m_layout: LayoutKind | None = None  # How the rows are divided among experts.
    k_layout: KGroupKind | None = None  # How K is divided among groups.
    gathers: bool = False  # The tokens are picked by `OperandArgs.gather_rows`.
    gating: str | None = None  # The form of a fused activation. The two subtiles are then gates and their ups.

    @property
    def is_grouped(self) -> bool:
        return self.m_layout is not None or self.k_layout is not None


class ScheduleSpec(NamedTuple):
    can_multicast: bool  # Whether a grouped kernel has the code for it. A dense FP8 or BF16 one always has.
    can_split_k: bool  # Whether the kernel has the code for it.
    can_load_early: bool  # Whether it has the code to load weights before the previous kernel ends.
    caches_origin: bool  # The tile's first row and column stay in registers, so the epilogue need not recompute them.
    serial_epilogue: bool  # A tile is stored before the next one's first MMA, and not while that runs.

    @classmethod
    def of(cls, tile: TileShape, operands: OperandSpec, grouping: Grouping) -> "ScheduleSpec":
        expands = operands.weights.needs_expansion
        # Larger tiles would lose what split-K gains in exchanging their accumulators.
        can_split_k = tile.subtiles == 1 and tile.subtile_n <= 160 and not grouping.is_grouped
        has_spare_registers = not expands and tile.subtile_m * tile.subtile_n <= 64 * 128
        streams_weights = operands.weights.is_scaled and not expands and tile.tokens <= 64
        return cls(
            can_multicast=tile.block_n == 256 and not expands,
            can_split_k=can_split_k,
            can_load_early=streams_weights and grouping.m_layout is not None and not grouping.gathers,
            caches_origin=can_split_k and has_spare_registers,
            serial_epilogue=expands and (tile.stacked or tile.swap_ab),  # It saves registers, or code.
        )
