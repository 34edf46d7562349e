import json

import pytest
import torch

import anygemm
import configs
from anygemm.formats.records import MXFP4, WHOLE_AXIS
from anygemm.models.config import MAX_BYTES
from anygemm.models.layers import Linear, unsupported_format
from anygemm.models.rank import describe_model
from configs import (
    FP8,
    GLM_5,
    GLM_45,
    KIMI_K2,
    KIMI_K3,
    QWEN3_30B,
    V3,
    V4_FLASH,
    V4_PRO,
    V32,
    describe,
    scheme,
    without,
)
from oracle import random_pair


def by_name(model):
    return {layer.name: layer for layer in model.layers}


@pytest.mark.parametrize(
    ("config", "routing", "whole", "eighth"),
    [
        (V3, (256, 8), (4096, 7168, 7168, 2048), (512, 7168, 7168, 256)),
        (V4_FLASH, (256, 6), (4096, 4096, 4096, 2048), (512, 4096, 4096, 256)),
        (V4_PRO, (384, 6), (6144, 7168, 7168, 3072), (768, 7168, 7168, 384)),
        (QWEN3_30B, (128, 8), (1536, 2048, 2048, 768), (192, 2048, 2048, 96)),
        (configs.QWEN3_235B, (128, 8), (3072, 4096, 4096, 1536), (384, 4096, 4096, 192)),
        (KIMI_K2, (384, 8), (4096, 7168, 7168, 2048), (512, 7168, 7168, 256)),
        (KIMI_K3, (896, 16), (6144, 3584, 3584, 3072), (768, 3584, 3584, 384)),
        (GLM_45, (160, 8), (3072, 5120, 5120, 1536), (384, 5120, 5120, 192)),
        (GLM_5, (256, 8), (4096, 6144, 6144, 2048), (512, 6144, 6144, 256)),
    ],
)
def test_the_experts_of_published_models(tmp_path, config, routing, whole, eighth):
    for tp, ep, shapes in ((1, 1, whole), (8, 1, eighth), (8, 8, whole), (2, 16, whole), (16, 2, eighth)):
        if tp < 16 or config is not V4_FLASH:
            experts = by_name(describe(tmp_path, config, tp, ep))["experts"]
            assert (*experts.w13[:2], *experts.w2[:2]) == shapes
            assert (experts.local * ep, experts.top_k) == (experts.total, routing[1]) == routing


V3_SHAPES = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (36864, 7168), (7168, 18432)]


@pytest.mark.parametrize(
    ("config", "tp", "shapes"),
    [
        (V3, 1, V3_SHAPES),
        (V32, 1, [*V3_SHAPES, (8192, 1536)]),
        (V32, 8, [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (4608, 7168), (7168, 2304), (8192, 1536)]),
        (KIMI_K2, 1, [(2112, 7168), (12288, 1536), (16384, 512), (7168, 8192), (36864, 7168)]),
        (KIMI_K2, 8, [(2112, 7168), (1536, 1536), (2048, 512), (7168, 1024), (7168, 2304)]),
        (V4_FLASH, 1, [(1536, 4096), (32768, 1024), (4096, 8192)]),
        (V4_FLASH, 8, [(1536, 4096), (4096, 1024), (4096, 1024)]),
        (V4_PRO, 1, [(2048, 7168), (65536, 1536), (7168, 16384)]),
        (V4_PRO, 8, [(2048, 7168), (8192, 1536), (7168, 2048)]),
        (GLM_5, 1, [(2624, 6144), (16384, 2048), (28672, 512), (6144, 16384)]),
        (GLM_5, 8, [(2624, 6144), (2048, 2048), (3584, 512), (6144, 2048)]),
        (QWEN3_30B, 1, [(5120, 2048), (2048, 4096)]),
        (QWEN3_30B, 8, [(768, 2048), (2048, 512)]),
        (configs.QWEN3_235B, 1, [(9216, 4096), (4096, 8192)]),
        (configs.QWEN3_235B, 8, [(1280, 4096), (4096, 1024)]),
    ],
)
def test_the_dense_weights_of_published_models(tmp_path, config, tp, shapes):
    found = {layer.weight[:2] for layer in describe(tmp_path, config, tp).layers if isinstance(layer, Linear)}
    assert found >= set(shapes)


