"""`moe` and `convert` against transformers' own experts of gpt-oss, Nemotron-H and Gemma 4."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import anygemm
from anygemm import nn
from fp4 import random_fp4, stored
from gradients import randn, relative_error
from oracle import same_bits
from tiny_models import OTHER_MOE, TOKENS, build, logits

FP4 = torch.float4_e2m1fn_x2
MODES = {"trainable": {"trainable": True}, "fp8": {}, "fp4": {"weight_dtype": FP4}}
GPT_OSS = {"activation": anygemm.SwiGLU(clamp=7, alpha=1.702, beta=1), "interleaved": True}


def experts_of(family, place="cpu", seed=0, **changes):
    """In FP32, on transformers' plain loop, with gates near 2 so that clamps and curves matter."""
    model = build(family, torch.float32, **changes)
    model.set_experts_implementation("eager")
    experts = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    for offset, parameter in enumerate(experts.parameters()):
        parameter.data = randn(*parameter.shape, seed=seed + offset) / (8 if parameter.ndim == 3 else 0.5)
    return experts.to(place)


def inputs(place):
    weights, ids = randn(24, 4, device=place, seed=8).softmax(-1).topk(2)
    return randn(24, 256, device=place, seed=9).bfloat16().float(), ids, weights


def gradients(experts, place, call=None):
    x, ids, weights = inputs(place)
    experts.zero_grad()
    y = (experts if call is None else call)(x.requires_grad_(), ids, weights.requires_grad_())
    y.backward(randn(*y.shape, device=place, seed=5))
    own = {name: each.grad for name, each in experts.named_parameters() if each.requires_grad}
    return {"y": y.detach(), "x": x.grad, "weights": weights.grad} | own


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("gpt_oss", {}, GPT_OSS),
        ("nemotron_h", {}, {"activation": anygemm.Ungated("relu2")}),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, {"activation": anygemm.Ungated("gelu")}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, {"activation": anygemm.Ungated("silu")}),
        ("gemma4_text", {}, {"activation": anygemm.GeGLU("tanh")}),
        ("gemma4_text", {"hidden_activation": "gelu"}, {"activation": anygemm.GeGLU()}),
    ],
)
@torch.no_grad()
def test_moe_on_their_own_parameters(place, family, changes, options):
    experts = experts_of(family, place, **changes).bfloat16()
    (x, *routing), weights = inputs(place), [each for each in experts.parameters() if each.ndim == 3]
    if family == "gpt_oss":
        weights = [each.mT for each in weights]
        options = options | {"w13_bias": experts.gate_up_proj_bias, "w2_bias": experts.down_proj_bias}
    with anygemm.override(strict=True):
        ours = anygemm.moe(x.bfloat16(), *weights, *routing, **options)
    assert relative_error(ours, experts.float()(x, *routing)) < 0.006  # Four roundings to BF16.
    assert nn.convert(experts)._activation == options["activation"]


