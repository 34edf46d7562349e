"""The names of `deep_gemm.utils.math`."""

from anygemm.compat.casts import (
    cast_back_from_fp8,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
)
from anygemm.compat.fp4_casts import (
    cast_back_from_fp4,
    per_token_cast_to_fp4,
    per_token_cast_to_nvfp4,
    transpose_packed_fp4,
)
from anygemm.compat.ue4m3 import (
    cast_to_ue4m3,
    pack_ue4m3_to_int,
    transform_ue4m3_sf_into_required_layout,
    unpack_e4m3_sf_from_int,
    unpack_ue4m3_from_int,
)
from anygemm.compat.ue8m0 import ceil_to_ue8m0, pack_ue8m0_to_int, unpack_ue8m0_from_int
from anygemm.core.integers import align, ceil_div

__all__ = [
    "align",
    "cast_back_from_fp4",
    "cast_back_from_fp8",
    "cast_to_ue4m3",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue4m3_to_int",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "per_token_cast_to_nvfp4",
    "transform_ue4m3_sf_into_required_layout",
    "transpose_packed_fp4",
    "unpack_e4m3_sf_from_int",
    "unpack_ue4m3_from_int",
    "unpack_ue8m0_from_int",
]
