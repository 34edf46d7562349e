"""Checkpoints that compressed-tensors itself quantises, and the same tensors as ModelOpt and DeepSeek name them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import anygemm
from anygemm import nn
from compressed import compress
from gradients import relative_error
from oracle import FP8, same_bits
from saved_models import experts_of, load, rewrite, values
from tiny_models import TOKENS, build, logits

FP4 = torch.float4_e2m1fn_x2
NVFP4 = {"weight_dtype": FP4, "scale_dtype": FP8}
PRESETS = ["FP8", "FP8_DYNAMIC", "MXFP8", "NVFP4", "NVFP4A16"]


@pytest.fixture
def write(tmp_path):
    """Saves a model's projections quantised, and gives the float model that has their values."""

    def run(family, preset):
        changes = {"num_experts": 11} if family == "qwen3_moe" else {}  # As text, 10 would sort before 2.
        build(family, **changes).save_pretrained(tmp_path)
        held = load_file(tmp_path / "model.safetensors")
        chosen = [name for name in held if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]
        weights = {name: held.pop(name) * (1 + place % 5 / 8) for place, name in enumerate(chosen)}  # No scales alike.
        rounded, tensors, compressor = compress(weights, preset)
        save_file(held | rounded, tmp_path / "model.safetensors", {"format": "pt"})
        expected = load(tmp_path, dtype=torch.float32)
        save_file(held | tensors, tmp_path / "model.safetensors", {"format": "pt"})
        compressor.update_config(tmp_path)
        return expected

    return run


def restate(folder, stated):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))


def as_modelopt(held):
    def respell(name, tensor):
        if name.endswith("global_scale"):
            name = name.replace("weight_global_scale", "weight_scale_2").replace("_global", "")
            return name, tensor.reciprocal().reshape(())
        return name.removesuffix("_packed"), tensor.reshape(()) if tensor.numel() == 1 else tensor

    return dict(respell(*item) for item in held.items()) | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_our_layers_hold_the_values_that_compressed_tensors_meant(write, register, tmp_path, place, family, preset):
    expected = write(family, preset)
    register()
    model = load(tmp_path, device_map=place)
    assert isinstance(model.model.layers[0].self_attn.o_proj, nn.Linear)
    assert family == "llama" or isinstance(experts_of(model), nn.Experts)
    held = model.state_dict()
    for name, weight in expected.state_dict().items():
        if name.endswith(("_proj", "_proj.weight")):
            ours = anygemm.dequantize((held[name], held[f"{name}_scale_inv"])).cpu()
            torch.testing.assert_close(ours, weight, rtol=2**-21, atol=0)
    assert relative_error(logits(model).cpu(), logits(expected)) < 0.15
    assert model.generate(TOKENS.to(place), max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


@pytest.mark.parametrize(
    ("preset", "stated"),
    [
        ("NVFP4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("FP8", {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("FP8", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("MXFP8", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    ],
)
def test_other_spellings(write, register, tmp_path, preset, stated):
    write("qwen3_moe", preset)
    register()
    expected = logits(load(tmp_path))
    rewrite(tmp_path, as_modelopt)
    restate(tmp_path, stated)
    assert same_bits(logits(load(tmp_path)), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("preset", "stated"), [("NVFP4", None), ("FP8", {"quant_algo": "FP8"})])
def test_a_format_that_only_a_side_file_states(write, register, tmp_path, preset, stated, encoding):
    write("mixtral", preset)
    register()
    expected = logits(load(tmp_path))
    rewrite(tmp_path, as_modelopt)
    restate(tmp_path, stated)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": preset}}), encoding)
    assert same_bits(logits(load(tmp_path)), expected)
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(anygemm.AnygemmError, match="hf_quant_config"):
        load(tmp_path)


def test_a_side_file_that_quantises_only_the_cache(register, tmp_path):
    build("llama").save_pretrained(tmp_path)
    stated = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(stated))
    register()
    assert same_bits(logits(load(tmp_path)), logits(build("llama")))


def with_one_global_scale(held):
    """Published checkpoints give the projections that engines fuse the same one."""
    first = next(each for name, each in held.items() if name.endswith("weight_global_scale"))
    return {name: first.clone() if name.endswith("weight_global_scale") else each for name, each in held.items()}


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "NVFP4A16"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe"])
def test_they_are_saved_as_they_came(write, register, tmp_path, family, preset):
    write(family, preset)
    if preset == "NVFP4A16":
        rewrite(tmp_path, with_one_global_scale)
    register()
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "again")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "again", tmp_path))
    torch.testing.assert_close(
        *({k: v.float() for k, v in each.items()} for each in (ours, theirs)), rtol=2**-22, atol=0
    )
    assert same_bits(logits(load(tmp_path / "again")), logits(model))


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe"])
@pytest.mark.parametrize(
    "options",
    [{"block": (1, None)}, {"block": (None, None)}, NVFP4],
    ids=["rows", "tensor", "nvfp4"],
)
def test_a_converted_model_is_saved_quantised_and_not_misread(register, tmp_path, family, options):
    from transformers.quantizers import auto

    stock = [(each, dict(each)) for each in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING)]
    register()
    model = nn.convert(build(family), skip="lm_head", **options)
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    for name in model.state_dict():
        if name.endswith("_scale_inv"):
            pairs = ((each.get_parameter(name[:-10]), each.get_parameter(name)) for each in (again, model))
            torch.testing.assert_close(*map(anygemm.dequantize, pairs), rtol=2**-22, atol=0)
    for registry, entries in stock:
        registry.update(entries)
    if "needs anygemm" in (tmp_path / "config.json").read_text():
        with pytest.raises(ValueError, match="needs anygemm"):
            load(tmp_path)
    else:
        assert relative_error(logits(load(tmp_path)), logits(model)) < 0.1


