"""The operands' formats, as the kernel sees them.

To add a weight format, give it an entry in `WEIGHT_KINDS`. One that no existing family can decode also needs its tiles
in `heuristics.candidates`, their times in the cost model, and its decoding under `device`.
"""

from typing import Literal, NamedTuple

import torch

from anygemm.core.dtypes import FP4, FP8, NVFP4_WORDS, PACKED_UE8M0, SCALES_PER_WORD
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK, Format
from anygemm.gemm.problem import K_BLOCK, quantises_only_weights

Family = Literal["fp8", "bf16", "fp4", "weight-only"]


class WeightKind(NamedTuple):
    """All that the back end needs to know of a weight's `Format`, apart from the size of its scale blocks."""

    family: Family  # Picks the candidate tiles.
    timed_as: str  # Whose K block times the cost model uses.
    stored_bytes: float  # For each value in global memory.
    mma_bytes: int  # For each value of either operand, as the tensor cores read it.
    is_scaled: bool = True
    # Where the tensor cores cannot read the format, the kernel expands it and applies its scales itself:
    needs_expansion: bool = False
    scale_k: int = 0  # Values of a row that share a scale.
    scales_per_word: int = 1  # Four of 8 bits, or one FP32 number.
    is_weight_only: bool = False  # It expands to BF16 and not to FP8, and the tokens have no scales.


FP8_WEIGHTS = WeightKind("fp8", "fp8", 1, 1)
BF16_WEIGHTS = WeightKind("bf16", "fp8", 2, 2, is_scaled=False)  # A stage has the bytes and the MMA time of an FP8 one.
FP4_WEIGHTS = WeightKind("fp4", "fp4", 0.5, 1, needs_expansion=True, scale_k=MX_BLOCK)
MXFP4_WEIGHTS = FP4_WEIGHTS._replace(scales_per_word=SCALES_PER_WORD)
NVFP4_WEIGHTS = WeightKind(
    "weight-only",
    "weight-only",
    0.5,
    2,
    needs_expansion=True,
    scale_k=NVFP4_BLOCK,
    scales_per_word=SCALES_PER_WORD,
    is_weight_only=True,
)

# By element type and scale type. Scales of any other type have been converted before a product is planned.
WEIGHT_KINDS: dict[tuple[torch.dtype, torch.dtype | None], WeightKind] = {
    (FP8, torch.float32): FP8_WEIGHTS,
    (torch.bfloat16, None): BF16_WEIGHTS,
    (FP4, torch.float32): FP4_WEIGHTS,
    (FP4, PACKED_UE8M0): MXFP4_WEIGHTS,
}
WEIGHT_ONLY_KINDS: dict[tuple[torch.dtype, torch.dtype | None], WeightKind] = {
    (FP4, NVFP4_WORDS): NVFP4_WEIGHTS,
    (FP4, PACKED_UE8M0): NVFP4_WEIGHTS._replace(scale_k=MX_BLOCK),
    (FP8, PACKED_UE8M0): NVFP4_WEIGHTS._replace(timed_as="mxfp8", stored_bytes=1, scale_k=MX_BLOCK),
}


def weight_kind(tokens: Format, weight: Format) -> WeightKind:
    kinds = WEIGHT_ONLY_KINDS if quantises_only_weights(tokens, weight) else WEIGHT_KINDS
    return kinds[weight.element, weight.scale]


class OperandSpec(NamedTuple):
    """How A and B are stored and scaled."""

    weights: WeightKind = FP8_WEIGHTS
    scale_k: int = K_BLOCK  # The length of K over which the scales of both A and B stay the same.
    scale_n: int = 1  # Columns that share a scale of B: 1, or a power of two from 16 that divides a subtile's.
    separate_scales: bool = False  # Multiply by the token's scale and then by the weight's, not by their product.
    a_mn_major: bool = False  # K is not the contiguous axis. The MMA can transpose only BF16.
    b_mn_major: bool = False
    # Each row of weights has one scale for all of K, which the epilogue applies. `scale_n` then only spaces prefetches.
    channel_scales: bool = False
