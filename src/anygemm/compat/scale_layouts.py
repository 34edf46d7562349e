"""The scale layouts that DeepGEMM demands. anygemm reads any layout, but clients rely on these strides."""

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.recipes import Recipe, check_block, split_recipe, stored_block
from anygemm.compat.ue8m0 import pack_ue8m0_to_int
from anygemm.compat.words import join_words
from anygemm.core.checks import check_count, check_flag, is_integer
from anygemm.core.errors import bad_argument
from anygemm.core.formats import MX_BLOCK, PACKED_UE8M0, SCALE_DTYPES, SCALES_PER_WORD, UE8M0
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, row_major


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Round a count of elements up to a multiple of 16 bytes."""
    if not is_integer(element_size) or element_size not in (1, 2, 4, 8, 16):
        raise bad_argument("get_tma_aligned_size", "element_size", "be 1, 2, 4, 8 or 16", repr(element_size))
    return align(check_count("get_tma_aligned_size", "x", x), ALIGNMENT // int(element_size))


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same [..., mn, n] scales in contiguous columns padded to 16 bytes: `sf` itself if it has those strides."""
    check_tensor("get_mn_major_tma_aligned_tensor", "sf", sf, SCALE_DTYPES, min_ndim=2)
    *groups, mn, n = sf.shape
    column = align(mn, ALIGNMENT // sf.element_size())
    strides = (*row_major((*groups, n * column))[:-1], 1, column) if groups else (1, column)
    if sf.stride() == strides:
        return sf
    if torch.compiler.is_compiling():  # A copy would be compiled anew for columns with and without padding.
        rows = torch.arange(column, device=sf.device).clamp(max=mn - 1)
        return sf.mT.index_select(-1, rows).contiguous().as_strided(sf.shape, strides)
    return sf.new_empty_strided(sf.shape, strides).copy_(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """Pack FP32 powers of two as `pack_ue8m0_to_int` does, in the layout of `get_mn_major_tma_aligned_tensor`.

    `psum_layout` tells DeepGEMM which rows are padding. It is not needed here, where padding may hold anything.
    """
    check_tensor("get_mn_major_tma_aligned_packed_ue8m0_tensor", "sf", sf, (torch.float32,), min_ndim=2)
    return get_mn_major_tma_aligned_tensor(pack_ue8m0_to_int(sf))


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Recipe,
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> torch.Tensor:
    """Check the scales of a [num_groups, mn, k] or [mn, k] operand, and make them column-major if they are per row.

    Exponents in blocks of 1x32 are also packed into words, which is the fastest form for MXFP4. Block scales are
    returned as they are, and on no GPU is an FP32 scale rounded or packed, so `disable_ue8m0_cast` and `psum_layout`
    have no effect. `recipe` is `(gran_m, gran_n, gran_k)` with `is_sfa`, or `(gran_mn, gran_k)` without.
    """
    name = "transform_sf_into_required_layout"
    check_tensor(name, "sf", sf, (*SCALE_DTYPES, torch.uint8), min_ndim=2)
    sf = sf.view(UE8M0) if sf.dtype == torch.uint8 else sf
    mn, k = check_count(name, "mn", mn), check_count(name, "k", k)
    groups = [] if num_groups is None else [check_count(name, "num_groups", num_groups)]
    if is_sfa is None:
        block = check_block(name, "recipe, as is_sfa is not given,", recipe)
    else:
        a_block, b_block = split_recipe(name, recipe)
        block = a_block if check_flag(name, "is_sfa", is_sfa) else b_block
    rows, depth = stored_block(block, mn, sf.shape, sf.dtype)
    shape = [*groups, ceil_div(mn, rows), ceil_div(k, depth * (SCALES_PER_WORD if sf.dtype == PACKED_UE8M0 else 1))]
    if list(sf.shape) != shape:
        expected = f"have shape {shape} for data of shape {[*groups, mn, k]} in blocks of {[rows, depth]}"
        raise bad_argument(name, "sf", expected, f"shape {list(sf.shape)}")
    if sf.dtype == UE8M0 and (rows, depth) == (1, MX_BLOCK):
        if shape[-1] <= SCALES_PER_WORD:
            return sf  # The shape of a single word would not tell its block.
        sf = join_words(sf.view(torch.uint8))
    return get_mn_major_tma_aligned_tensor(sf) if rows == 1 else sf
