"""One record for each type of element, and the descriptor of a whole format."""

from typing import Any, NamedTuple

import torch

from anygemm.core.checks import check_dtype, is_number
from anygemm.core.dtypes import (
    FP4,
    FP4_DTYPES,
    FP4_PAIRS,
    FP8,
    NVFP4_WORDS,
    PACKED_UE8M0,
    SCALE_DTYPES,
    SCALES_PER_WORD,
    UE8M0,
)
from anygemm.core.errors import bad_argument

FP8_MAX = 448.0
FP8_SMALLEST = 2.0**-9  # Above zero.
FP4_MAX = 6.0
MX_BLOCK = 32
NVFP4_BLOCK = 16
BLOCKS = (128, 64, 32, 16, 8, 4, 2, 1)
WHOLE_AXIS = 1 << 31  # The block of a single scale that covers an axis longer than 128.


Block = tuple[int | None, int | None]  # As callers give it.


class Element(NamedTuple):
    """A type of quantised value."""

    name: str
    dtype: torch.dtype
    stored_as: tuple[torch.dtype, ...]  # In checkpoints and engines.
    planned_as: torch.dtype  # The one of those that plans see.
    values_per_item: int  # Of a tensor, along its last axis.
    largest: float
    scale_dtypes: tuple[torch.dtype, ...]  # Of a plain pair. uint8 holds exponents.
    usual_block: tuple[int, int]  # These two are the defaults of `quantize`.
    usual_scale: torch.dtype


_PAIR_SCALES = (*SCALE_DTYPES, torch.uint8, torch.bfloat16, torch.float16)
E4M3 = Element("FP8", FP8, (FP8,), FP8, 1, FP8_MAX, _PAIR_SCALES, (1, 128), torch.float32)
E2M1 = Element("FP4", FP4, FP4_DTYPES, FP4_PAIRS, 2, FP4_MAX, (*_PAIR_SCALES, NVFP4_WORDS), (1, MX_BLOCK), UE8M0)
ELEMENTS = {stored: element for element in (E4M3, E2M1) for stored in element.stored_as}
QUANTIZED_DTYPES = tuple(dict.fromkeys(element.dtype for element in ELEMENTS.values()))


def values_per_item(dtype: torch.dtype) -> int:
    """For data of any dtype, quantised or not."""
    return ELEMENTS[dtype].values_per_item if dtype in ELEMENTS else 1


class Format(NamedTuple):
    """How a tensor is stored. A value is its element, times the scale of its block, times the global scale.

    Attributes:
        element: `torch.float8_e4m3fn` or `torch.float4_e2m1fn_x2`, whatever dtype holds the bytes.
        scale: A float of 16 or 32 bits, `torch.float8_e8m0fnu`, `torch.int32` for four of those in a word, or
            `torch.float8_e4m3fn`. Prepared NVFP4 has `torch.uint32`, which holds its global scales too.
        block: The values that share a scale, along each of the last axes.
        global_scale: One more factor for the whole tensor. NVFP4's may be a tensor, with one for each expert or row.
    """

    element: torch.dtype
    scale: torch.dtype | None  # None for BF16, which has no scales.
    block: tuple[int, ...]
    global_scale: float | torch.Tensor = 1.0

    @property
    def values_per_item(self) -> int:
        return values_per_item(self.element)

    @property
    def scales_per_item(self) -> int:
        return SCALES_PER_WORD if self.scale in (PACKED_UE8M0, NVFP4_WORDS) else 1

    @property
    def is_nvfp4(self) -> bool:
        """As `prepare` holds it."""
        return self.scale == NVFP4_WORDS

    @property
    def has_channel_scales(self) -> bool:
        """Whether it is FP8 with one scale for each row."""
        return self.element == FP8 and self.block[-2:] == (1, WHOLE_AXIS)

    @property
    def largest(self) -> float:
        return ELEMENTS[self.element].largest


BF16 = Format(torch.bfloat16, None, (WHOLE_AXIS, WHOLE_AXIS))
BLOCK_FP8 = Format(FP8, torch.float32, (128, 128))
ROW_FP8 = Format(FP8, torch.float32, (1, 128))
MXFP4 = Format(FP4, UE8M0, (1, MX_BLOCK))


def check_wide_block(operation: str, block: Any, dtype: torch.dtype) -> tuple[int, int]:
    """As `check_block`, but FP8 may also have one scale for each row or matrix, where None is a whole axis."""
    if isinstance(block, (tuple, list)) and all(side is None or is_number(side) for side in block):
        sides = tuple(WHOLE_AXIS if side is None else side for side in block)
        if dtype == FP8 and sides in ((1, WHOLE_AXIS), (WHOLE_AXIS, WHOLE_AXIS)):
            return int(sides[0]), WHOLE_AXIS
        if WHOLE_AXIS in sides:
            expected = "span a whole axis only for FP8, as (1, None) or (None, None)"
            raise bad_argument(operation, "block", expected, repr(block))
    return check_block(operation, block)


def usual_block(dtype: torch.dtype, scale_dtype: Any) -> tuple[int, int]:
    return (1, NVFP4_BLOCK) if (dtype, scale_dtype) == (FP4, FP8) else ELEMENTS[dtype].usual_block


def check_scale_dtype(operation: str, scale_dtype: Any, dtype: torch.dtype, block: tuple[int, int]) -> None:
    """For those that a quantiser writes."""
    kinds = (torch.float32, UE8M0, FP8) if dtype == FP4 else (torch.float32, UE8M0)
    check_dtype(operation, "the scales (scale_dtype)", scale_dtype, kinds)
    if scale_dtype == FP8 and block != (1, NVFP4_BLOCK):
        raise bad_argument(operation, "block", f"be (1, {NVFP4_BLOCK}) for NVFP4", block)


def check_block(operation: str, block: Any) -> tuple[int, int]:
    if not (isinstance(block, (tuple, list)) and len(block) == 2 and all(is_number(n) and n in BLOCKS for n in block)):
        raise bad_argument(operation, "block", "be (rows, columns), each a power of two up to 128", repr(block))
    return int(block[0]), int(block[1])
