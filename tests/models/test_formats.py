"""Each layer gets the format that the checkpoint's files state, however they state it."""

import json

import pytest

import anygemm
from anygemm.models.layers import unsupported_format, weights_of
from anygemm.models.rank import describe_model
from configs import FP8, GLM_5, KIMI_K3, QWEN3_30B, V4_PRO, V32, describe, save, scheme, without

PLAIN = without(QWEN3_30B, "quantization_config") | {"num_hidden_layers": 12}
NONE, BLOCKS, TENSOR = "not quantised", "FP8 in blocks of 128x128", "FP8 with one scale"
ROWS = "FP8 with a scale for each row"
INT4, NVFP4 = {"num_bits": 4, "type": "int"}, {"num_bits": 4, "type": "float", "group_size": 16}
MLX = {"bits": 4, "group_size": 64}


def formats(model):
    labels = {layer.name: dict.fromkeys(weight.storage.label for weight in weights_of(layer)) for layer in model.layers}
    return {name: " and ".join(found) for name, found in labels.items() if found}


def with_files(folder, config, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return describe(folder, config)


def modelopt(algorithm, **settings):
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", **settings}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": quantization}}


def quark(**weight):
    return {"quantization_config": {"quant_method": "quark", "global_quant_config": {"weight": weight}}}


def groups(*pairs):
    return {"config_groups": {str(i): {"targets": names, "weights": form} for i, (form, names) in enumerate(pairs)}}


@pytest.mark.parametrize(
    ("keys", "files", "label"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, modelopt("FP8"), "AWQ"),
        ({}, modelopt("MIXED_PRECISION"), "MIXED_PRECISION"),
        ({"compression_config": scheme(**INT4)}, {}, "INT4"),
        ({"compression_config": {"quantization_config": scheme(**INT4)}}, {}, "INT4"),
        ({"quantization_config": {"config_groups": {"W4A16": ["Linear"]}}}, {}, "INT4"),
        ({"quantization_config": {"config_groups": {"MXFP6A8": ["Linear"]}}}, {}, "MXFP6A8"),
        ({"quantization_config": FP8 | {"sparsity_config": {"format": "sparse-24"}}}, {}, "SPARSE-24"),
        ({"quantization": MLX}, {}, "MLX's 4-bit affine format"),
        ({"quantization": MLX | {"mode": "mxfp4"}, "quantization_config": FP8}, {}, "MLX's 4-bit mxfp4 format"),
        ({"quantization": "int8"}, {}, "the format of the key quantization"),
        ({"quantization_config": {"nbits": 3}}, {}, "the format of the key quantization_config"),
        ({"quantize": "w8a8"}, {}, "the format of the key quantize"),
        ({"torch_dtype": "float8_e4m3fn"}, {}, "FLOAT8_E4M3FN with unstated scales"),
        ({}, {"quantize_config.json": {"bits": 4}}, "GPTQ"),
        ({}, {"quant_config.json": {"w_bit": 4}}, "AWQ"),
        ({}, {"quantization_config.json": {"quant_method": "exl3"}}, "EXL3"),
        ({}, {"hf_quant_config.json": {}}, "the format of hf_quant_config.json"),
        ({}, {"quant_model_description.json": {}}, "ModelSlim"),
        ({}, {"model.gguf": {}}, "GGUF"),
        (
            {},
            {"model.safetensors.index.json": {"weight_map": {"model.layers.0.self_attn.q_proj.qweight": "1"}}},
            "the unstated format of the tensors in model.safetensors.index.json",
        ),
    ],
)
@pytest.mark.parametrize("place", ["alone", "inside text_config", "beside text_config"])
def test_a_format_that_cannot_run_is_named_wherever_it_is_stated(tmp_path, keys, files, label, place):
    config = {
        "alone": PLAIN | keys,
        "inside text_config": {"text_config": PLAIN | keys},
        "beside text_config": {"text_config": PLAIN} | keys,
    }[place]
    assert [unsupported_format(layer) for layer in with_files(tmp_path, config, files).layers] == [label] * 3


