import itertools
import pkgutil
import re
from pathlib import Path

import pytest

from anygemm import compat
from anygemm.compat.absent import NAMES_BY_REASON

MANUAL = (Path(__file__).parents[2] / "docs" / "deepgemm.md").read_text(encoding="utf-8")


def expand(text):
    """The names in a text, where `a_{b,c}` stands for `a_b` and `a_c`."""
    words = [re.split(r"[{}]", word) for word in re.findall(r"(?:\w|\{[\w,]+\})+", text)]
    return {"".join(parts) for word in words for parts in itertools.product(*(part.split(",") for part in word))}


# What DeepGEMM 2.6, vLLM's copy and SGLang's fork export between them, and what their clients ask for.
DEEPGEMM = expand("""
    {fp8,fp8_fp4,bf16,cublaslt}_gemm_{nt,nn,tn,tt} {fp4,cublaslt_nvfp4}_gemm_nt fp8_gemm_nt_skip_head_mid
    m_grouped_{fp8,fp8_fp4,fp4,bf16}_gemm_nt_{contiguous,masked} m_grouped_{fp8,fp8_fp4,bf16}_gemm_nn_contiguous
    {fp8,bf16}_m_grouped_gemm_nt_masked k_grouped_{fp8,fp4}_gemm_nt_contiguous k_grouped_{fp8,bf16}_gemm_tn_contiguous
    batched_{syrk,symm} {,fp8_}einsum tf32_hc_prenorm_gemm{,_dual}

    {fp8,fp8_fp4}_{,paged_}mqa_logits fp8_fp4_{,paged_}sparse_mqa_logits get_{,paged_}{,sparse_}mqa_logits_metadata
    {fp8_fp4_mqa_logits,get_mqa_logits_metadata}_legacy

    {fp8,fp8_fp4,bf16,nvfp4,fp4_fp4}_mega_moe {,SM90,NVFP4}SymmBuffer get_symm_buffer_for_{,sm90_}mega_moe
    mega_moe_pre_dispatch{,_sm90} get_block_m_for_{,nvfp4_}mega_moe transform_weights_for_mega_moe{,_sm90}
    {transform_fp8_block_sf,transform_fp4_sf,relayout_fp4_weights}_for_sm90_mega_moe transform_scales_for_mega_moe
    {requantize_fp8_weights,clamp_fp4_exponent_span}_for_sm90_mega_moe MegaMoECombineEpilogue mega

    {set,get}_{num_sms,pdl,tc_util,compile_mode} {use,get}_deterministic_algorithms set_ignore_compile_dims
    set_block_size_multiple_of shutdown {set_mk,get_mk,get_m,get_k,get_theoretical_mk}_alignment_for_contiguous_layout

    transform_{,ue4m3_}sf_into_required_layout get_mn_major_tma_aligned_tensor get_tma_aligned_size
    get_{,k_grouped_}mn_major_tma_aligned_packed_ue8m0_tensor per_{token,block,channel,custom_dims}_cast_to_fp8
    per_token_cast_to_{fp4,nvfp4} cast_back_from_{fp8,fp4} transpose_packed_fp4 ceil_div align ceil_to_ue8m0
    pack_{ue8m0,ue4m3}_to_int unpack_{ue8m0,ue4m3,e4m3_sf}_from_int cast_to_ue4m3 init_dist uneven_all_gather dist_print

    get_num_locality_domains is_localization_available localize{,_rows} is_localized destroy_localizer locality_domain
    epilogue bf16_mega_gate get_bf16_mega_gate_config mega_mhc _C jit __version__
    gemm_fp8_fp8_bf16_nt m_grouped_gemm_fp8_fp8_bf16_nt_{contiguous,masked} get_col_major_tma_aligned_tensor
""")
TESTING = expand("bench{,_kineto} calc_diff count_bytes assert_bitwise_equal get_arch_major test_filter ignore_env")
LEGACY = expand("""
    {,a_fused_}m_grouped_bf16_gemm_{nt,nn}_contiguous_tl {a,b}_fused_k_grouped_bf16_gemm_tn_contiguous_tl
""")
ABSENT = {name: reason for reason, names in NAMES_BY_REASON.items() for name in names}
FUNCTIONS = {name for name, value in vars(compat).items() if callable(value) and not name.startswith("_")}


def test_each_of_deepgemms_names_is_a_function_or_has_a_reason():
    assert DEEPGEMM - set(ABSENT) == FUNCTIONS | {"mega", "_C"}
    assert set(ABSENT) <= DEEPGEMM
    for module, names in ((compat.testing, TESTING), (compat.legacy, LEGACY)):
        assert {name for name in module.__all__ if callable(getattr(module, name))} == names


def test_the_manual_has_every_function_and_the_same_reasons():
    present, _, rest = MANUAL.partition("| Absent names | Reason |\n|---|---|\n")
    rows = [line.split("|")[1:3] for line in rest.partition("\n\n")[0].splitlines()]
    assert {name: reason.strip() for names, reason in rows for name in expand(names)} == ABSENT
    assert (FUNCTIONS | TESTING | LEGACY) - expand(present) == set()


def test_an_absent_name_says_why():
    for name, reason in ABSENT.items():
        assert not hasattr(compat, name)
        with pytest.raises(AttributeError, match=re.escape(f"'{name}': {reason}")):
            getattr(compat, name)
        with pytest.raises(ImportError, match=name):
            exec(f"from anygemm.compat import {name}")
    with pytest.raises(AttributeError, match=r"has no attribute 'misspelt'$"):
        _ = compat.misspelt


@pytest.mark.parametrize("module", [compat.utils.layout, compat.utils.math, compat.utils.dist])
def test_utilities_resolve_at_every_level(module):
    assert module.__all__
    for each in module.__all__:
        assert getattr(compat, each) is getattr(compat.utils, each) is getattr(module, each)


def test_no_submodule_hides_a_function():
    modules = [module.name for module in pkgutil.iter_modules(compat.__path__)]
    assert [name for name in modules if callable(getattr(compat, name, None))] == []
