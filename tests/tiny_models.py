"""Small transformers models with random weights."""

import torch

_SIZES = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_ROUTING = {"num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
_LATENT |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # For vLLM.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": _ROUTING | {"num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64},
    "mixtral": _ROUTING | {"num_local_experts": 4},
    "granitemoe": _ROUTING | {"num_local_experts": 4, "attention_multiplier": 1 / 8, "tie_word_embeddings": True},
    "deepseek_v3": _ROUTING
    | _LATENT
    | {"n_routed_experts": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 1},
    "gpt_oss": _ROUTING | {"num_local_experts": 4, "head_dim": 64},
    "nemotron_h": _ROUTING
    | {"n_routed_experts": 4, "moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128, "head_dim": 64}
    | {"layers_block_type": ["attention", "moe"], "n_group": 1, "topk_group": 1},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    | {"head_dim": 64, "global_head_dim": 64, "hidden_size_per_layer_input": 0},
}
MOE = ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3"]
OTHER_MOE = ["gpt_oss", "nemotron_h", "gemma4_text"]  # Their experts are not plain SwiGLUs.
TOKENS = torch.arange(3, 27).view(2, 12)


def build(family, dtype=torch.bfloat16, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | changes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.get_input_embeddings().weight.device), use_cache=False).logits
