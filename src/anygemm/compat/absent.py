"""DeepGEMM's names that anygemm does not have, and why. docs/deepgemm.md has the same table."""

from typing import NoReturn

NAMES_BY_REASON = {
    "its caller in vLLM needs each expert's result normalised, which anygemm does not do": ("fp4_fp4_mega_moe",),
    "its only known use is for TRT-LLM's weight layout, which anygemm does not read": (
        "transform_scales_for_mega_moe",
    ),
    "anygemm does not score listed blocks of keys, which DeepGEMM does only on Blackwell": (
        "fp8_fp4_paged_sparse_mqa_logits",
        "fp8_fp4_sparse_mqa_logits",
        "get_paged_sparse_mqa_logits_metadata",
        "get_sparse_mqa_logits_metadata",
    ),
    "anygemm lacks this fused operation, which DeepGEMM has only on Blackwell": (
        "MegaMoECombineEpilogue",
        "bf16_mega_gate",
        "get_bf16_mega_gate_config",
        "mega_mhc",
        "tf32_hc_prenorm_gemm_dual",
    ),
    "anygemm does not place memory in Blackwell's locality domains": (
        "destroy_localizer",
        "get_num_locality_domains",
        "is_localization_available",
        "is_localized",
        "locality_domain",
        "localize",
        "localize_rows",
    ),
    "anygemm's GEMMs take no epilogue objects, but the dense ones take alpha": ("epilogue",),
    "anygemm has no compiler to call directly": ("jit",),
    "anygemm stands for no one release of DeepGEMM, and has a version of its own": ("__version__",),
    "DeepGEMM 2 renamed it fp8_gemm_nt": ("gemm_fp8_fp8_bf16_nt",),
    "DeepGEMM 2 renamed it m_grouped_fp8_gemm_nt_contiguous": ("m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",),
    "DeepGEMM 2 renamed it m_grouped_fp8_gemm_nt_masked": ("m_grouped_gemm_fp8_fp8_bf16_nt_masked",),
    "DeepGEMM 2 renamed it get_mn_major_tma_aligned_tensor": ("get_col_major_tma_aligned_tensor",),
}
_REASONS = {name: reason for reason, names in NAMES_BY_REASON.items() for name in names}


def explain_absence(name: str) -> NoReturn:
    """The module's `__getattr__`. Only an AttributeError tells `hasattr` that a name is missing."""
    missing = f"module 'anygemm.compat' has no attribute {name!r}"
    raise AttributeError(f"{missing}: {_REASONS[name]}" if name in _REASONS else missing)
