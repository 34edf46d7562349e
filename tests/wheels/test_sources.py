"""Every name that an engine fetches from `deep_gemm` on Hopper exists, and every call of one binds.

The source does not say which GPU reaches a line, so each use that we do not serve is listed with the engine's gate.
"""

import functools
import inspect
from pathlib import Path

import pytest

from anygemm import compat
from source_uses import Package

_SM100 = "the engine checks for SM100"
_ABSENT = {
    "vllm": {
        "mega MoE refuses NVFP4 on SM90": ("NVFP4SymmBuffer", "get_block_m_for_nvfp4_mega_moe", "nvfp4_mega_moe"),
        "it first asks whether `localize` exists": (
            "get_num_locality_domains",
            "is_localization_available",
            "localize",
        ),
        _SM100: (
            "bf16_mega_gate",
            "destroy_localizer",
            "fp8_fp4_paged_sparse_mqa_logits",
            "fp8_fp4_sparse_mqa_logits",
            "get_bf16_mega_gate_config",
            "get_paged_sparse_mqa_logits_metadata",
            "get_sparse_mqa_logits_metadata",
            "mega_mhc",
        ),
    },
    "aphrodite": {},
    "sglang": {
        "Hopper takes a kernel of SGLang's own for the same rows": ("tf32_hc_prenorm_gemm_dual",),
        "it is for a mega MoE kernel that DeepGEMM has only on Blackwell": ("MegaMoECombineEpilogue",),
        _SM100: (
            "bf16_mega_gate",
            "destroy_localizer",
            "fp8_fp4_paged_sparse_mqa_logits",
            "get_paged_sparse_mqa_logits_metadata",
            "localize",
            "mega_mhc",
            "utils.mlopart",
        ),
    },
}
_OFF_HOPPER_FILES = {
    "models/step5/nvidia/mega_moe.py": _SM100,
    "models/muse_spark/nvidia/mega_moe.py": "its kernels are those that DeepGEMM has only on Blackwell",
    "srt/layers/muse_spark/muse_spark_megamoe.py": "its kernels are those that DeepGEMM has only on Blackwell",
    "srt/hardware_backend/sail/": "it is for another vendor's GPUs and their fork of DeepGEMM",
    "srt/layers/moe/ergo_mega_moe.py": _SM100,
    "srt/models/inkling_common/inkling2_moe.py": "Hopper takes Marlin in place of mega MoE",
    "kernels/ops/moe/inkling2_mega_moe.py": "Hopper takes Marlin in place of mega MoE",
}
_NVFP4 = {"l1_alpha", "l2_alpha", "l2_activation_scale", "l1_alphas", "l2_alphas", "l2_act_scales", "use_x_scales"}
_SHARED_OR_NORMED = {"x_bf16", "post_expert_norm_eps", "post_expert_norm_gamma", "post_expert_norm_scales"}
_OFF_HOPPER_KEYWORDS = {
    # One line of vLLM's calls each format's kernel. Only SM90's formats add the count of tokens, and BF16 is none.
    # It fuses BF16 shared experts only if the signatures have their keywords, and no post-expert norm on SM90.
    ("deep_gemm_mega_moe.py", "fp8_fp4_mega_moe"): {*_NVFP4, *_SHARED_OR_NORMED},
    ("deep_gemm_mega_moe.py", "bf16_mega_moe"): {*_NVFP4, *_SHARED_OR_NORMED, "num_tokens_for_block_m"},
    ("deep_gemm_mega_moe.py", "get_symm_buffer_for_mega_moe"): {"shared_dtype", "with_post_expert_norm"},
    # On SM90, SGLang has returned by then, through `fp8_mega_moe`.
    ("mega_moe.py", "fp8_fp4_mega_moe"): {*_NVFP4, "combine_epilogue", "weight_layout"},
    # SGLang's Kimi K3 has no gate of its own, and DeepGEMM has this call only on Blackwell.
    ("kimi_k3.py", "fp8_fp4_mega_moe"): {"combine_epilogue"},
}
_SURELY_CALLED = {"fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "fp8_fp4_paged_mqa_logits", "fp8_fp4_mega_moe"}


@pytest.fixture(scope="module", params=_ABSENT)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def uses(engine, unpacked):
    found = Package(unpacked / engine / engine).uses()
    return [use for use in found if not use.place.startswith(tuple(_OFF_HOPPER_FILES))]


def fetch(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), compat)


def test_each_name_exists(engine, uses):
    excused = tuple(f"{name}." for names in _ABSENT[engine].values() for name in names)
    assert {use.name for use in uses} >= _SURELY_CALLED
    assert not [use[:2] for use in uses if fetch(use.name) is None and not f"{use.name}.".startswith(excused)]


def test_each_call_binds(uses):
    calls, refused = [use for use in uses if use.positional is not None and fetch(use.name)], []
    for call in calls:
        signature = inspect.signature(fetch(call.name))
        keywords = call.keywords - _OFF_HOPPER_KEYWORDS.get((Path(call.place.partition(":")[0]).name, call.name), set())
        try:
            (signature.bind if call.is_whole else signature.bind_partial)(
                *range(call.positional), **dict.fromkeys(keywords)
            )
        except TypeError as error:
            refused.append(f"{call.name} at {call.place}: {error}")
    assert {call.name for call in calls} >= _SURELY_CALLED
    assert not refused


def test_uses_are_followed_across_files(tmp_path):
    (tmp_path / "utils").mkdir()
    (tmp_path / "utils/deep_gemm.py").write_text("""
def product(*args, **kwargs):
    del kwargs["kept"]
    return _found(*args, added=1, **kwargs)
def load():
    return importlib.import_module("deep_gemm")
def start():
    global _found
    _found = getattr(load(), "gemm", None)
""")
    (tmp_path / "layer.py").write_text("""
from engine.utils.deep_gemm import product as multiply
options = {"first": 1}
options.update(second=2)
multiply(1, 2, kept=3, **options)
load().utils.cast(1)
""")
    calls = {(use.name, use.place, use.positional, use.keywords) for use in Package(tmp_path).uses()}
    assert {
        ("gemm", "utils/deep_gemm.py:4", 0, frozenset({"added"})),
        ("gemm", "layer.py:5", 2, frozenset({"first", "second"})),
        ("utils.cast", "layer.py:6", 1, frozenset()),
    } <= calls
