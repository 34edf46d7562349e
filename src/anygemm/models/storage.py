"""The formats in which checkpoints store weights. One that anygemm runs has a `Format`, and that is said only here."""

from typing import Literal, NamedTuple

import torch

from anygemm.core.dtypes import FP4, UE8M0
from anygemm.formats import records
from anygemm.formats.records import BLOCK_FP8, MX_BLOCK, NVFP4_BLOCK, WHOLE_AXIS, Format

# The kinds of format for which engines have separate kernels.
Scheme = Literal["float", "fp8_block", "fp8_rows", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4", "integer", "other"]
# How the checkpoint asks for a layer's input: quantised with scales found at run time or stored, or not at all.
Inputs = Literal["dynamic", "static", "float"]


class Storage(NamedTuple):
    label: str  # For reports.
    format: Format | None = None  # As anygemm's kernels take it. None if there are none.
    scheme: Scheme = "other"
    bits: int = 0  # Of a value. 0 if unknown.
    scale_bits: float = 0  # A value's share of its block's scale.
    inputs: Inputs = "dynamic"
    block: tuple[int, int] | None = None  # Of the scheme "fp8_block", as stored. A shard's `format` may be finer.

    @property
    def is_quantised(self) -> bool:
        return self.scheme != "float"

    @property
    def power_of_two(self) -> bool:
        """Whether the scales are powers of two, though a checkpoint or an engine may hold them as FP32."""
        return self.format is not None and self.format.scale == UE8M0


def fp8_in_blocks(block: tuple[int, int], power_of_two: bool = False) -> Storage:
    if block == (1, MX_BLOCK) and power_of_two:
        return MXFP8
    label = f"FP8 in blocks of {block[0]}x{block[1]}" + ", UE8M0 scales" * power_of_two
    stored = BLOCK_FP8._replace(block=block, scale=UE8M0 if power_of_two else torch.float32)
    return Storage(label, stored, "fp8_block", 8, 32 / (block[0] * block[1]), block=block)


def integers(bits: int, group: int = 0, label: str = "") -> Storage:
    """With a 16-bit scale for each `group` values, or with 0 for each row."""
    return Storage(label or f"INT{bits}", None, "integer", bits, 16 / group if group else 0, "float")


UNQUANTISED = Storage("not quantised", BLOCK_FP8, "float", 16, 0, "float")  # With the format to quantise it to.
FP8_BLOCKS = fp8_in_blocks((128, 128))
FP8_ROWS = Storage("FP8 with a scale for each row", BLOCK_FP8._replace(block=(1, WHOLE_AXIS)), "fp8_rows", 8)
FP8_TENSOR = Storage("FP8 with one scale", BLOCK_FP8._replace(block=(WHOLE_AXIS, WHOLE_AXIS)), "fp8_tensor", 8)
MXFP8 = Storage("MXFP8", BLOCK_FP8._replace(block=(1, MX_BLOCK), scale=UE8M0), "mxfp8", 8, 8 / MX_BLOCK)
MXFP4 = Storage("MXFP4", records.MXFP4, "mxfp4", 4, 8 / MX_BLOCK)
# `prepare` multiplies its two levels of scales into FP32.
NVFP4 = Storage("NVFP4", Format(FP4, torch.float32, (1, NVFP4_BLOCK)), "nvfp4", 4, 8 / NVFP4_BLOCK)