def test_nvfp4_that_engines_would_fuse_wrongly_is_saved_as_its_values(write, register, tmp_path):
    write("mixtral", "NVFP4")
    register()
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(experts_of(load(tmp_path / "again")).down_proj, values(experts_of(model), "down_proj"))


@pytest.mark.parametrize(
    ("family", "frozen", "is_fused"),
    [
        ("llama", ("q_proj", "v_proj"), True),
        ("llama", ("gate_proj", "up_proj"), True),
        ("llama", ("q_proj", "o_proj", "up_proj", "down_proj"), False),
        ("deepseek_v3", ("q_a_proj", "kv_a_proj_with_mqa"), True),
        ("deepseek_v3", ("shared_experts.gate_proj", "shared_experts.up_proj"), True),
        ("deepseek_v3", ("q_a_proj", "q_b_proj", "kv_b_proj"), False),
        ("qwen3_5_text", ("in_proj_qkv", "in_proj_z"), True),
        ("qwen3_5_text", ("in_proj_a", "in_proj_b"), True),
    ],
    ids=str,
)
def test_nvfp4_layers_share_a_global_scale_where_engines_fuse_them(register, tmp_path, family, frozen, is_fused):
    register()
    model = build(family)
    first = next(name for name, _ in model.named_parameters() if frozen[0] in name)
    model.get_parameter(first).data *= 7
    nn.convert(model, skip=lambda name, _: not name.endswith(frozen), **NVFP4)
    model.save_pretrained(tmp_path)
    held, layer = load_file(tmp_path / "model.safetensors"), ".".join(first.split(".")[1:3]) + "."
    scales = [each.item() for name, each in held.items() if layer in name and name.endswith("weight_global_scale")]
    assert len(scales) == len(frozen)
    assert (len(set(scales)) == 1) == is_fused
    assert same_bits(logits(load(tmp_path)), logits(model))


def with_unequal_weights(family):
    model = build(family)
    for place, weight in enumerate(each for each in model.parameters() if each.ndim > 1):
        weight.data *= 0.6 ** (place % 5)
    return model


@pytest.mark.parametrize("is_loaded", [False, True], ids=["converted", "loaded from floats"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_a_model_in_nvfp4_is_saved_so_and_gives_the_same_logits(register, tmp_path, caplog, family, is_loaded):
    register()
    model = nn.convert(build(family) if is_loaded else with_unequal_weights(family), skip="lm_head", **NVFP4)
    if is_loaded:
        model.load_state_dict(with_unequal_weights(family).state_dict())
    model.save_pretrained(tmp_path)
    assert "dequantised" not in caplog.text
    assert "nvfp4-pack-quantized" in (tmp_path / "config.json").read_text()
    assert same_bits(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize(
    ("rows", "factor", "is_quantised"),
    [(slice(8), 1e-4, True), (slice(None), 0, True), (slice(None), 1e-4, False)],
    ids=["dead rows", "zeros", "a tiny projection"],
)
def test_sharing_a_global_scale_rounds_only_what_is_all_but_zero(register, tmp_path, rows, factor, is_quantised):
    register()
    model = build("llama")
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 8
    attention.k_proj.weight.data[rows] *= factor
    nn.convert(model, skip="lm_head", **NVFP4).save_pretrained(tmp_path)
    again = load(tmp_path, dtype=torch.float32).model.layers[0].self_attn.k_proj
    assert isinstance(again, nn.Linear) == is_quantised
    before, after = values(attention.k_proj, "weight"), values(again, "weight") if is_quantised else again.weight
    assert torch.equal(after[8:], before[8:])
    assert (after - before).abs().max() <= 2**-17 * values(attention.q_proj, "weight").abs().max()


def test_saving_square_transposed_experts_says_that_it_dequantises(register, tmp_path, caplog):
    register()
    nn.convert(build("gpt_oss", intermediate_size=128), skip="lm_head").save_pretrained(tmp_path)
    assert "dequantised, as an engine could not tell these experts from their transposes" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: {k: v for k, v in held.items() if "2.up_proj.weight_global" not in k}, "no global scale for it"),
        (lambda held: {k: v.repeat(3) if "weight_global" in k else v for k, v in held.items()}, "does not fit"),
        (lambda held: held | {"model.layers.0.self_attn.o_proj.pre_quant_scale": torch.ones(256)}, "do not apply"),
    ],
)
def test_tensors_that_cannot_be_applied(write, register, tmp_path, change, message):
    write("qwen3_moe", "NVFP4")
    rewrite(tmp_path, change)
    register()
    with pytest.raises(anygemm.ArgumentError, match=message):
        load(tmp_path)


def test_offloading_and_other_modelopt_formats_are_refused(write, register, tmp_path):
    write("mixtral", "NVFP4")
    register()
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    with pytest.raises(anygemm.ArgumentError, match="cannot offload"):
        load(tmp_path, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload")
    restate(tmp_path, {"quant_method": "modelopt", "quant_algo": "INT4_AWQ"})
    with pytest.raises(anygemm.ArgumentError, match="INT4_AWQ"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("FP8", {"block": (None, None)}),
        ("FP8_DYNAMIC", {"block": (1, None)}),
        ("NVFP4", {"dtype": FP4, "scale_dtype": FP8}),
    ],
)
def test_quantize_rounds_as_compressed_tensors_does(preset, options):
    weight = torch.randn(96, 512, generator=torch.Generator().manual_seed(0))
    expected = compress({"weight": weight}, preset)[0]["weight"]
    is_same = torch.isclose(anygemm.dequantize(anygemm.quantize(weight, **options)), expected, rtol=2**-21, atol=0)
    assert is_same.float().mean() > 0.999  # A division and a product round some near ties differently.