@pytest.mark.parametrize(
    ("config", "indexer"), [(V32, (64, 128, 2048)), (V4_FLASH, (64, 128, 512)), (GLM_5, (32, 128, 2048))]
)
def test_every_rank_has_the_whole_indexer(tmp_path, config, indexer):
    assert by_name(describe(tmp_path, config, 8))["indexer"][1:] == indexer


@pytest.mark.parametrize(("config", "batches", "streams"), [(V4_FLASH, 1, 16384), (V4_PRO, 2, 28672)])
def test_the_other_products_of_v4(tmp_path, config, batches, streams):
    layers = by_name(describe(tmp_path, config, 8))
    assert (layers["o_a"].batches, *layers["o_a"].weight[:2]) == (batches, 1024, 4096)
    assert layers["hyper-connection"][1:] == (24, streams)
    assert layers["experts"].activation == anygemm.SwiGLU(clamp=10)


def test_a_model_has_only_the_layers_that_it_asks_for(tmp_path):
    assert list(by_name(describe(tmp_path, QWEN3_30B))) == ["qkv", "attention output", "experts"]
    assert "MLP down" in by_name(describe(tmp_path, QWEN3_30B | {"mlp_only_layers": [0]}))
    assert "experts" not in by_name(describe(tmp_path, {"model_type": "qwen3"}))
    layers = by_name(describe(tmp_path, V3 | {"q_lora_rank": None, "n_shared_experts": None}))
    assert (layers["kv_a"].weight[:2], layers["q"].weight[:2]) == ((576, 7168), (24576, 7168))
    assert not {"indexer", "shared expert down"} & set(layers)