@pytest.mark.parametrize("form", [tuple, anygemm.prepare])
@torch.no_grad()
def test_gpt_oss_blocks_as_transformers_decodes_them(place, form):
    experts, (x, *routing), pairs = experts_of("gpt_oss", place, intermediate_size=160), inputs(place), []
    for seed, weight in enumerate((experts.gate_up_proj, experts.down_proj)):
        data, scales = stored(random_fp4(weight.mT.shape, place, seed), "uint8")
        blocks, scales = data.unflatten(2, (-1, 16)), scales - 2
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        pairs.append(form((blocks, scales)))
    ours = anygemm.moe(
        x, *pairs, *routing, **GPT_OSS, w13_bias=experts.gate_up_proj_bias, w2_bias=experts.down_proj_bias
    )
    assert relative_error(ours, experts(x, *routing)) < 0.06  # Two roundings to FP8, and a gate that widens one.


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", OTHER_MOE)
def test_results_and_every_gradient(place, family, mode):
    plain = experts_of(family, place)
    for parameter in plain.parameters():
        parameter.data /= 2  # A rounding that crosses the clamp would change a gradient wholly.
    ours = nn.convert(copy.deepcopy(plain), **MODES[mode])
    assert isinstance(ours, nn.Experts)
    rounded = nn.convert(copy.deepcopy(ours))
    rounded._make_plain()
    plain.load_state_dict(rounded.state_dict())
    found, exact = gradients(ours, place), gradients(plain, place)
    assert len(found) == 3 + 2 * (mode == "trainable") + 2 * (family == "gpt_oss")
    errors = {name: relative_error(found[name], exact[name]) for name in found}
    assert max(errors.values()) < 0.08, errors
    with torch.no_grad():
        assert relative_error(ours(*inputs(place)), exact["y"]) < 0.06


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", OTHER_MOE)
@torch.no_grad()
def test_state_dicts_load_between_float_and_frozen_experts(family, mode):
    """gpt-oss's `down_proj` is square, so no shape would show a missed transposition."""

    def layer(seed, **options):
        model = torch.nn.ModuleDict({"experts": experts_of(family, seed=seed, intermediate_size=256)})
        return nn.convert(model, **options)

    source, floats, arguments = layer(0, **MODES[mode]), layer(0, skip="experts"), inputs("cpu")
    for entries in (source.state_dict(), floats.state_dict()):
        (other := layer(20, **MODES[mode])).load_state_dict(entries)
        assert same_bits(other.experts(*arguments), source.experts(*arguments))
    for options in ({"trainable": True}, {"skip": "experts"}) if mode == "fp8" else ():
        (other := layer(20, **options)).load_state_dict(source.state_dict())
        assert relative_error(other.experts.down_proj, floats.experts.down_proj) < 0.04


@pytest.mark.parametrize("trainable", [False, True])
def test_gpt_oss_compiles_as_one_graph(place, trainable):
    experts = nn.convert(experts_of("gpt_oss", place), trainable=trainable)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    found, eager = gradients(experts, place, compiled), gradients(experts, place)
    assert all(relative_error(found[name], eager[name]) < 1e-5 for name in eager)
    with torch.no_grad():
        assert relative_error(compiled(*inputs(place)), experts(*inputs(place))) < 1e-5


@pytest.mark.parametrize("options", [{}, {"weight_dtype": FP4}, {"block": (1, None)}], ids=["fp8", "fp4", "rows"])
@pytest.mark.parametrize("width", [256, 160])
def test_gpt_oss_round_trips(tmp_path, register, options, width):
    """With a width of 256 its `down_proj` is square, so no shape would show a missed transposition."""
    register()
    model = nn.convert(build("gpt_oss", intermediate_size=width), **options)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert isinstance(loaded.model.layers[0].mlp.experts, nn.Experts)
    assert same_bits(logits(loaded), logits(model))


def test_gpt_oss_that_is_dequantised_on_loading_gets_its_own_layout(tmp_path, register):
    register()
    plain = build("gpt_oss", intermediate_size=256)
    nn.convert(copy.deepcopy(plain)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["dequantize"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    for name in ("gate_up_proj", "down_proj"):
        weights = (getattr(model.model.layers[0].mlp.experts, name) for model in (loaded, plain))
        assert relative_error(*weights) < 0.04


def test_gpt_oss_whose_shapes_would_hide_its_layout_is_saved_in_floating_point(tmp_path, register):
    register()
    model = nn.convert(build("gpt_oss", intermediate_size=128))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert same_bits(logits(nn.convert(AutoModelForCausalLM.from_pretrained(tmp_path))), logits(model))


def test_lora_on_frozen_gpt_oss_experts_trains_and_merges():
    base = nn.convert(build("gpt_oss", num_experts_per_tok=4), skip="lm_head")
    before = logits(base)
    model = get_peft_model(base, LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]))
    assert relative_error(logits(model), before) < 0.1
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    updates = [each for name, each in model.named_parameters() if "lora_B" in name]
    assert [bool(each.grad.any()) for each in updates] == [True] * 4
    for each in updates:
        each.data.normal_(std=0.05)
    tuned = logits(model)
    assert relative_error(logits(model.merge_and_unload()), tuned) < 0.1 < relative_error(before, tuned)
