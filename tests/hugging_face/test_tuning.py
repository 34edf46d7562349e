"""Real MoE models after `convert`: what is taken, their gradients, and PEFT's adapters."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model

from anygemm import nn
from gradients import relative_error
from oracle import FP8, same_bits
from tiny_models import MOE, TOKENS, build, logits

FP4 = torch.float4_e2m1fn_x2
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "attention": lambda: LoraConfig(target_modules=["q_proj", "o_proj"]),
    "experts": lambda: LoraConfig(target_modules=["v_proj"], target_parameters=STACKS),
    "all-linear": lambda: LoraConfig(target_modules="all-linear"),
    "dora": lambda: LoraConfig(target_modules=["o_proj"], use_dora=True),
    "pissa": lambda: LoraConfig(target_modules=["o_proj"], init_lora_weights="pissa"),
    "ia3": lambda: IA3Config(target_modules=["o_proj"], feedforward_modules=[]),
}


def loss_of(model):
    tokens = TOKENS.to(model.get_input_embeddings().weight.device)
    return model(tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("family", MOE)
def test_every_float_parameter_keeps_its_gradient(place, family, trainable, checkpoints):
    plain = build(family, torch.float32, num_experts_per_tok=4).to(place).train()  # No rounding can change a route.
    model = nn.convert(copy.deepcopy(plain), trainable=trainable, skip="lm_head")
    assert sum(isinstance(each, nn.Experts) for each in model.modules()) == (1 if family == "deepseek_v3" else 2)
    if checkpoints:
        model.gradient_checkpointing_enable()
    for each in (plain, model):
        loss_of(each).backward()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert any("experts.down_proj" in name for name in trained) == trainable
    errors = {name: relative_error(each.grad, plain.get_parameter(name).grad) for name, each in trained.items()}
    assert max(errors.values()) < 0.2, errors


def test_a_frozen_model_compiles_as_one_graph(place):
    model = nn.convert(build("qwen3_moe").to(place))
    assert same_bits(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


@pytest.mark.parametrize(
    "options", [{}, {"weight_dtype": FP4}, {"weight_dtype": FP4, "scale_dtype": FP8}], ids=["fp8", "mxfp4", "nvfp4"]
)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_trains_on_a_frozen_base_and_merges(place, adapter, options):
    base = nn.convert(build("qwen3_moe", num_experts_per_tok=4).to(place), skip="lm_head", **options)
    before, model = logits(base), get_peft_model(base, ADAPTERS[adapter]())
    assert relative_error(logits(model), before) < 0.08
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, losses = torch.optim.Adam(trained, 0.05 if adapter == "ia3" else 3e-3), []
    for _ in range(6):
        optimiser.zero_grad()
        losses.append(loss_of(model))
        losses[-1].backward()
        optimiser.step()
    assert all(each.grad.any() for each in trained)
    assert losses[-1] < losses[0]
    assert any(isinstance(each, nn.Experts) for each in base.modules())
    tuned, merged = logits(model), model.merge_and_unload()
    assert relative_error(logits(merged), tuned) < min(0.08, relative_error(before, tuned) / 2)
    assert relative_error(logits(nn.convert(merged, skip="lm_head")), tuned) < 0.12


@pytest.mark.parametrize("safe_merge", [False, True])
def test_a_merge_keeps_an_update_that_fp8_would_round_away(safe_merge):
    model = get_peft_model(nn.convert(build("llama", torch.float32)), ADAPTERS["attention"]())
    adapted = model.base_model.model.model.layers[0].self_attn.q_proj
    torch.nn.init.constant_(adapted.lora_B["default"].weight, 1e-5)
    expected = adapted.base_layer(torch.eye(256)).T + adapted.get_delta_weight("default")
    merged = model.merge_and_unload(safe_merge=safe_merge).model.layers[0].self_attn
    assert (type(merged.q_proj), type(merged.k_proj)) == (torch.nn.Linear, nn.Linear)
    torch.testing.assert_close(merged.q_proj.weight, expected, rtol=0, atol=3e-8)


def test_adapters_on_layers_that_a_device_map_has_hooked():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    def run(is_hooked):
        base = nn.convert(build("qwen3_moe"))
        for layer in base.modules():
            if is_hooked and isinstance(layer, (nn.Linear, nn.Experts)):
                add_hook_to_module(layer, AlignDevicesHook("cpu"))
        model = get_peft_model(
            base, LoraConfig(target_modules=["v_proj"], target_parameters=STACKS, init_lora_weights=False)
        )
        return logits(model), logits(model.merge_and_unload())

    assert all(map(same_bits, run(True), run(False)))


def test_lora_on_frozen_layers_compiles_as_one_graph():
    model = get_peft_model(nn.convert(build("llama", num_hidden_layers=1)), ADAPTERS["attention"]())
    assert same_bits(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))


@pytest.mark.parametrize("weight_dtype", [FP8, FP4])
def test_modules_to_save_are_trained_as_float_copies(tmp_path, weight_dtype):
    def base():
        return nn.convert(build("qwen3_moe", num_hidden_layers=1), weight_dtype=weight_dtype)

    model = get_peft_model(base(), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "mlp"]))
    trained = {name: each for name, each in model.named_parameters() if ".modules_to_save." in name}
    assert [each.dtype for each in trained.values()] == [torch.bfloat16] * 4
    loss_of(model).backward()
    assert all(each.grad.any() for each in trained.values())
    torch.optim.SGD(trained.values(), 1).step()
    with model.disable_adapter():
        assert same_bits(logits(model), logits(base()))
    model.save_pretrained(tmp_path)
    assert same_bits(logits(PeftModel.from_pretrained(base(), tmp_path)), logits(model))
    expected = logits(model)
    assert relative_error(logits(model.merge_and_unload()), expected) < 0.08
