"""Small Qwen3-MoE, DeepSeek-V3.2 and gpt-oss checkpoints with random weights, in each form that such models have."""

import json
import math

import torch

from fp4 import fp4_values
from oracle import FP8, exact_values
from servers import writers

VOCABULARY = 1024

_COMMON = {
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 2048,
    "hidden_act": "silu",
    "num_hidden_layers": 2,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
QWEN = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "mlp_only_layers": [], "attention_bias": False,
    "moe_intermediate_size": 768, "num_experts": 16, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128,
}  # fmt: skip
DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "first_k_dense_replace": 1,
    "intermediate_size": 2304, "moe_intermediate_size": 256, "n_routed_experts": 16, "n_shared_experts": 1,
    "moe_layer_freq": 1, "n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
    "routed_scaling_factor": 2.5, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_n_heads": 64,
    "index_head_dim": 128, "index_topk": 2048, "rope_theta": 10000, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1,
}  # fmt: skip
GPT_OSS = _COMMON | {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880,
    "num_local_experts": 8, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "sliding_window": 128,
    "attention_bias": True, "swiglu_limit": 7.0, "rope_theta": 150000, "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0,
        "beta_slow": 1.0, "truncate": False,
    },
}  # fmt: skip


def _compressed(weights, activations):
    eight_bits = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**eight_bits, **weights, "dynamic": False},
        "input_activations": {**eight_bits, **activations, "dynamic": True},
    }
    header = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return header | {"ignore": ["lm_head", "re:.*mlp.gate$"], "config_groups": {"group_0": group}}


