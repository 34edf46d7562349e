"""A model that no family describes is planned from its tensors' headers."""

import json

import pytest
import torch

import anygemm
from anygemm.core.device import TARGETS
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.layers import missing_from_moe, weights_of
from anygemm.models.planning import explain_layer
from anygemm.models.rank import describe_model
from anygemm.models.sources import meta_model
from configs import FP8, QWEN3_30B, save, scheme
from headers import CONFIG, HIDDEN, attention, checkpoint, experts, modules, size_of, stacked, write_safetensors

E4M3, E8M0 = "F8_E4M3", "F8_E8M0"
LAYER = attention() | experts()


@pytest.fixture(autouse=True)
def _no_transformers(monkeypatch):
    monkeypatch.setattr(meta_model, "is_installed", lambda _: False)


def shapes(model):
    return {layer.name: [weight[:2] for weight in weights_of(layer)] for layer in model.layers}


def plan(folder, layer, tp=1, **config):
    return describe_model(checkpoint(folder, stacked(layer, layer), **config), tp)


def fp8(part, dtype, counts):
    return lambda n, k: {"weight": (E4M3, n, k), part: (dtype, *counts(n, k))}


def fp4(data, dtype, part, scale_dtype, block, **others):
    values = 1 if dtype == "F4" else 2
    return lambda n, k: {data: (dtype, n, k // values), part: (scale_dtype, n, k // block), **others}


BLOCKS = fp8("weight_scale_inv", "F32", lambda n, k: (n // 128, k // 128))
STORES = [
    (BLOCKS, None, "FP8 in blocks of 128x128"),
    (BLOCKS, FP8 | {"scale_fmt": "ue8m0"}, "FP8 in blocks of 128x128, UE8M0 scales"),
    (BLOCKS, {"quant_method": "awq", "bits": 4}, "FP8 in blocks of 128x128"),
    (fp8("scale", E8M0, lambda n, k: (n // 128, k // 128)), None, "FP8 in blocks of 128x128, UE8M0 scales"),
    (fp8("weight_scale", "BF16", lambda n, k: (n // 64, k // 64)), FP8, "FP8 in blocks of 64x64"),
    (fp8("weight_scale", "BF16", lambda n, k: (n, 1)), None, "FP8 with a scale for each row"),
    (fp8("weight_scale", "F32", lambda n, k: (n,)), None, "FP8 with a scale for each row"),
    (fp8("weight_scale", "F32", lambda n, k: ()), FP8, "FP8 with one scale"),
    (fp8("weight_scale", "U8", lambda n, k: (n, k // 32)), None, "MXFP8"),
    (fp8("weight_scale", "F32", lambda n, k: (3, 3)), None, "FP8 with scales of shape [3, 3]"),
    (lambda n, k: {"weight": (E4M3, n, k)}, FP8, "FP8 with no scales"),
    (lambda n, k: {"weight": ("F8_E5M2", n, k), "weight_scale": ("F32",)}, FP8, "FP8 as E5M2"),
    (fp4("weight", "U8", "weight_scale", E4M3, 16, weight_scale_2=("F32",), input_scale=("F32",)), None, "NVFP4"),
    (fp4("weight_packed", "U8", "weight_scale", E4M3, 16, weight_global_scale=("F32", 1)), None, "NVFP4"),
    (fp4("weight_packed", "U8", "weight_scale", "U8", 32), None, "MXFP4"),
    (fp4("weight", "I8", "scale", E8M0, 32), FP8, "MXFP4"),
    (fp4("weight", "F4", "scale", E8M0, 32), None, "MXFP4"),
    (lambda n, k: {"weight": ("I8", n, k), "weight_scale": ("BF16", n, 1)}, None, "INT8"),
    (
        lambda n, k: {"weight_packed": ("I32", n, k // 8), "weight_scale": ("BF16", n, k // 32)},
        scheme(num_bits=4, type="int", group_size=32),
        "INT4",
    ),
    (
        lambda n, k: {"qweight": ("I32", k // 8, n), "scales": ("F16", k // 128, n), "g_idx": ("I32", k)},
        {"quant_method": "gptq", "bits": 4},
        "GPTQ",
    ),
    (
        lambda n, k: {"qweight": ("I32", k, n // 8), "scales": ("F16", k // 128, n)},
        {"quant_method": "awq", "bits": 4},
        "AWQ",
    ),
    (lambda n, k: {"weight": ("BF16", n, k)}, FP8, "not quantised"),
]


@pytest.mark.parametrize(("store", "stated", "label"), STORES)
def test_the_tensors_give_the_format_whatever_the_config_says(tmp_path, store, stated, label):
    layer = modules({"self_attn.o_proj": (HIDDEN, 256)}, store) | experts(store)
    model = plan(tmp_path, layer, quantization_config=stated)
    assert shapes(model) == {"attention output": [(512, 256)], "experts": [(1536, 512), (512, 768)]}
    assert {weight.storage.label for layer in model.layers for weight in weights_of(layer)} == {label}
    assert model.size == size_of(stacked(layer, layer))
    assert read_checkpoint(tmp_path).parameters == 2 * (1000 + 256 + 4 + 4 * 3 * 768) * HIDDEN


@pytest.mark.parametrize(
    "tensors",
    [
        {"experts.gate_up_proj": ("BF16", 4, 1536, 512), "experts.down_proj": ("BF16", 4, 512, 768)},
        {"experts.gate_up_proj": ("BF16", 4, 512, 1536), "experts.down_proj": ("BF16", 4, 768, 512)},
        {"input_linear.weight": ("BF16", 4, 1536, 512), "output_linear.weight": ("BF16", 4, 512, 768)},
        {f"{part}_proj.weight": ("BF16", 4, 768, 512) for part in ("gate", "up")}
        | {"down_proj.weight": ("BF16", 4, 512, 768)},
        {
            "experts.gate_up_proj": ("U8", 4, 256, 1536),
            "experts.gate_up_proj_weight_scale": (E4M3, 4, 32, 1536),
            "experts.down_proj": ("U8", 4, 384, 512),
            "experts.down_proj_weight_scale": (E4M3, 4, 48, 512),
        },
    ],
)
def test_stacked_experts_in_each_layout(tmp_path, tensors):
    (layer,) = plan(tmp_path, {f"mlp.{name}": tensor for name, tensor in tensors.items()}, tp=2).layers
    assert (layer.total, layer.w13[:2], layer.w2[:2], missing_from_moe(layer)) == (4, (768, 512), (512, 384), [])


def test_experts_as_gpt_oss_stores_them(tmp_path):
    tensors = {}
    for name, n in (("mlp.experts.gate_up_proj", 5760), ("mlp.experts.down_proj", 2880)):
        tensors |= {f"{name}_blocks": ("U8", 4, n, 90, 16), f"{name}_scales": ("U8", 4, n, 90)}
        tensors[f"{name}_bias"] = "BF16", 4, n
    (layer,) = plan(tmp_path, tensors, model_type="gpt_oss", hidden_act="silu", swiglu_limit=7).layers
    assert (layer.w13[:2], layer.w2[:2], layer.w2.storage.label) == ((5760, 2880), (2880, 2880), "MXFP4")
    assert layer.activation == anygemm.SwiGLU(clamp=7, alpha=1.702, beta=1)
    assert (layer.bias, layer.is_interleaved, missing_from_moe(layer)) == (True, True, [])
    steps = explain_layer(layer, torch.bfloat16, TARGETS["sm90"]).steps
    assert sum("interleaved swiglu with a bias" in step or "rows and biases" in step for step in steps) == 2


def test_mamba_and_experts_with_no_gate(tmp_path):
    mamba = modules({"mixer.in_proj": (2 * 1024 + 2 * 64 + 16, HIDDEN), "mixer.out_proj": (HIDDEN, 1024)})
    parts = {"up_proj": (256, HIDDEN), "down_proj": (HIDDEN, 256)}
    moe = {f"mixer.{owner}.{name}": shape for owner in ("experts.0", "experts.1") for name, shape in parts.items()}
    tensors = stacked(mamba | {"mixer.conv1d.weight": ("BF16", 1152, 1, 4)}, modules(moe))
    model = describe_model(checkpoint(tmp_path, tensors, mlp_hidden_act="relu2", n_groups=1, ssm_state_size=64), 2)
    assert shapes(model) == {
        "Mamba input": [(1024 + 2 * 64 + 8, 512)],
        "Mamba output": [(512, 512)],
        "experts": [(128, 512), (512, 128)],
    }
    assert (model.layers[-1].activation, missing_from_moe(model.layers[-1])) == (anygemm.Ungated("relu2"), [])
    model = describe_model(checkpoint(tmp_path, tensors, mlp_hidden_act="relu", n_groups=1, ssm_state_size=64), 2)
    assert missing_from_moe(model.layers[-1]) == ["the activation relu with no gate"]


@pytest.mark.parametrize(("tp", "rows"), [(1, 768), (2, 384), (4, 128 + 2 * 64), (8, 64 + 2 * 64)])
@pytest.mark.parametrize("names", [("q_proj", "k_proj", "v_proj"), ("q_proj", "k_proj"), ("qkv_proj",)])
def test_ranks_share_key_heads_that_are_too_few(tmp_path, names, tp, rows):
    sizes = {"q_proj": 512, "k_proj": 128, "v_proj": 128, "qkv_proj": 768}
    layer = modules({name: (sizes[name], HIDDEN) for name in names} | {"o_proj": (HIDDEN, 512)}, parent="self_attn.")
    assert shapes(plan(tmp_path, layer, tp)) == {"qkv": [(rows, 512)], "attention output": [(512, 512 // tp)]}


def test_layers_may_differ_in_shape_and_clamp(tmp_path):
    def mlp(width):
        return modules({"mlp.gate_up_proj": (2 * width, HIDDEN), "mlp.down_proj": (HIDDEN, width)})

    tensors = stacked(mlp(256) | experts(), mlp(640) | experts(), mlp(256) | experts())
    model = describe_model(checkpoint(tmp_path, tensors, num_hidden_layers=3, swiglu_limits=[0, 0, 7]))
    layers = {layer.name: layer for layer in model.layers}
    assert (layers["MLP down (layers 0, 2)"].weight.k, layers["MLP down (layer 1)"].weight.k) == (256, 640)
    assert (layers["experts (layers 0-1)"].repeats, layers["experts (layer 2)"].activation.clamp) == (2, 7)


def test_an_unknown_matrix_is_planned_whole_and_named(tmp_path):
    model = plan(tmp_path, attention() | modules({"memory.read": (96, HIDDEN)}), tp=2)
    assert shapes(model)["memory.read"] == [(96, 512)]
    assert model.notes == ("How an engine splits memory.read is not known, so each rank is given the whole",)


def test_memory_counts_what_a_rank_loads(tmp_path):
    tower = modules({"visual.blocks.0.attn.qkv": (300, 100)})
    draft = modules({"mtp.layers.0.fc": (512, 512)})
    checkpoint(tmp_path, stacked(LAYER, LAYER, LAYER) | tower | draft, tie_word_embeddings=True)
    qkv, output, routed, router = 128 + 2 * 64, 128, 3 * 768, 4
    assert describe_model(tmp_path, 4, 2).size == 2 * ((2 * (qkv + output + routed + router) + 250) * HIDDEN + 30000)


def test_fp32_weights_are_loaded_in_16_bits(tmp_path):
    layer = modules({"mlp.up_proj": (64, HIDDEN)}, lambda n, k: {"weight": ("F32", n, k)})
    assert plan(tmp_path, layer).size == 2 * 2 * (1000 + 64) * HIDDEN


def shard(folder, tensors, index=True):
    names = list(tensors)
    files = {f"model-0000{part + 1}-of-00002.safetensors": names[part::2] for part in (0, 1)}
    for file, held in files.items():
        write_safetensors(folder / file, {name: tensors[name] for name in held})
    if index:
        weight_map = {name: file for file, held in files.items() for name in held}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    return folder / next(iter(files))


@pytest.mark.parametrize("index", [True, False])
def test_shards_give_the_same_model(tmp_path, index):
    (tmp_path / "whole").mkdir()
    shard(save(tmp_path, CONFIG), stacked(LAYER, LAYER), index)
    write_safetensors(tmp_path / f"{'consolidated' if index else 'adapter_model'}.safetensors", stacked(attention()))
    assert describe_model(tmp_path, 2) == plan(tmp_path / "whole", LAYER, 2)


def bitsandbytes(n, k):
    return {"weight": ("U8", n * k // 2, 1), "weight.absmax": ("F32", n * k // 64)}


DAMAGE = {
    "No such file": lambda path: path.unlink(),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 99\n"),
    "is cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "damaged header": lambda path: path.write_bytes((11).to_bytes(8, "little") + b'{"a": [1]} '),
    "is not JSON": lambda path: path.with_name("model.safetensors.index.json").write_text("{"),
    "has 1 of 2 safetensors": lambda path: (path.unlink(), path.with_name("model.safetensors.index.json").unlink()),
    "hold 1 of the model's": lambda path: shard(path.parent, stacked(LAYER)),
    "does not show its shape": lambda path: shard(path.parent, stacked(attention(bitsandbytes))),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_unusable_weights_are_named_and_the_config_serves_if_it_can(tmp_path, words):
    from_config = describe_model(save(tmp_path, QWEN3_30B))
    DAMAGE[words](shard(tmp_path, stacked(LAYER, LAYER)))
    model = describe_model(tmp_path)
    assert (model.layers, words in model.notes[0]) == (from_config.layers, True), model.notes
    with pytest.raises(anygemm.ArgumentError, match=f"shapes of novel.*Install anygemm.models.*{words}"):
        describe_model(save(tmp_path, CONFIG))


@pytest.mark.parametrize(
    ("layer", "config", "words"),
    [
        (LAYER, {"num_experts_per_tok": None}, "num_experts_per_tok to be an integer"),
        (LAYER | modules({"block_sparse_moe.experts.1.w2": (512, 64)}), {}, "experts of .*w2.weight differ in shape"),
        (modules({"mlp.experts.0.down_proj": (512, 64)}), {}, r"do not make a layer of experts: .*\[1, 512, 64\]"),
        ({"ffn.experts.mlp.w1": ("BF16", 4096, 512)}, {}, "holds experts in a layout that anygemm does not know"),
        ({"norm.weight": ("BF16", 512)}, {}, "no decoder layer with a matrix"),
    ],
)
def test_tensors_that_make_no_model_are_named(tmp_path, layer, config, words):
    with pytest.raises(anygemm.ArgumentError, match=words):
        plan(tmp_path, layer, **config)
