"""The layouts in memory that kernels read fastest, made in plain PyTorch."""

import torch

from anygemm.core.dtypes import FLOAT_DTYPES, FP4, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.formats.narrow_floats import is_traced, reinterpret, to_bits
from anygemm.formats.records import MX_BLOCK, Format
from anygemm.formats.words import join_words, split_words


def with_aligned_rows(data: torch.Tensor) -> torch.Tensor:
    """The data itself, or a copy whose rows are contiguous and start on multiples of 16 bytes."""
    if not data.numel() or (View.of(0, data).has_aligned_rows and not data.is_neg()):
        return data
    *leading, columns = data.shape
    rows = data.new_zeros(*leading, align(columns, ALIGNMENT), dtype=torch.uint8)[..., :columns]
    return rows.copy_(to_bits(data)).view(data.dtype)


def with_fastest_scales(weight: Quantized, weight_format: Format, weight_only: bool) -> torch.Tensor:
    """MXFP4's and NVFP4's scales as words, as are MXFP8's for float tokens, and all others in FP32.

    Those of single rows are column-major.
    """
    data, scales = weight
    if not data.numel():
        return scales
    if weight_format.is_nvfp4:  # Stacking experts leaves the words row-major.
        return to_tma_columns(scales.view(torch.int32)).view(scales.dtype) if scales.ndim > 1 else scales
    count = ceil_div(data.shape[-1] * weight_format.values_per_item, weight_format.block[-1])
    is_per_row = data.ndim > 1 and scales.shape[:-1] == data.shape[:-1]
    is_mx = weight_format.block[-1] == MX_BLOCK and is_per_row
    is_mxfp4 = is_mx and weight_format.element == FP4
    if weight_format.scale in FLOAT_DTYPES:
        scales = scales.resolve_neg().float()
    elif (is_mxfp4 or (is_mx and weight_only)) and count > SCALES_PER_WORD:  # A single word would not state its block.
        scales = scales if weight_format.scale == PACKED_UE8M0 else join_words(to_bits(scales))
    else:
        exponents = split_words(scales)[..., :count] if weight_format.scale == PACKED_UE8M0 else scales
        if is_mxfp4 and count == SCALES_PER_WORD:  # As contiguous bytes they do, and kernels still read one word.
            return reinterpret(to_bits(exponents).contiguous(), UE8M0)
        scales = reinterpret(exponents, UE8M0).float()
    return to_tma_columns(scales) if is_per_row else scales


def to_tma_columns(sf: torch.Tensor) -> torch.Tensor:
    """The same [..., rows, columns] scales in contiguous columns, padded to 16 bytes."""
    *groups, mn, n = sf.shape
    column = align(mn, ALIGNMENT // sf.element_size())
    strides = (*row_major((*groups, n * column))[:-1], 1, column) if groups else (1, column)
    if sf.stride() == strides:
        return sf
    if is_traced(sf):  # A copy would be compiled anew for columns with and without padding.
        rows = torch.arange(column, device=sf.device).clamp(max=mn - 1)
        return sf.mT.index_select(-1, rows).contiguous().as_strided(sf.shape, strides)
    return sf.new_empty_strided(sf.shape, strides).copy_(sf)
