"""The sizes of published models, under the keys of their makers' `config.json`, with fewer layers."""

import json

from anygemm.models.rank import describe_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def scheme(**weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": {"dynamic": True}}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}}


V3 = json.loads("""{
    "model_type": "deepseek_v3", "hidden_size": 7168, "num_attention_heads": 128, "intermediate_size": 18432,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "num_hidden_layers": 5, "first_k_dense_replace": 3, "hidden_act": "silu", "torch_dtype": "bfloat16"
}""") | {"quantization_config": FP8}
V32 = V3 | {"model_type": "deepseek_v32", "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V32["quantization_config"] = FP8 | {"scale_fmt": "ue8m0"}
V4_FLASH = json.loads("""{
    "model_type": "deepseek_v4", "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024,
    "o_groups": 8, "o_lora_rank": 1024, "hc_mult": 4, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "num_hidden_layers": 4, "swiglu_limit": 10.0, "expert_dtype": "fp8"
}""") | {"quantization_config": V32["quantization_config"]}
V4_PRO = V4_FLASH | json.loads("""{
    "hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024,
    "n_routed_experts": 384, "moe_intermediate_size": 3072, "expert_dtype": "fp4"
}""")
QWEN3_30B = json.loads("""{
    "model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128, "intermediate_size": 6144, "num_experts": 128, "num_experts_per_tok": 8,
    "num_hidden_layers": 4, "moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": []
}""") | {"quantization_config": FP8}
QWEN3_235B = QWEN3_30B | {"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536}
KIMI_K2 = V3 | {"model_type": "kimi_k2", "num_attention_heads": 64, "n_routed_experts": 384}
KIMI_K3 = json.loads("""{"model_type": "kimi_k3", "text_config": {
    "model_type": "kimi_linear", "hidden_size": 7168, "num_attention_heads": 96, "intermediate_size": 33792,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "mla_use_output_gate": true, "linear_attn_config": {"num_heads": 96, "head_dim": 128}, "first_k_dense_replace": 1,
    "num_experts": 896, "num_shared_experts": 2, "num_experts_per_token": 16, "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584, "hidden_act": "situ", "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0, "num_hidden_layers": 4
}}""") | {"quantization_config": scheme(num_bits=4, type="float", group_size=32) | {"ignore": ["re:.*self_attn.*"]}}
GLM_45 = json.loads("""{
    "model_type": "glm4_moe", "hidden_size": 5120, "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128,
    "attention_bias": true, "intermediate_size": 12288, "n_routed_experts": 160, "n_shared_experts": 1,
    "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "first_k_dense_replace": 3, "num_hidden_layers": 5
}""")
GLM_5 = V32 | json.loads("""{
    "model_type": "glm_moe_dsa", "hidden_size": 6144, "num_attention_heads": 64, "intermediate_size": 12288,
    "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32
}""")


def save(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def describe(folder, config, tp=1, ep=1):
    return describe_model(save(folder, config), tp, ep)


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}
