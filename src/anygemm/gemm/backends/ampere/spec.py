"""The kernel's compile-time argument, and the geometry that follows from it."""

import dataclasses
import math
from typing import Literal, NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.dtypes import FP4, NVFP4_WORDS, PACKED_UE8M0
from anygemm.core.integers import align, log2
from anygemm.core.views import View
from anygemm.formats.operands import Operand
from anygemm.gemm.problem import K_BLOCK

VECTOR = 16  # Bytes in one `cp.async`, and in one load from shared memory.
STRIP = 16  # Rows of weights in an MMA.
OCTET = 8  # Tokens in an MMA.
_LINE = 128  # Bytes: all banks once.
_MOST_PROMOTED_SUMS = 32
_RESERVED = 1024  # Bytes of shared memory that the driver takes for each CTA.
_SM_WARPS = 8  # With 255 registers each.

Scaling = Literal["mx", "nvfp4", "channel", "promote", "rescale"]  # See `device/scales.py`.
_WORD_SCALINGS: dict[torch.dtype | None, Scaling] = {PACKED_UE8M0: "mx", NVFP4_WORDS: "nvfp4"}


class AmpereConfig(NamedTuple):
    """A CTA's tile and how its warps share it."""

    tokens: int
    rows: int  # Of the weight.
    depth: int  # Of a stage along K, a multiple of 128.
    stages: int
    row_warps: int
    k_warps: int = 1  # They share each stage, and add up their sums at the end.
    heights: int = 1  # Main loops, each for half as many tokens as the one before. A tile runs the least that fits.
    ctas: int = 1  # For each SM. It limits the registers.
    splits: int = 1  # Split-K across CTAs.

    def __str__(self) -> str:
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"weight-only, {self.tokens}x{self.rows}x{self.depth} tiles, {self.stages} stages{split}"

    @property
    def warps(self) -> int:
        return self.row_warps * self.k_warps

    @property
    def sums(self) -> int:
        """The registers that hold a thread's."""
        return self.tokens * self.rows // (32 * self.row_warps)


