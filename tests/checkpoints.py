"""A small Qwen3-MoE checkpoint with random FP8 weights, in each of the forms in which such models are published."""

import json

import torch

from oracle import FP8

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS, LAYERS = 1024, 2048, 768, 16, 2
HEADS, KEY_HEADS, HEAD_SIZE = 32, 4, 128

_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INTERMEDIATE,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_EIGHT_BITS = {"num_bits": 8, "type": "float", "symmetric": True}
QUANTIZATIONS = {
    "block": {**_FP8, "weight_block_size": [128, 128]},
    "tensor": _FP8,
    "channel": {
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
    },
}


def write_checkpoint(folder, scaling):
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**_CONFIG, "quantization_config": QUANTIZATIONS[scaling]}))
    save_file(dict(_tensors(scaling)), folder / "model.safetensors")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def _tensors(scaling):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def linear(name, n, k):
        yield f"{name}.weight", (normal(n, k) * 64).clamp(-448, 448).to(FP8)
        shape = {"block": (n // 128, k // 128), "tensor": (), "channel": (n, 1)}[scaling]
        yield f"{name}.weight_scale{'_inv' * (scaling == 'block')}", torch.full(shape, k**-0.5 / 64)

    yield "model.embed_tokens.weight", normal(VOCABULARY, HIDDEN).bfloat16()
    yield "lm_head.weight", (normal(VOCABULARY, HIDDEN) * HIDDEN**-0.5).bfloat16()
    yield "model.norm.weight", torch.ones(HIDDEN).bfloat16()
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norms = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
        for name, size in (norms | {"self_attn.q_norm": HEAD_SIZE, "self_attn.k_norm": HEAD_SIZE}).items():
            yield f"{layer}.{name}.weight", torch.ones(size).bfloat16()
        for name, heads in {"q": HEADS, "k": KEY_HEADS, "v": KEY_HEADS}.items():
            yield from linear(f"{layer}.self_attn.{name}_proj", heads * HEAD_SIZE, HIDDEN)
        yield from linear(f"{layer}.self_attn.o_proj", HIDDEN, HEADS * HEAD_SIZE)
        yield f"{layer}.mlp.gate.weight", (normal(EXPERTS, HIDDEN) * HIDDEN**-0.5).bfloat16()
        for expert in (f"{layer}.mlp.experts.{index}" for index in range(EXPERTS)):
            yield from linear(f"{expert}.gate_proj", INTERMEDIATE, HIDDEN)
            yield from linear(f"{expert}.up_proj", INTERMEDIATE, HIDDEN)
            yield from linear(f"{expert}.down_proj", HIDDEN, INTERMEDIATE)
