"""The one compile-time argument of the kernel, which device code calls SPEC."""

import dataclasses
import functools
from functools import cached_property

from anygemm.gemm.backends.hopper.spec.mainloop import MainloopSpec
from anygemm.gemm.backends.hopper.spec.operands import OperandSpec
from anygemm.gemm.backends.hopper.spec.schedule import Grouping, ScheduleSpec
from anygemm.gemm.backends.hopper.spec.smem import SmemLayout
from anygemm.gemm.backends.hopper.spec.tile import TileShape
from anygemm.gemm.backends.hopper.spec.warps import WarpRoles

_FP8, _DENSE = OperandSpec(), Grouping()


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """The fields are chosen, and the properties follow from them.

    M, N, K, the grid and the number of stages are run-time values, so a weight needs one kernel for each of its tiles.
    """

    tile: TileShape
    partial_buffers: int = 1  # Partial accumulators. With 2, a warpgroup issues an MMA before it promotes the last.
    unroll: int = 1  # K blocks in one iteration of the main loop. MMAs overlap only within an iteration.
    operands: OperandSpec = _FP8
    grouping: Grouping = _DENSE

    @cached_property
    def mainloop(self) -> MainloopSpec:
        return MainloopSpec.of(self.tile, self.operands, self.partial_buffers)

    @cached_property
    def warps(self) -> WarpRoles:
        return WarpRoles.of(self.tile, self.operands, self.mainloop, self.grouping.gathers)

    @cached_property
    def smem(self) -> SmemLayout:
        return SmemLayout.of(self.tile, self.operands, self.mainloop, self.grouping)

    @cached_property
    def schedule(self) -> ScheduleSpec:
        return ScheduleSpec.of(self.tile, self.operands, self.grouping)

    @cached_property
    def features(self) -> int:
        """Outputs of a tile for each token."""
        tile = self.tile
        return (tile.block_m if tile.swap_ab else tile.block_n) // (2 if self.grouping.gating else 1)

    @cached_property
    def name(self) -> str:
        """The key of its K block time in a cost model, such as "fp8 64x16 swap-AB"."""
        tile = self.tile
        kind = "folded" if self.mainloop.folds_scales else self.operands.weights.timed_as
        return f"{kind} {tile.block_m}x{tile.block_n}{' swap-AB' * tile.swap_ab}"


@functools.cache
def with_grouping(spec: KernelSpec, grouping: Grouping) -> KernelSpec:
    """Cached, so that the properties are not derived again for each plan."""
    return dataclasses.replace(spec, grouping=grouping)