_FP8 = writers.FP8_METHOD
QUANTIZATIONS = {
    "block": {**_FP8, "weight_block_size": [128, 128]},
    "mxfp4": {**_FP8, "weight_block_size": [128, 128], "store_dtype": "mxfp4"},  # Of the routed experts only.
    "bf16 scales": {**_FP8, "weight_block_size": [128, 128]},  # As Qwen's are.
    "v4": {**_FP8, "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},  # MXFP4 experts, and UE8M0 scales.
    "compressed": _compressed(
        {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}
    ),
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
}


class Checkpoint:
    """Scales differ from block to block and are no powers of two, so a misplaced or rounded one shows."""

    def __init__(self, folder, config, form, seed=0):
        from safetensors.torch import save_file
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        self.folder, self.config, self.form, self.tensors = folder, config, form, {}
        self._generator = torch.Generator().manual_seed(seed)
        self._add_model()
        folder.mkdir(exist_ok=True)
        stated = QUANTIZATIONS.get(form) or writers.quantization_config(form)
        (folder / "config.json").write_text(json.dumps({**config, "quantization_config": stated}))
        save_file(self.tensors, folder / "model.safetensors")
        words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)

    def exact(self, name):
        """A weight in FP64."""
        if self.form in writers.FORMS:
            parts = (key.rpartition(".") for key in self.tensors)
            return writers.exact({part: self.tensors[f"{name}.{part}"] for module, _, part in parts if module == name})
        data = self.tensors[f"{name}.weight"]
        scales = self.tensors.get(f"{name}.weight_scale", self.tensors.get(f"{name}.weight_scale_inv"))
        if data.dtype == torch.uint8:
            return fp4_values((data, scales.view(torch.float8_e8m0fnu)))
        return exact_values((data, scales.float()), (128, 128))

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _plain(self, name, n, k):
        self.tensors[f"{name}.weight"] = (self._normal(n, k) * k**-0.5).bfloat16()

    def _norms(self, prefix, **sizes):
        self.tensors |= {f"{prefix}.{name}.weight": torch.ones(size).bfloat16() for name, size in sizes.items()}

    def _linear(self, name, n, k, bias=False):
        if bias:
            self.tensors[f"{name}.bias"] = self._normal(n).bfloat16()
        if self.form == "gpt-oss" or (self.form == writers.WITHOUT_EXPERTS and ".experts." in name):
            self._plain(name, n, k)
            return
        if self.form in writers.FORMS:
            written = writers.write(self.form, n, k, self._generator)
            self.tensors |= {f"{name}.{part}": tensor for part, tensor in written.items()}
            return
        if self.form in ("mxfp4", "v4") and ".experts." in name:
            self.tensors[f"{name}.weight"], self.tensors[f"{name}.weight_scale"] = self._mxfp4(n, k)
            return
        shape = -(-n // 128), -(-k // 128)
        suffix = "_inv" * (self.form in ("block", "mxfp4", "bf16 scales", "v4"))
        self.tensors[f"{name}.weight"] = (self._normal(n, k) * 64).clamp(-448, 448).to(FP8)
        scales = (0.5 + torch.rand(shape, generator=self._generator)) / 64 / k**0.5
        dtype = {"bf16 scales": torch.bfloat16, "v4": torch.float8_e8m0fnu}.get(self.form, torch.float32)
        self.tensors[f"{name}.weight_scale{suffix}"] = scales.to(dtype)

    def _mxfp4(self, *shape):
        *rows, k = shape
        middle, options = 127 - round(math.log2(3 * k**0.5)), {"generator": self._generator, "dtype": torch.uint8}
        data = torch.randint(256, (*rows, k // 2), **options)
        return data, torch.randint(middle - 1, middle + 2, (*rows, k // 32), **options)

    def _mlp(self, name, width):
        hidden = self.config["hidden_size"]
        for part, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            if not (part == "up" and ".experts." in name and self.config.get("has_ungated_experts")):
                self._linear(f"{name}.{part}_proj", *shape)

    def _experts(self, name, count):
        self._plain(f"{name}.gate", count, self.config["hidden_size"])
        for expert in range(count):
            self._mlp(f"{name}.experts.{expert}", self.config["moe_intermediate_size"])

    def _add_model(self):
        config, hidden = self.config, self.config["hidden_size"]
        self.tensors["model.embed_tokens.weight"] = self._normal(VOCABULARY, hidden).bfloat16()
        self._plain("lm_head", VOCABULARY, hidden)
        self._norms("model", norm=hidden)
        others = {"qwen3_moe": self._add_qwen_layer, "gpt_oss": self._add_gpt_oss_layer}
        add_layer = others.get(config["model_type"], self._add_deepseek_layer)
        for index in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
            self._norms(f"model.layers.{index}", input_layernorm=hidden, post_attention_layernorm=hidden)
            add_layer(f"model.layers.{index}", index)

    def _add_qwen_layer(self, layer, index):
        config, hidden, head_size = self.config, self.config["hidden_size"], self.config["head_dim"]
        queries, keys = (config[heads] * head_size for heads in ("num_attention_heads", "num_key_value_heads"))
        self._norms(f"{layer}.self_attn", q_norm=head_size, k_norm=head_size)
        for name, n in {"q": queries, "k": keys, "v": keys}.items():
            self._linear(f"{layer}.self_attn.{name}_proj", n, hidden, config["attention_bias"])
        self._linear(f"{layer}.self_attn.o_proj", hidden, queries)
        if index in config["mlp_only_layers"]:
            self._mlp(f"{layer}.mlp", config["intermediate_size"])
        else:
            self._experts(f"{layer}.mlp", config["num_experts"])

    def _add_gpt_oss_layer(self, layer, _):
        config, hidden, width = self.config, self.config["hidden_size"], self.config["intermediate_size"]
        heads, experts = config["num_attention_heads"], config["num_local_experts"]
        queries, keys = heads * 64, config["num_key_value_heads"] * 64
        for name, shape in {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}.items():
            self._linear(f"{layer}.self_attn.{name}_proj", *shape, bias=True)
        self._linear(f"{layer}.self_attn.o_proj", hidden, queries, bias=True)
        self._linear(f"{layer}.mlp.router", experts, hidden, bias=True)
        self.tensors[f"{layer}.self_attn.sinks"] = self._normal(heads).bfloat16()
        for name, (n, k) in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
            (data, scales), bias = self._mxfp4(experts, n, k), self._normal(experts, n).bfloat16()
            parts = {"blocks": data.view(experts, n, -1, 16), "scales": scales, "bias": bias}
            self.tensors |= {f"{layer}.mlp.experts.{name}_{part}": tensor for part, tensor in parts.items()}

    def _add_deepseek_layer(self, layer, index):
        config, hidden, heads = self.config, self.config["hidden_size"], self.config["num_attention_heads"]
        shapes = {
            "q_a_proj": (1536, hidden),
            "kv_a_proj_with_mqa": (576, hidden),
            "q_b_proj": (heads * 192, 1536),
            "kv_b_proj": (heads * 256, 512),
            "o_proj": (hidden, heads * 128),
            "indexer.wq_b": (64 * 128, 1536),
        }
        for name, shape in shapes.items():
            self._linear(f"{layer}.self_attn.{name}", *shape)
        is_left_alone = self.form in writers.FORMS  # The engine can dequantise it only from blocks.
        (self._plain if is_left_alone else self._linear)(f"{layer}.self_attn.indexer.wk", 128, hidden)
        self._norms(f"{layer}.self_attn", q_a_layernorm=1536, kv_a_layernorm=512, **{"indexer.k_norm": 128})
        self.tensors[f"{layer}.self_attn.indexer.k_norm.bias"] = torch.zeros(128).bfloat16()
        self._plain(f"{layer}.self_attn.indexer.weights_proj", 64, hidden)
        if index < config["first_k_dense_replace"]:
            self._mlp(f"{layer}.mlp", config["intermediate_size"])
            return
        self._experts(f"{layer}.mlp", config["n_routed_experts"])
        self._mlp(f"{layer}.mlp.shared_experts", config["moe_intermediate_size"])
        self.tensors[f"{layer}.mlp.gate.e_score_correction_bias"] = torch.zeros(config["n_routed_experts"])
        if index == config["num_hidden_layers"]:  # It predicts the token after next.
            self._norms(layer, enorm=hidden, hnorm=hidden, **{"shared_head.norm": hidden})
            self._plain(f"{layer}.eh_proj", hidden, 2 * hidden)
            self._plain(f"{layer}.shared_head.head", VOCABULARY, hidden)
            self.tensors[f"{layer}.embed_tokens.weight"] = self.tensors["model.embed_tokens.weight"].clone()
