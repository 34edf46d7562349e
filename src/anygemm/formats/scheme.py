"""How a tensor is to be quantised."""

from typing import NamedTuple

import torch

from anygemm.core.dtypes import FP8
from anygemm.formats.records import Format


class Scheme(NamedTuple):
    """`scale = max(block's largest magnitude, floor) / 448`, or 6 for FP4, and `data = x * (1 / scale)`, in FP32."""

    block: tuple[int, int]
    scale_dtype: torch.dtype = torch.float32  # FP32, UE8M0, or packed UE8M0, which is always row-major.
    power_of_two: bool = False  # Round scales up. Both UE8M0 types need it.
    column_major: bool = True  # For per-row scales.
    aligned_rows: bool = False  # Leave gaps between rows of data, so that each starts on a multiple of 16.
    floor: float = 1e-30  # Keeps the reciprocal finite for a block of zeros.
    dtype: torch.dtype = FP8

    @property
    def format(self) -> Format:
        return Format(self.dtype, self.scale_dtype, self.block)
