"""The families of models that anygemm knows, and `describe_model`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from anygemm.core.errors import ArgumentError
from anygemm.models.blocks import Blocks
from anygemm.models.checkpoint import Checkpoint, find_config
from anygemm.models.config import Config, read_config
from anygemm.models.layers import Layer, Model
from anygemm.models.modules import Renames
from anygemm.models.split import Split


class Family(NamedTuple):
    attention: Callable[[Blocks], Iterator[Layer]]
    defaults: Mapping[str, int]  # transformers' values for omitted keys.
    renames: Renames = ()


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

_NUMBERED = (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))
_V4_ATTENTION = [(f"{name}_proj", f"w{name}") for name in ("q_a", "q_b", "kv", "o_a", "o_b")]
_V4_NAMES = (("compressor.", ""), ("self_attn", "attn"), ("mlp", "ffn"), *_V4_ATTENTION, *_NUMBERED)
_KIMI_NAMES = (*((f"mlp.{name}", f"block_sparse_moe.{name}") for name in ("experts", "shared", "routed")), *_NUMBERED)

FAMILIES = {
    "deepseek_v3": Family(Blocks.latent_attention, _V3),
    "deepseek_v32": Family(Blocks.latent_attention, _V3 | _INDEXER),
    "deepseek_v4": Family(Blocks.compressed_attention, _V4, _V4_NAMES),
    "glm4_moe": Family(Blocks.grouped_query_attention, _GLM4),
    "glm4v_moe_text": Family(Blocks.grouped_query_attention, _GLM4 | {"attention_bias": True}),
    "glm_moe_dsa": Family(Blocks.latent_attention, _GLM5),
    "kimi_k2": Family(Blocks.latent_attention, _V3),
    "kimi_linear": Family(Blocks.hybrid_attention, _KIMI, _KIMI_NAMES),
    "qwen3": Family(Blocks.grouped_query_attention, _QWEN3),
    "qwen3_moe": Family(Blocks.grouped_query_attention, _QWEN3_MOE),
    "qwen3_vl_moe_text": Family(Blocks.grouped_query_attention, _QWEN3_VL),
}
# The family of a multimodal model's `text_config`, if that names none itself.
_TEXT_FAMILIES = {
    "glm4v_moe": "glm4v_moe_text",
    "kimi_k25": "kimi_k2",
    "kimi_k3": "kimi_linear",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}


def describe_model(path: Path, tp: int = 1, ep: int = 1) -> Model:
    """The layers of one rank. Raises `ArgumentError` for a bad config or an impossible split."""
    outer = read_config(find_config(path))
    text = outer.section("text_config") if outer.get("text_config") else outer
    name = _family_name(text, outer)
    family, split = FAMILIES[name], Split(tp, ep)
    checkpoint = Checkpoint(outer, text, family.renames)
    blocks = Blocks(text.with_defaults(family.defaults), split, checkpoint)
    layers = [*family.attention(blocks), *blocks.feed_forward()]
    text.check_sizes()
    checkpoint.check()
    split.check()
    is_fp16 = (text.word("dtype") or outer.word("dtype")).removeprefix("TORCH.") == "FLOAT16"
    return Model(name, torch.float16 if is_fp16 else torch.bfloat16, layers)


def _family_name(text: Config, outer: Config) -> str:
    given = text.get("model_type") or outer.get("model_type") or next(iter(text.items("architectures")), None)
    names = {name.replace("_", ""): name for name in FAMILIES} | {
        name.replace("_", ""): family for name, family in _TEXT_FAMILIES.items()
    }
    spelling = str(given).lower().replace("_", "").removesuffix("forcausallm").removesuffix("forconditionalgeneration")
    if spelling not in names:
        found = "has neither model_type nor architectures" if given is None else f"has the unknown architecture {given}"
        known = f"Shapes can be derived for {', '.join(FAMILIES)}, also as a text_config"
        raise ArgumentError(f"{text.path} {found}. {known}. Other models still run, and compile at first use.")
    return names[spelling]
