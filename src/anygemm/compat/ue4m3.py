"""NVFP4's scales: E4M3 numbers, and those packed four to an int32."""

import torch

from anygemm.compat.checks import check_tensor
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.formats.layouts import to_tma_columns
from anygemm.formats.records import FP8_MAX
from anygemm.formats.words import join_words, split_words
from anygemm.runtime.gradients import without_gradient


def cast_to_ue4m3(x: torch.Tensor) -> torch.Tensor:
    """Round to the nearest E4M3 number, 448 at most, and return that in FP32."""
    check_tensor("cast_to_ue4m3", "x", x, FLOAT_DTYPES)
    return without_gradient("cast_to_ue4m3", _as_e4m3(x).float(), [x])


def pack_ue4m3_to_int(x: torch.Tensor) -> torch.Tensor:
    """Round as `cast_to_ue4m3` does and pack along the last axis, low byte first. Zeros fill the last word."""
    check_tensor("pack_ue4m3_to_int", "x", x, (*FLOAT_DTYPES, FP8), min_ndim=1)
    return join_words(_as_e4m3(x).view(torch.uint8))


def unpack_ue4m3_from_int(packed_sf: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_ue4m3_to_int`: four FP32 scales for each word."""
    check_tensor("unpack_ue4m3_from_int", "packed_sf", packed_sf, (torch.int32,), min_ndim=1)
    return split_words(packed_sf).view(FP8).float()


unpack_e4m3_sf_from_int = unpack_ue4m3_from_int


def transform_ue4m3_sf_into_required_layout(sf: torch.Tensor, mn: int) -> torch.Tensor:
    """Pack [..., mn, n] scales as `pack_ue4m3_to_int` does, in the layout of `get_mn_major_tma_aligned_tensor`."""
    name = "transform_ue4m3_sf_into_required_layout"
    check_tensor(name, "sf", sf, (*FLOAT_DTYPES, FP8), min_ndim=2)
    if sf.shape[-2] != mn:
        raise bad_argument(name, "sf", f"have mn = {mn!r} rows", f"shape {list(sf.shape)}")
    return to_tma_columns(pack_ue4m3_to_int(sf))


def _as_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == FP8 else x.detach().clamp(-FP8_MAX, FP8_MAX).to(FP8)
