"""The input and the output of the heuristics."""

from typing import NamedTuple

from anygemm.core.integers import ceil_div
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.backends.hopper.spec.operands import FP8_WEIGHTS, WeightKind
from anygemm.gemm.problem import K_BLOCK


class ProblemTraits(NamedTuple):
    """What limits the choice, besides the sizes. The defaults describe 128x128-block FP8 with a BF16 output."""

    weights: WeightKind = FP8_WEIGHTS
    scale_k: int = K_BLOCK  # As in `OperandSpec`.
    weight_scale_rows: int = 128  # Rows of the weight that share a scale, up to 128.
    tma_store_itemsize: int = 2  # Bytes of an output element, or 0 where TMA cannot store the output.
    epilogue_loads: bool = False  # The epilogue loads a bias or an addend.
    heavy_epilogue: bool = False  # It loads an addend and more, for which the largest tiles lack the registers.
    allow_swap_ab: bool = True
    mn_major: tuple[bool, bool] = (False, False)  # Whether the tokens are, and whether the weights are.
    channel_scales: bool = False  # As in `OperandSpec`.
    can_fold_scales: bool = False  # See `MainloopSpec`. Only a grouped GEMM has enough tiles to gain by it.


class HopperConfig(NamedTuple):
    """A kernel and its cluster. At most one of `split_k` and `multicast` is above 1, and neither needs a recompile."""

    spec: KernelSpec
    split_k: int = 1  # CTAs that each sum a part of K for the same tile.
    multicast: int = 1  # With 2, CTAs with neighbouring tiles along M each load half of B, for both.

    def __str__(self) -> str:
        tile = self.spec.tile
        text = (
            f"{tile.block_n}x{tile.block_m} tiles, swap-AB" if tile.swap_ab else f"{tile.block_m}x{tile.block_n} tiles"
        )
        return text + (f", split-K {self.split_k}" if self.split_k > 1 else "") + ", multicast" * (self.multicast > 1)

    def cluster_tiles(self, m: int, n: int) -> tuple[int, int]:
        """Tiles along the MMA's M and N for `m` tokens and `n` features, where a multicast pair's two count as one."""
        tile = self.spec.tile
        rows, columns = (n, m) if tile.swap_ab else (m, n)
        return ceil_div(rows, tile.block_m * self.multicast), ceil_div(columns, tile.block_n)
