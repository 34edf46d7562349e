"""The models of the race: real layers, fewer of them, and seeded weights."""

import math
import zlib
from typing import Any

import torch

VOCABULARY = 8192

_INPUT_SCALE, _NVFP4_SCALE = 2.0**-5, 128.0
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {
    "vocab_size": VOCABULARY,
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": _FP8,
}
_QWEN = {  # 16 of Qwen3-30B-A3B's 48 layers.
    **_COMMON,
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 16, "hidden_size": 2048,
    "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 40960, "rope_theta": 1e6,
    "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
_LLAMA = {  # 8 of Llama-3.1-8B's 32 layers.
    **_COMMON,
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 8, "hidden_size": 4096,
    "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072,
    "rope_theta": 5e5,
}  # fmt: skip
_EIGHT_BITS = {"num_bits": 8, "type": "float", "symmetric": True}
_CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**_EIGHT_BITS, "strategy": "channel", "dynamic": False},
            "input_activations": {**_EIGHT_BITS, "strategy": "token", "dynamic": True},
        }
    },
}


def _in_modelopt(config: dict[str, Any], algorithm: str) -> dict[str, Any]:
    stated = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*mlp.gate"]}
    return config | {"quantization_config": stated}


CONFIGS: dict[str, dict[str, Any]] = {
    "qwen": _QWEN,
    "qwen-channel": _QWEN | {"num_hidden_layers": 8, "quantization_config": _CHANNELS},
    "qwen-nvfp4": _in_modelopt(_QWEN | {"num_hidden_layers": 8}, "NVFP4"),
    "qwen-mxfp8": _in_modelopt(_QWEN | {"num_hidden_layers": 8}, "MXFP8"),
    "llama-static": _in_modelopt(_LLAMA, "FP8"),
    "gpt-oss": {  # 8 of gpt-oss-20b's 24 layers.
        **_COMMON,
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 8, "hidden_size": 2880,
        "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "attention_bias": True, "sliding_window": 128,
        "swiglu_limit": 7.0, "max_position_embeddings": 131072, "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0,
            "beta_slow": 1.0, "truncate": False,
        },
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "dsv32": {  # 7 layers of one rank of DeepSeek-V3.2 at TP=8.
        **_COMMON,
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "num_hidden_layers": 7,
        "hidden_size": 7168, "intermediate_size": 2304, "moe_intermediate_size": 256, "n_routed_experts": 256,
        "n_shared_experts": 1, "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 8, "topk_group": 4,
        "scoring_func": "sigmoid", "topk_method": "noaux_tc", "routed_scaling_factor": 2.5, "num_attention_heads": 16,
        "num_key_value_heads": 16, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
        "max_position_embeddings": 163840, "rope_theta": 10000, "num_nextn_predict_layers": 0,
        "quantization_config": {**_FP8, "scale_fmt": "ue8m0"},
    },
}  # fmt: skip


def seed_weights(model: torch.nn.Module) -> None:
    """vLLM's own dummy weights send every token to the same experts. Each product keeps the size of its input."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        tensor = parameter.data
        draw = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        if "scale_inv" in name:
            tensor.fill_(2.0 ** -round(6 + math.log2(tensor.shape[-1] * 128) / 2))
        elif "weight_scale" in name:
            _seed_scales(name, tensor, parameters[name.partition("_scale")[0]])
        elif name.endswith("input_scale"):
            tensor.fill_(_INPUT_SCALE)
        elif tensor.dtype == torch.float8_e4m3fn:
            for part in tensor.view(-1).split(1 << 26):
                part.copy_(torch.randn(part.shape, generator=draw, device=part.device).mul_(64).clamp_(-448, 448))
        elif tensor.dtype == torch.uint8:
            tensor.random_(256, generator=draw)
        elif "norm" in name or name.endswith("_scale"):
            tensor.fill_(float(not name.endswith("bias")))
        elif tensor.is_floating_point():
            deviation = 0.001 if tensor.ndim < 2 else 1 if "embed" in name else tensor.shape[-1] ** -0.5
            tensor.normal_(0, deviation, generator=draw)


def _seed_scales(name: str, scales: torch.Tensor, weight: torch.Tensor) -> None:
    """In any format but block FP8. Random FP4 codes have a deviation of 3, and our FP8 values one of 64."""
    is_fp4 = weight.dtype == torch.uint8
    exponent = -round(math.log2(3 * (2 * weight.shape[-1]) ** 0.5 if is_fp4 else 64 * weight.shape[-1] ** 0.5))
    if scales.dtype == torch.uint8:
        scales.fill_(127 + exponent)
    elif scales.dtype == torch.float8_e4m3fn:
        scales.fill_(_NVFP4_SCALE)
    else:
        scales.fill_(2.0**exponent / (_NVFP4_SCALE if name.endswith("_scale_2") else 1))


def seed_uneven_weights(model: torch.nn.Module) -> None:
    """Scales differ from block to block and are no powers of two, so a misplaced or rounded one shows."""
    seed_weights(model)
    for name, parameter in model.named_parameters():
        if "scale_inv" in name:
            draw = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
            parameter.data.mul_(torch.empty_like(parameter.data).uniform_(0.5, 1.5, generator=draw))