@dataclasses.dataclass(frozen=True)
class KernelSpec:
    """A stage holds the tile's weights, then its tokens, then a word of scales for each row and K block."""

    tokens: int
    rows: int
    depth: int
    stages: int
    row_warps: int
    k_warps: int
    heights: int
    is_fp4: bool
    is_fp16: bool  # The tokens, and so the MMA. Else BF16.
    scale_depth: int  # Values along K for each word of scales.
    scale_rows: int  # The rows for each of those: 1, or all of a warp's.
    scaling: Scaling
    gating: str | None  # The activation's form, if the tile's rows are gates and then as many ups.
    stores_vectors: bool

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    @property
    def token_bits(self) -> int:
        return log2(self.tokens)

    @property
    def strips(self) -> int:
        """In a warp."""
        return self.rows // self.row_warps // STRIP

    @property
    def columns(self) -> int:
        """Of the result, in a tile."""
        return self.rows // 2 if self.gating else self.rows

    @property
    def run(self) -> int:
        """The consecutive values along K that a lane takes: a vector of weights, within a quarter of a scale word."""
        return min(2 * VECTOR if self.is_fp4 else VECTOR, self.scale_depth // 4)

    @property
    def warp_depth(self) -> int:
        """A warp's share of a stage."""
        return self.depth // self.k_warps

    @property
    def block_depth(self) -> int:
        """How far a warp goes with one word of scales."""
        return min(self.warp_depth, self.scale_depth)

    @property
    def refills_late(self) -> bool:
        """Tiles that the tensor cores bound start their MMAs before their copies."""
        return self.tokens >= 64

    @property
    def weight_pitch(self) -> int:
        return self.depth // 2 if self.is_fp4 else self.depth

    @property
    def token_pitch(self) -> int:
        return 2 * self.depth

    @property
    def tokens_offset(self) -> int:
        return self.rows * self.weight_pitch

    @property
    def scales_offset(self) -> int:
        return self.tokens_offset + self.tokens * self.token_pitch

    @property
    def scale_words(self) -> int:
        return 0 if self.scaling == "channel" else self.rows // self.scale_rows * self.depth // self.scale_depth

    @property
    def stage_bytes(self) -> int:
        return self.scales_offset + align(4 * self.scale_words, _LINE)

    @property
    def sums_pitch(self) -> int:
        """The epilogue reuses the stages for FP32 sums by K warp, token and row. Padding spreads a store's banks."""
        return 4 * self.rows + VECTOR

    @property
    def shared_memory(self) -> int:
        return max(self.stages * self.stage_bytes, self.k_warps * self.tokens * self.sums_pitch)

    @property
    def weight_lanes(self) -> int:
        """The threads that copy one row together. All of them cover at least 8 rows."""
        return min(self.weight_pitch // VECTOR, self.threads // 8)

    @property
    def token_lanes(self) -> int:
        return min(self.token_pitch // VECTOR, self.threads // 8)

    @property
    def is_legal(self) -> bool:
        """Whether each warp has whole MMAs, and each pass of the copying threads lies inside its operand."""
        has_mmas = self.strips >= 1 and self.tokens >> (self.heights - 1) >= OCTET
        has_runs = self.depth % K_BLOCK == 0 and self.warp_depth >= 4 * self.run
        fits = self.threads <= min(self.weight_lanes * self.columns, self.token_lanes * self.tokens)
        return has_mmas and has_runs and fits and self.columns <= 4 * self.threads and self.threads >= 64


class Operands(NamedTuple):
    """What the tokens' and the weight's formats decide."""

    is_fp4: bool
    is_fp16: bool
    scale_depth: int
    scaling: Scaling  # Larger tiles may turn "promote" into "rescale".
    block_rows: int  # Aligned runs of this many rows have one scale.

    @classmethod
    def of(cls, tokens: View, weight: Operand, gate_rows: int = 0) -> "Operands":
        held, scaling = weight.format, _WORD_SCALINGS.get(weight.format.scale, "promote")
        depth, rows = min(held.block[-1] * held.scales_per_item, K_BLOCK), math.gcd(held.block[-2], gate_rows, K_BLOCK)
        is_fp16 = tokens.dtype == torch.float16
        return cls(held.element == FP4, is_fp16, depth, "channel" if held.has_channel_scales else scaling, rows)

    def spec(self, config: AmpereConfig, gating: str | None = None, stores_vectors: bool = True) -> KernelSpec:
        warp_rows, columns = config.rows // config.row_warps, config.rows // 2 if gating else config.rows
        scale_rows = warp_rows if min(self.block_rows, columns) >= warp_rows else 1
        rescales = self.scaling == "promote" and config.sums > _MOST_PROMOTED_SUMS and not (self.is_fp4 or self.is_fp16)
        return KernelSpec(
            *config[:7], *self[:3], scale_rows, "rescale" if rescales else self.scaling, gating, stores_vectors
        )

    def fit(self, config: AmpereConfig, device: Device) -> AmpereConfig | None:
        """The tile with as many of its stages as the device has room for, or None if it cannot serve these."""
        spec = self.spec(config)
        if config.sums > _MOST_PROMOTED_SUMS and spec.scaling == "promote":  # It holds two sets of sums.
            if config.sums > 2 * _MOST_PROMOTED_SUMS:
                return None
            config = config._replace(ctas=min(config.ctas, _SM_WARPS // config.warps))
        config = config._replace(stages=min(config.stages, device.shared_memory // spec.stage_bytes))
        if config.stages < 2 or not (spec.is_legal and self.resident(config, device)):
            return None
        shallow = config._replace(stages=2)  # A second CTA hides more latency than a third stage.
        return shallow if self.resident(config, device) < 2 <= self.resident(shallow, device) else config

    def resident(self, config: AmpereConfig, device: Device) -> int:
        """The CTAs that an SM holds."""
        return min(config.ctas, (device.shared_memory + _RESERVED) // (self.spec(config).shared_memory + _RESERVED))
