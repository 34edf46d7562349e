"""Quantised checkpoints through `from_pretrained` and `save_pretrained`, with `register` and without."""

import json

import pytest
import torch
from transformers import FineGrainedFP8Config
from typer.testing import CliRunner

import anygemm
from anygemm import nn
from anygemm.cli import app
from gradients import relative_error
from oracle import FP8, same_bits
from saved_models import experts_of, load, rewrite, values
from tiny_models import MOE, TOKENS, build, logits

FP4 = torch.float4_e2m1fn_x2
RAGGED = {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 160}


def load_floats(folder):
    """With transformers' own dequantisation, which a CPU gets anyway."""
    is_fp8 = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    return load(folder, **{"quantization_config": FineGrainedFP8Config(dequantize=True)} if is_fp8 else {})


@pytest.fixture
def quantize(tmp_path):
    def run(model, *options, **saving):
        model.save_pretrained(tmp_path / "source", **saving)
        words = ["quantize", str(tmp_path / "source"), str(tmp_path / "target"), *options]
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
        return tmp_path / "target"

    return run


@pytest.mark.parametrize(("kind", "limit"), [("fp8", 0.03), ("mxfp4", 0.12)])
@pytest.mark.parametrize("family", MOE)
def test_transformers_and_our_layers_read_the_same_weights(quantize, register, place, family, kind, limit):
    source = build(family)
    folder = quantize(source, "--format", kind)
    if family == "granitemoe":
        with pytest.raises(ValueError, match="needs anygemm"):
            load(folder)
    stock = None if family == "granitemoe" else load_floats(folder)
    register()
    model = load(folder, device_map=place)
    assert isinstance(experts_of(model), nn.Experts)
    assert type(model.model.layers[0].self_attn.o_proj) is (nn.Linear if kind == "fp8" else torch.nn.Linear)
    for name in ("gate_up_proj", "down_proj"):
        assert relative_error(values(experts_of(model), name), getattr(experts_of(source), name)) < limit
        assert stock is None or torch.equal(values(experts_of(model), name), getattr(experts_of(stock), name))
    assert relative_error(logits(model).cpu(), logits(stock or source)) < 0.15
    assert model.generate(TOKENS.to(place), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "phi3"])
