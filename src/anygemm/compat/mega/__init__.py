"""The names of `deep_gemm.mega`: a whole MoE layer over a group of ranks, in one call."""

from anygemm.compat.mega.buffers import (
    SM90SymmBuffer,
    SymmBuffer,
    get_block_m_for_mega_moe,
    get_symm_buffer_for_mega_moe,
    get_symm_buffer_for_sm90_mega_moe,
)
from anygemm.compat.mega.functions import bf16_mega_moe, fp8_fp4_mega_moe, fp8_mega_moe
from anygemm.compat.mega.nvfp4 import NVFP4SymmBuffer, get_block_m_for_nvfp4_mega_moe, nvfp4_mega_moe
from anygemm.compat.mega.staging import mega_moe_pre_dispatch, mega_moe_pre_dispatch_sm90
from anygemm.compat.mega.transforms import (
    clamp_fp4_exponent_span_for_sm90_mega_moe,
    relayout_fp4_weights_for_sm90_mega_moe,
    requantize_fp8_weights_for_sm90_mega_moe,
    transform_fp4_sf_for_sm90_mega_moe,
    transform_fp8_block_sf_for_sm90_mega_moe,
    transform_weights_for_mega_moe,
    transform_weights_for_mega_moe_sm90,
)

__all__ = [
    "NVFP4SymmBuffer",
    "SM90SymmBuffer",
    "SymmBuffer",
    "bf16_mega_moe",
    "clamp_fp4_exponent_span_for_sm90_mega_moe",
    "fp8_fp4_mega_moe",
    "fp8_mega_moe",
    "get_block_m_for_mega_moe",
    "get_block_m_for_nvfp4_mega_moe",
    "get_symm_buffer_for_mega_moe",
    "get_symm_buffer_for_sm90_mega_moe",
    "mega_moe_pre_dispatch",
    "mega_moe_pre_dispatch_sm90",
    "nvfp4_mega_moe",
    "relayout_fp4_weights_for_sm90_mega_moe",
    "requantize_fp8_weights_for_sm90_mega_moe",
    "transform_fp4_sf_for_sm90_mega_moe",
    "transform_fp8_block_sf_for_sm90_mega_moe",
    "transform_weights_for_mega_moe",
    "transform_weights_for_mega_moe_sm90",
]
