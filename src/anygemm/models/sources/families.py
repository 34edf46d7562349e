"""The families whose tensors follow from the config alone, with neither their weights nor transformers.

No other family needs an entry, as its headers or transformers describe it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from anygemm.models.config import Config
from anygemm.models.modules import Tensor
from anygemm.models.sources.blocks import Blocks, Tensors


class Family(NamedTuple):
    attention: Callable[[Blocks], Tensors]
    vocabulary: int
    defaults: Mapping[str, int]  # transformers' values for omitted keys.
    mlp: str = "mlp"
    moe: str = "mlp"

    def completed(self, config: Config) -> Config:
        return config.with_defaults({"vocab_size": self.vocabulary, **self.defaults})

    def tensors(self, config: Config) -> dict[str, Tensor]:
        """The language model's matrices. Norms and the like are under 0.01% of its size."""
        blocks = Blocks(self.completed(config), self.mlp, self.moe)
        tensors = dict((*blocks.vocabulary(), *self.attention(blocks), *blocks.feed_forward()))
        config.check_sizes()
        return tensors


def _sizes(layers: int, hidden: int, heads: int, mlp: int, experts: int, width: int, **others: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": mlp}
    return sizes | {"n_routed_experts": experts, "moe_intermediate_size": width, **_ROUTING, **others}


_ROUTING = {"num_experts_per_tok": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_V3 = _sizes(61, 7168, 128, 18432, 256, 2048, first_k_dense_replace=3, q_lora_rank=1536, **_LATENT)
_V4 = _sizes(43, 4096, 64, 2048, 256, 2048, head_dim=512, q_lora_rank=1024, o_groups=8, o_lora_rank=1024, **_INDEXER)
_V4 |= {"num_experts_per_tok": 6, "first_k_dense_replace": 0, "index_topk": 512, "hc_mult": 4, "swiglu_limit": 10}
_GLM4 = _sizes(46, 4096, 96, 10944, 128, 1408, num_key_value_heads=8)
_GLM5 = _sizes(78, 6144, 64, 12288, 256, 2048, q_lora_rank=2048, **_LATENT, **_INDEXER)
_GLM5 |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32, "first_k_dense_replace": 3}
_KIMI = _sizes(27, 2304, 32, 9216, 256, 1024, linear_num_heads=32, linear_head_dim=128, **_LATENT)
_QWEN3 = _sizes(32, 4096, 32, 22016, 0, 0, num_key_value_heads=32, head_dim=128)
_QWEN3_MOE = _sizes(24, 2048, 32, 6144, 128, 768, num_key_value_heads=4, n_shared_experts=0, first_k_dense_replace=0)
_QWEN3_VL = _sizes(24, 2048, 16, 5632, 60, 1408, num_key_value_heads=16, n_shared_experts=0, first_k_dense_replace=0)
_QWEN3_VL |= {"num_experts_per_tok": 4}

FAMILIES = {
    "deepseek_v3": Family(Blocks.latent_attention, 129280, _V3),
    "deepseek_v32": Family(Blocks.latent_attention, 129280, _V3 | _INDEXER),
    "deepseek_v4": Family(Blocks.compressed_attention, 129280, _V4, "ffn", "ffn"),
    "glm4_moe": Family(Blocks.grouped_query_attention, 151552, _GLM4),
    "glm4v_moe_text": Family(Blocks.grouped_query_attention, 151424, _GLM4 | {"attention_bias": True}),
    "glm_moe_dsa": Family(Blocks.latent_attention, 154880, _GLM5),
    "kimi_k2": Family(Blocks.latent_attention, 163840, _V3),
    "kimi_linear": Family(Blocks.hybrid_attention, 163840, _KIMI, moe="block_sparse_moe"),
    "qwen3": Family(Blocks.grouped_query_attention, 151936, _QWEN3),
    "qwen3_moe": Family(Blocks.grouped_query_attention, 151936, _QWEN3_MOE),
    "qwen3_vl_moe_text": Family(Blocks.grouped_query_attention, 151936, _QWEN3_VL),
}
# The family of a multimodal model's `text_config`, if that names none itself.
_TEXT_FAMILIES = {
    "glm4v_moe": "glm4v_moe_text",
    "kimi_k25": "kimi_k2",
    "kimi_k3": "kimi_linear",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}


_BY_SPELLING = {name.replace("_", ""): _TEXT_FAMILIES.get(name, name) for name in (*FAMILIES, *_TEXT_FAMILIES)}


def family_name(text: Config, outer: Config) -> str:
    """A key of `FAMILIES`, or else the model's type as it is given, or "" if it has none."""
    kind = text.get("model_type") or outer.get("model_type")
    given = [str(name) for name in (kind, *text.items("architectures")[:1]) if name]
    for name in given:
        spelling = name.lower().replace("_", "").removesuffix("forcausallm").removesuffix("forconditionalgeneration")
        if spelling in _BY_SPELLING:
            return _BY_SPELLING[spelling]
    return next(iter(given), "")
