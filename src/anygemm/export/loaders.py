"""Where transformers 5.27, vLLM 0.26 to 0.36 and SGLang 1.0 treat a family or a name in a way of their own."""

import re

# In transformers, their projections are no `torch.nn.Linear`, and would take FP8 codes for values.
OWN_LINEARS = ("gpt2", "falcon", "openai-gpt", "imagegpt")
# It may cut other families' fused projections apart as it loads them, and then drops their scales.
KEPT_FUSED = (
    *("phi3", "phi4_multimodal", "glm", "glm4", "granitemoeshared", "granitemoehybrid", "minimax"),
    *("bloom", "gpt_bigcode", "gpt_neox", "gpt_neox_japanese", "persimmon"),
)
# It cuts a float projection of theirs into parts that it expects to be quantised.
CUTS_FLOATS = ("lara_mini",)
# It has no rule that stacks their experts.
GRANITE = ("granitemoe", "granitemoeshared", "granitemoehybrid")
# Loaders take quantised experts one by one. These families may be saved with stacked ones, which we cut apart.
UNSTACKED = (
    *GRANITE,
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "olmoe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa"),
)
# A head that is tied to the embedding has no tensor to give its name.
_HEADS = ("lm_head", "embed_out", "output_projection", "proj_out", "cls.predictions.decoder", "decoder$")
# Engines look a layer up under their own name for it. If that is not listed, they cast its float weights to FP8.
_ENGINES_NAMES = {
    r"\.([qkv]_proj|qkv)$": ".qkv_proj",
    r"\.(gate|up)_proj$": ".gate_up_proj",
    r"\.(q_a_proj|kv_a_proj_with_mqa)$": ".fused_qkv_a_proj",
    r"\.in_proj_[ba]$": ".in_proj_ba",
    r"\.mamba(?=\.)": ".mixer",
}


def with_aliases(left: list[str]) -> list[str]:
    """The modules that stay in floating point, under every name by which a loader may ask for them."""
    return list(dict.fromkeys([*left, *map(engines_name, left), *_HEADS]))


def engines_name(module: str) -> str:
    for pattern, name in _ENGINES_NAMES.items():
        module = re.sub(pattern, name, module)
    return module