@pytest.mark.parametrize(
    ("keys", "files", "label"),
    [
        ({"quantization_config": None, "quantization": None, "router_quantile": 0.5}, {}, NONE),
        ({}, {"model.safetensors.index.json": {"weight_map": {"model.norm.weight": "1"}}}, NONE),
        ({}, modelopt(None), NONE),
        ({"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}}, {}, NONE),
        ({}, modelopt("FP8"), TENSOR),
        ({}, modelopt("NVFP4"), "NVFP4"),
        ({}, modelopt("W4A16_NVFP4"), "NVFP4"),
        ({"quantization_config": FP8}, modelopt("NVFP4"), "NVFP4"),
        ({"quantization_config": {"quant_method": "mxfp8"}}, {}, "MXFP8"),
        ({"quantization_config": {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}}, {}, ROWS),
        ({"quantization_config": {"config_groups": {"fp8_block": ["Linear"]}}}, {}, BLOCKS),
        ({"quantization_config": {"config_groups": {"NVFP4A16": ["Linear"]}}}, {}, "NVFP4"),
        (quark(dtype="fp8_e4m3", qscheme="per_channel"), {}, ROWS),
        (quark(dtype="fp8_e4m3", qscheme="per_block", block_size=[128, 128]), {}, BLOCKS),
        (quark(dtype="fp4", qscheme="per_group", group_size=32), {}, "MXFP4"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, {}, TENSOR),
        ({"quantization_config": FP8 | {"fmt": "float8_e4m3fn"}}, {}, BLOCKS),
        ({"quantization_config": FP8 | {"modules_to_not_convert": ["gate", "model.layers.1.mlp.gate"]}}, {}, BLOCKS),
    ],
)
def test_a_format_that_runs_is_not_refused(tmp_path, keys, files, label):
    assert set(formats(with_files(tmp_path, PLAIN | keys, files)).values()) == {label}


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_side_file_is_found_from_either_file(tmp_path, name, encoding):
    text = json.dumps(modelopt("NVFP4")["hf_quant_config.json"], indent=2)
    (tmp_path / "hf_quant_config.json").write_text(text, encoding, newline="\r\n")
    assert set(formats(describe_model(save(tmp_path, PLAIN) / name)).values()) == {"NVFP4"}


@pytest.mark.parametrize(
    "ignored",
    [
        ["re:.*self_attn.*"],
        [".*self_attn.*"],
        ["model.layers.*.self_attn"],
        ["self_attn"],
        ["qkv_proj", "o_proj.weight"],
        [f"model.layers.{index}.self_attn*" for index in range(12)],
        [f"model.layers.{index}.self_attn.{part}_proj" for index in range(12) for part in "qkvo"],
    ],
)
def test_ignore_lists_in_each_spelling(tmp_path, ignored):
    model = with_files(tmp_path, PLAIN, modelopt("NVFP4", exclude_modules=ignored))
    assert formats(model) == {"qkv": NONE, "attention output": NONE, "experts": "NVFP4"}


def test_an_ignored_module_spares_no_other(tmp_path):
    ignored = ["*.self_attn.q_a_proj", "*.kv_a_proj_with_mqa", "*.indexer*", "self_attn.q_a_layernorm"]
    found = formats(with_files(tmp_path, without(V32, "quantization_config"), modelopt("NVFP4", exclude=ignored)))
    assert [name for name, label in found.items() if label != "NVFP4"] == [
        "q_a and kv_a",
        "indexer key",
        "indexer query",
    ]


def test_only_the_layers_that_have_a_module_decide_its_format(tmp_path):
    config = without(GLM_5, "quantization_config") | {
        "num_hidden_layers": 5,
        "indexer_types": ["full"] + ["shared"] * 4,
    }
    ignored = ["model.layers.0*", "model.layers.1.*", "model.layers.2.*", "model.layers.5*"]
    found = formats(with_files(tmp_path, config, modelopt("NVFP4", exclude_modules=ignored)))
    assert (found["MLP down"], found["indexer key"], found["experts"]) == (NONE, NONE, "NVFP4")
    assert (found["q_b (layers 0-2)"], found["q_b (layers 3-4)"]) == (NONE, "NVFP4")


def test_formats_may_differ_by_layer(tmp_path):
    listed = {f"model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4" if i == 1 else "FP8"} for i in range(12)}
    assert formats(with_files(tmp_path, PLAIN, modelopt("MIXED_PRECISION", quantized_layers=listed))) == {
        "qkv": NONE,
        "attention output": NONE,
        "experts (layers 0, 2-11)": TENSOR,
        "experts (layer 1)": "NVFP4",
    }


def test_each_group_has_its_own_targets(tmp_path):
    fp8 = {"num_bits": 8, "type": "float"}
    quantization = groups(
        (fp8, ["Linear"]), (INT4, ["re:.*down_proj"]), (NVFP4, ["re:.*v_proj"]), (None, ["Attention"])
    )
    model = describe(tmp_path, PLAIN | {"quantization_config": quantization})
    assert [(layer.weight.n, layer.weight.storage.label) for layer in model.layers[:2]] == [
        (4608, TENSOR),
        (512, "NVFP4"),
    ]
    assert formats(model)["experts"] == f"{TENSOR} and INT4"


@pytest.mark.parametrize("place", ["config", "side file", "both"])
def test_v4_with_nvfp4_experts_keeps_its_dense_weights_in_fp8(tmp_path, place):
    listed = {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for index in range(43)}
    ignored = ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed, "ignore": ignored}
    inline = {} if place == "side file" else stated | groups((NVFP4, ["Linear"]))
    files = {} if place == "config" else modelopt("MIXED_PRECISION", quantized_layers=listed, exclude_modules=ignored)
    found = formats(
        with_files(tmp_path, V4_PRO | {"quantization_config": V4_PRO["quantization_config"] | inline}, files)
    )
    assert (found.pop("experts"), set(found.values())) == ("NVFP4", {f"{BLOCKS}, UE8M0 scales"})