def test_transformers_own_fp8_layers_find_every_tensor(quantize, monkeypatch, family):
    """They are what a GPU gets."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = load(quantize(build(family, pad_token_id=0), "--skip", "layers.0.self_attn"))
    assert [layer.self_attn.o_proj.weight.dtype for layer in model.model.layers] == [torch.bfloat16, FP8]


@pytest.mark.parametrize(("family", "changes"), [("llama", RAGGED | {"intermediate_size": 320}), ("qwen3_moe", {})])
def test_small_blocks_stacked_experts_and_shards(quantize, family, changes):
    source = build(family, **changes)
    folder = quantize(source, save_original_format=False, max_shard_size="500KB")
    assert relative_error(logits(load_floats(folder)), logits(source)) < 0.1


@pytest.mark.parametrize("weight_dtype", [FP8, FP4])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in [*MOE, "nemotron_h", "gemma4_text"]),
        ("llama", RAGGED),
        ("mixtral", RAGGED),
        ("granitemoe", RAGGED),
    ],
)
def test_the_round_trip_gives_the_same_logits(tmp_path, register, place, family, changes, weight_dtype):
    model = nn.convert(build(family, **changes).to(place), weight_dtype=weight_dtype)
    expected = logits(model)
    model.save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()
    register()
    assert same_bits(logits(nn.convert(load(tmp_path / "floats").to(place), weight_dtype=weight_dtype)), expected)
    for name in ("first", "second"):
        model.save_pretrained(tmp_path / name)
        assert same_bits(logits(model), expected)
        model = load(tmp_path / name, device_map=place)
    assert same_bits(logits(model), expected)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("second", "floats")]
    assert sizes[0] < sizes[1] * 0.6


@pytest.mark.parametrize("weight_dtype", [FP8, FP4])
@pytest.mark.parametrize("changes", [{}, RAGGED], ids=["whole", "ragged"])
def test_transformers_by_itself_reads_what_was_saved_or_refuses(tmp_path, register, monkeypatch, changes, weight_dtype):
    from transformers.quantizers import auto

    stock = [(each, dict(each)) for each in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING)]
    register()
    model = nn.convert(build("mixtral", **changes), weight_dtype=weight_dtype, skip="lm_head")
    model.save_pretrained(tmp_path)
    for registry, entries in stock:
        registry.update(entries)
    if changes and weight_dtype == FP8:
        with pytest.raises(ValueError, match="needs anygemm"):
            load(tmp_path)
    else:
        assert relative_error(logits(load_floats(tmp_path)), logits(model)) < 0.1


def test_float_layers_are_saved_under_the_names_by_which_engines_look_for_them(tmp_path, register):
    register()
    nn.convert(build("llama"), skip=["layers.0", "q_proj"]).save_pretrained(tmp_path)
    left = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    fused = [name for name in left if name.endswith(("qkv_proj", "gate_up_proj"))]
    assert fused == ["model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.gate_up_proj"]


def test_layers_in_several_formats_are_saved_as_floats(tmp_path, register):
    register()
    model = nn.convert(nn.convert(build("mixtral"), skip="experts"), weight_dtype=FP4)
    model.save_pretrained(tmp_path)
    assert torch.equal(experts_of(load(tmp_path)).down_proj, values(experts_of(model), "down_proj"))


def test_dequantize_gives_a_float_model(quantize, register):
    source = build("granitemoe")
    folder = quantize(source)
    register()
    model = load_floats(folder)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.state_dict().keys() == source.state_dict().keys()
    assert torch.equal(experts_of(model).down_proj, values(experts_of(load(folder)), "down_proj"))


def test_experts_that_moe_cannot_run_are_dequantised(quantize, register, caplog):
    folder = quantize(build("mixtral", hidden_act="mish"))
    expected = experts_of(load_floats(folder)).gate_up_proj
    register()
    assert torch.equal(experts_of(load(folder)).gate_up_proj, expected)
    assert "these experts' activation" in caplog.text


@pytest.mark.parametrize("spelling", ["compressed-tensors", "e8m0", "bf16", "fp4 experts", "no list"])
def test_published_spellings(quantize, register, spelling):
    register()
    is_fp4 = spelling == "fp4 experts"
    folder = quantize(build("qwen3_moe"), "--format", "mxfp4" if is_fp4 else "fp8")
    rewrite(folder, lambda held: {k: v.log2().ceil().exp2() if k.endswith("_inv") else v for k, v in held.items()})
    expected, config = logits(load(folder)), json.loads((folder / "config.json").read_text())
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    if spelling == "compressed-tensors":
        weights = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
        stated = {"quant_method": spelling, "format": "float-quantized", "quantization_status": "compressed"}
        stated["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}

    def respell(name, tensor):
        if name.endswith("_packed"):
            return name.removesuffix("_packed"), tensor.view(torch.int8)
        if name.endswith("_scale"):
            return name.replace(".weight_scale", ".scale"), tensor.view(torch.float8_e8m0fnu)
        if not name.endswith("_inv"):
            return name, tensor
        dtype = {"e8m0": torch.float8_e8m0fnu, "bf16": torch.bfloat16}.get(spelling, torch.float32)
        return name.removesuffix("_inv" * (spelling == "compressed-tensors")), tensor.to(dtype)

    rewrite(folder, lambda held: dict(respell(*item) for item in held.items()))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    assert same_bits(logits(load(folder)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: {k: v for k, v in held.items() if "experts.2.up_proj.weight_s" not in k}, "no scales for it"),
        (
            lambda held: {k: v[:1].clone() if k.endswith("o_proj.weight_scale_inv") else v for k, v in held.items()},
            "does not fit",
        ),
    ],
)
def test_scales_that_are_missing_or_misshapen(quantize, register, change, message):
    folder = quantize(build("qwen3_moe"))
    rewrite(folder, change)
    register()
    with pytest.raises(anygemm.ArgumentError, match=message):
        load(folder)


def test_gates_that_end_inside_a_block_are_not_joined(quantize, register):
    def coarsen(held):
        grids = {
            k: [-(-n // 128) for n in held[k.removesuffix("_scale_inv")].shape] for k in held if k.endswith("_inv")
        }
        return held | {name: torch.ones(grid) for name, grid in grids.items()}

    folder = quantize(build("mixtral", intermediate_size=96), "--block", "32")
    rewrite(folder, coarsen)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [128, 128]
    (folder / "config.json").write_text(json.dumps(config))
    register()
    with pytest.raises(anygemm.ArgumentError, match="cannot be joined"):
        load(folder)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_layer_that_is_offloaded_to_disk(quantize, register, tmp_path, kind):
    folder = quantize(build("mixtral"), "--format", kind)
    register()
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    offloaded = load(folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload")
    assert all(same_bits(logits(offloaded), logits(load(folder))) for _ in range(2))


def test_other_formats_stay_with_transformers(register):
    from transformers.quantizers import AutoHfQuantizer

    register()
    for stated in ({"weight_block_size": [96, 96]}, {"weight_block_size": [128, 128], "modules_to_convert": ["x"]}):
        assert (
            type(AutoHfQuantizer.from_config({"quant_method": "fp8"} | stated)).__name__ == "FineGrainedFP8HfQuantizer"
        )