def test_blocks_are_those_that_shard_leaves(tmp_path):
    experts = by_name(describe(tmp_path, QWEN3_30B | {"hidden_size": 256}, 8))["experts"]
    for weight, shape, dim, parts in ((experts.w13, (1536, 256), 0, 2), (experts.w2, (256, 768), 1, 1)):
        data, scales = anygemm.shard(random_pair(shape, (128, 128), "cpu"), 3, 8, dim=dim, parts=parts)
        assert (weight.n, weight.k) == data.shape
        assert weight.storage.format.block == (weight.n // scales.shape[0], weight.k // scales.shape[1])


@pytest.mark.parametrize(
    ("config", "saved"),
    [
        (QWEN3_30B, without(QWEN3_30B, "num_experts") | {"num_local_experts": 128, "dtype": "bfloat16"}),
        (QWEN3_30B, QWEN3_30B | {"hidden_size": 2048.0, "num_local_experts": 128, "text_config": None}),
        (QWEN3_30B, without(QWEN3_30B, "model_type") | {"architectures": ["Qwen3MoeForCausalLM"]}),
        (V3, V3 | {"quantization_config": {"quant_method": "fp8"}, "time_step_limit": [float("nan"), float("inf")]}),
        (
            V32,
            without(V32, "first_k_dense_replace") | {"mlp_layer_types": ["dense"] * 3 + ["sparse"] * 2, "head_dim": 64},
        ),
        (V32, V32 | {"model_type": "deepseek_v3"}),
        (V4_FLASH, V4_FLASH | {"model_type": "deepseek_ref", "architectures": ["DeepseekV4ForCausalLM"]}),
        *(
            (V3 | {"quantization_config": usual}, V3 | {"quantization_config": named})
            for usual, named in [
                ({"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}),
                (scheme(num_bits=8, type="float", strategy="channel"), {"quant_method": "fbgemm_fp8"}),
                (scheme(num_bits=8, type="float", strategy="channel"), {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
                (scheme(num_bits=8, type="float", strategy="group", group_size=32), {"quant_algo": "MXFP8"}),
            ]
        ),
        (KIMI_K2, {"model_type": "kimi_k25", "text_config": KIMI_K2}),
        (KIMI_K2, {"model_type": "kimi_k25", "text_config": without(KIMI_K2, "model_type")}),
        (V3, {"model_type": "any", "text_config": V3 | {"quantization_config": None}, "quantization_config": FP8}),
        (
            V4_PRO,
            without(V4_PRO, "expert_dtype")
            | {"quantization_config": V4_PRO["quantization_config"] | {"expert_dtype": "fp4"}},
        ),
        (V4_FLASH | {"swiglu_limit": float("inf")}, V4_FLASH | {"swiglu_limit": {"__float__": "Infinity"}}),
        *(
            (full, {key: full[key] for key in ("model_type", "num_hidden_layers", "quantization_config")})
            for full in (V3, V32, V4_FLASH, GLM_5)
        ),
    ],
)
def test_other_spellings_and_omitted_defaults_give_the_same_layers(tmp_path, config, saved):
    assert describe(tmp_path, saved, 8).layers == describe(tmp_path, config, 8).layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_unicode_encoding_and_file_name(tmp_path, encoding):
    text = json.dumps(V3 | {"_name_or_path": "模型"}, indent=2, ensure_ascii=False)
    (tmp_path / "my model.txt").write_text(text, encoding, newline="\r\n")
    assert describe_model(tmp_path / "my model.txt") == describe(tmp_path, V3)


def test_activations_take_the_models_dtype(tmp_path):
    assert describe(tmp_path, V3 | {"torch_dtype": "float16"}).dtype == torch.float16
    assert describe(tmp_path, V3 | {"torch_dtype": "float32"}).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("quantization", "block"),
    [
        (FP8 | {"weight_block_size": [32, 32]}, (32, 32)),
        (FP8 | {"weight_block_size": None}, (WHOLE_AXIS, WHOLE_AXIS)),
        (scheme(num_bits=8, type="float", strategy="block", block_structure=[128, 128]), (128, 128)),
        (scheme(num_bits=8, type="float", strategy="channel"), (1, WHOLE_AXIS)),
        (scheme(num_bits=8, type="float", strategy="group", group_size=32), (1, 32)),
    ],
)
def test_blocks_follow_the_checkpoint(tmp_path, quantization, block):
    assert (
        by_name(describe(tmp_path, V3 | {"quantization_config": quantization}, 8))["experts"].w2.storage.format.block
        == block
    )


@pytest.mark.parametrize("config", [V4_PRO, KIMI_K3])
def test_only_the_experts_are_mxfp4(tmp_path, config):
    layers = by_name(describe(tmp_path, config, 8))
    assert layers["q_b"].weight.storage.scheme == ("fp8_block" if config is V4_PRO else "float")
    assert layers["experts"].w13.storage[:2] == layers["experts"].w2.storage[:2] == ("MXFP4", MXFP4)


@pytest.mark.parametrize(
    ("config", "dense", "experts"),
    [
        (V3 | {"quantization_config": {"quant_method": "awq"}}, "AWQ", "AWQ"),
        (V3 | {"quantization_config": scheme(num_bits=8, type="int")}, "INT8", "INT8"),
    ],
)
def test_other_formats_are_never_taken_for_fp8(tmp_path, config, dense, experts):
    layers = by_name(describe(tmp_path, config))
    assert (unsupported_format(layers["q_b"]), unsupported_format(layers["experts"])) == (dense, experts)


@pytest.mark.parametrize(
    ("config", "tp", "ep", "words"),
    [
        (V3, 3, 1, "128 attention heads do not divide among 3 ranks; 2048 shared expert columns do not"),
        (V3, 1, 6, "256 experts do not divide among 6 ranks"),
        (GLM_45, 8, 20, "one of the two must be a multiple of the other"),
        (GLM_45, 12, 1, "8 key-value heads do not divide among 12 ranks"),
        (V4_FLASH, 16, 1, "8 output groups"),
        ({"model_type": "qwen3"}, 1, 2, "for --ep 2"),
        ({"dim": 7168}, 1, 1, "neither model_type nor architectures"),
        (V3 | {"hidden_size": None}, 1, 1, "hidden_size to be .*, got none"),
        (V3 | {"hidden_size": "7168"}, 1, 1, 'hidden_size to be an integer from 1 to 1048576, got "7168"'),
        (V3 | {"v_head_dim": float("nan")}, 1, 1, "v_head_dim to be an integer .*, got NaN"),
        (V3 | {"num_attention_heads": 0}, 1, 1, "num_attention_heads to be an integer"),
        (V3 | {"num_experts_per_tok": 257}, 1, 1, "num_experts_per_tok to be at most the 256 routed experts, got 257"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, 1, 1, "num_experts_per_tok to be at most .* 8 by default"),
        (QWEN3_30B | {"num_experts": -1}, 1, 1, "expected num_experts to be an integer"),
        (QWEN3_30B | {"num_key_value_heads": 64}, 1, 1, "num_key_value_heads to divide the 32 attention heads"),
        (QWEN3_30B | {"head_dim": None, "hidden_size": 16}, 1, 1, "num_attention_heads to be at most"),
        (QWEN3_30B | {"mlp_only_layers": [-1]}, 1, 1, "mlp_only_layers to be a list of layers' numbers"),
        (V3 | {"num_hidden_layers": 10**6}, 1, 1, "num_hidden_layers to be an integer from 1 to 1024"),
        (V4_FLASH | {"hc_mult": 10**6}, 1, 1, "hc_mult to be an integer from 1 to 64"),
        (V3 | {"hidden_act": "situ", "activation_situ_beta": float("inf")}, 1, 1, "activation_situ_beta to be"),
        ({"text_config": V3 | {"hidden_size": 0}}, 1, 1, "text_config.hidden_size to be"),
        (V3 | {"num_experts": 64}, 1, 1, "n_routed_experts and num_experts to agree"),
        (V3 | {"hidden_act": 3}, 1, 1, "hidden_act to be a name"),
        (V3 | {"hidden_act": "silu."}, 1, 1, "hidden_act to be the name of a function"),
        (V3 | {"swiglu_limit": "ten"}, 1, 1, "swiglu_limit to be a number"),
        (V3 | {"text_config": "none"}, 1, 1, "text_config to be an object"),
        (V3 | {"quantization_config": FP8 | {"weight_block_size": [96, 128]}}, 1, 1, "weight_block_size to be two"),
        ([V3], 1, 1, "hold a JSON object"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, config, tp, ep, words):
    with pytest.raises(anygemm.ArgumentError, match=words):
        describe(tmp_path, config, tp, ep)


@pytest.mark.parametrize("number", ["NaN", "-1", "-Infinity", "1e39", "1e-300", "1" + "0" * 400, "9" * 5000], ids=len)
@pytest.mark.parametrize("config", [V32, V4_FLASH, QWEN3_30B, KIMI_K3["text_config"]])
def test_every_absurd_number_is_refused_by_its_key(tmp_path, config, number):
    for key in (key for key, value in config.items() if type(value) in (int, float)):
        (tmp_path / "config.json").write_text(json.dumps(config | {key: "?"}).replace('"?"', number))
        with pytest.raises(anygemm.ArgumentError, match=f"expected {key} to be"):
            describe_model(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json"])
def test_a_config_over_the_size_limit_is_called_that(tmp_path, name):
    configs.save(tmp_path, V3)
    with (tmp_path / name).open("ab") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(anygemm.ArgumentError, match=f"/{name} is too large for a config: the limit is 32 MiB"):
        describe_model(tmp_path)


@pytest.mark.parametrize(
    ("content", "words"), [(None, "cannot read .*config.json"), (b"", "not JSON"), (b"\x80PK", "not JSON")]
)
def test_a_file_that_is_no_config_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(anygemm.ArgumentError, match=words):
        describe_model(tmp_path)
