"""The scale layouts that DeepGEMM demands. anygemm reads any layout, but clients rely on these strides."""

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.recipes import Recipe, check_block, split_recipe, stored_block
from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout
from anygemm.compat.ue8m0 import can_check, check_powers, pack_exponents
from anygemm.core.checks import check_count, check_flag, is_integer
from anygemm.core.dtypes import INDEX_DTYPES, PACKED_UE8M0, SCALE_DTYPES, SCALES_PER_WORD, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT
from anygemm.formats.layouts import to_tma_columns
from anygemm.formats.narrow_floats import reinterpret, to_bits
from anygemm.formats.operands import refuse_nvfp4_bytes
from anygemm.formats.records import MX_BLOCK
from anygemm.formats.words import is_single_word, join_words, without_default_block


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """Round a count of elements up to a multiple of 16 bytes."""
    if not is_integer(element_size) or element_size not in (1, 2, 4, 8, 16):
        raise bad_argument("get_tma_aligned_size", "element_size", "be 1, 2, 4, 8 or 16", repr(element_size))
    return align(check_count("get_tma_aligned_size", "x", x), ALIGNMENT // int(element_size))


def get_mn_major_tma_aligned_tensor(sf: torch.Tensor) -> torch.Tensor:
    """The same [..., mn, n] scales in contiguous columns padded to 16 bytes: `sf` itself if it has those strides."""
    check_tensor("get_mn_major_tma_aligned_tensor", "sf", sf, SCALE_DTYPES, min_ndim=2)
    return to_tma_columns(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: torch.Tensor, psum_layout: torch.Tensor | None = None
) -> torch.Tensor:
    """Pack FP32 powers of two as `pack_ue8m0_to_int` does, in the layout of `get_mn_major_tma_aligned_tensor`.

    `psum_layout` has the ends of the groups of rows. Rows of no group may hold anything.
    """
    name = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
    check_tensor(name, "sf", sf, (torch.float32,), min_ndim=2)
    return to_tma_columns(_pack_rows(name, sf, psum_layout))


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

    Exponents in blocks of 1x32 are also packed into words, which is the fastest form for MXFP4. On Blackwell so are
    FP32 scales in those blocks, as by `get_mn_major_tma_aligned_packed_ue8m0_tensor`, unless `disable_ue8m0_cast`.
    Rows of four scales or fewer stay unpacked. Block scales are returned as they are. A single word in blocks finer
    than 128 gets a stride of 1 along K, so that a GEMM with no recipe refuses it.

    `recipe` is `(gran_m, gran_n, gran_k)` with `is_sfa`, or `(gran_mn, gran_k)` without.
    """
    name = "transform_sf_into_required_layout"
    check_tensor(name, "sf", sf, (*SCALE_DTYPES, torch.uint8), min_ndim=2)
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
    if sf.dtype == torch.uint8:
        refuse_nvfp4_bytes(name, "sf", sf.dtype, depth, depth)
        sf = reinterpret(sf, UE8M0)
    if is_single_word(sf.dtype, sf.shape) and depth < min(k, 128):
        return without_default_block(to_tma_columns(sf))
    if rows != 1:
        return sf
    packs = depth == MX_BLOCK and shape[-1] > SCALES_PER_WORD  # A single word would pass for a block of 128.
    if depth == MX_BLOCK and sf.dtype == UE8M0:
        return to_tma_columns(join_words(to_bits(sf))) if packs else sf
    if packs and sf.dtype == torch.float32 and not disable_ue8m0_cast and is_blackwell(sf.device):
        sf = _pack_rows(name, sf, psum_layout)
    return to_tma_columns(sf)


def is_blackwell(device: torch.device) -> bool:
    """Engines choose scale formats by the GPU, and on Blackwell expect packed int32."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_properties(device).major in (10, 12)


def _pack_rows(operation: str, sf: torch.Tensor, psum_layout: torch.Tensor | None) -> torch.Tensor:
    if psum_layout is not None:
        check_tensor(operation, "psum_layout", psum_layout, INDEX_DTYPES, min_ndim=1)
    if can_check(sf) and psum_layout is None:
        check_powers(operation, "sf", sf)
    elif can_check(sf) and psum_layout is not None and sf.shape[:-2].numel() == 1:  # It describes one matrix.
        first, alignment = 0, get_mk_alignment_for_contiguous_layout()
        for end in psum_layout.flatten().clamp(min=0).tolist():
            check_powers(operation, "sf", sf[..., first:end, :])
            first = align(end, alignment)
    return pack_exponents(sf)