def test_the_output_head_is_a_layer_only_if_it_is_named(tmp_path):
    listed = {"lm_head": {"quant_algo": "W4A16_NVFP4"}, "model.layers.0.mlp.experts": {"quant_algo": "FP8"}}
    head = with_files(tmp_path, PLAIN, modelopt("MIXED_PRECISION", quantized_layers=listed)).layers[-1]
    assert (head.name, head.weight[:2], head.weight.storage.label) == ("output head", (151936, 2048), "NVFP4")
    assert "output head" not in formats(with_files(tmp_path, PLAIN, modelopt("NVFP4")))


@pytest.mark.parametrize(
    ("quantization", "inputs"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "static"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "dynamic"),
        (groups(({"num_bits": 8, "type": "float"}, ["Linear"])), "float"),
    ],
)
def test_the_scales_of_the_activations_are_read(tmp_path, quantization, inputs):
    assert describe(tmp_path, PLAIN | {"quantization_config": quantization}).layers[0].weight.storage.inputs == inputs


def test_experts_that_differ_within_a_layer_have_no_format(tmp_path):
    model = describe(tmp_path, PLAIN | {"quantization_config": FP8 | {"ignored_layers": ["experts.0"]}})
    assert unsupported_format(model.layers[-1]) == f"a mix of {NONE} and {BLOCKS}"


def test_an_unknown_expert_dtype_is_not_taken_for_fp8(tmp_path):
    assert formats(describe(tmp_path, V4_PRO | {"expert_dtype": "int4"}))["experts"] == "INT4"


def test_kimi_k3_quantises_only_its_routed_experts(tmp_path):
    ignored = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    config = KIMI_K3 | {"quantization_config": KIMI_K3["quantization_config"] | {"ignore": ignored}}
    found = formats(describe(tmp_path, config))
    assert (found.pop("experts"), set(found.values())) == ("MXFP4", {NONE})


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        (groups((INT4, ["FusedMoE"])), "states INT4 for 'FusedMoE', which is no layer that anygemm knows"),
        (FP8 | {"ignore": ["re:("]}, "each pattern in quantization_config to be a regular expression"),
        (FP8 | {"ignore": [3]}, "quantization_config.ignore to be a list of strings"),
        (FP8 | {"weight_block_size": [True, 128]}, "weight_block_size to be two powers of two"),
        (scheme(num_bits=10**400), "weights.num_bits to be an integer"),
        (scheme(num_bits=8, type="float", strategy="block"), "block_structure to be two powers of two"),
    ],
)
def test_a_statement_that_cannot_be_followed_is_refused(tmp_path, quantization, words):
    with pytest.raises(anygemm.ArgumentError, match=words):
        describe(tmp_path, PLAIN | {"quantization_config": quantization})


def test_a_broken_side_file_is_not_passed_over(tmp_path):
    (tmp_path / "hf_quant_config.json").symlink_to("missing")
    with pytest.raises(anygemm.ArgumentError, match=r"cannot read .*hf_quant_config\.json"):
        describe(tmp_path, PLAIN)
