"""`attn_implementation="anygemm"` against transformers' own attention."""

import copy
from unittest.mock import Mock

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, get_peft_model

import anygemm
from anygemm import nn
from anygemm.engines.transformers import attention
from gradients import relative_error
from saved_models import load
from tiny_models import FAMILIES, TOKENS, build, logits

SPARSE = FAMILIES["deepseek_v3"] | {"index_topk": 5, "index_n_heads": 2, "num_hidden_layers": 1}
SPARSE |= {"initializer_range": 0.1}  # So that the keys get different weights.
each_family = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])


@pytest.fixture
def kernel(monkeypatch, register):
    register()
    monkeypatch.setattr(attention, "sparse_attention", spy := Mock(wraps=anygemm.sparse_attention))
    return spy


def switched(model):
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("anygemm")
    return ours


@torch.no_grad()
def prefill_and_decode(model):
    """The second request is padded on the left. Only the live tokens' logits are returned."""
    tokens = TOKENS.to(model.device)
    mask = torch.ones_like(tokens)
    mask[1, :3] = 0
    first = model(tokens[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
    second = model(tokens[:, -1:], attention_mask=mask, past_key_values=first.past_key_values)
    return torch.cat([first.logits, second.logits], 1)[mask.bool()]


@each_family
@pytest.mark.parametrize(("is_frozen", "limit"), [(False, 0.02), (True, 0.1)])
def test_it_attends_as_transformers_does(kernel, place, family, is_frozen, limit):
    model = build(family, **SPARSE).to(place)
    if is_frozen:
        nn.convert(model, skip=lambda name, _: not name.endswith("kv_b_proj"))
    ours, theirs = prefill_and_decode(switched(model)), prefill_and_decode(model)
    assert kernel.call_count == 2
    assert max(map(relative_error, ours, theirs)) < limit


@each_family
def test_from_pretrained_takes_it(kernel, tmp_path, family):
    model = build(family, **SPARSE)
    model.save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path, attn_implementation="anygemm")), logits(model)) < 0.02
    assert kernel.call_count == 1


@pytest.mark.parametrize("case", ["gradients", "adapter", "another forward", "FP32"])
def test_what_the_kernel_cannot_do_is_left_to_sdpa(kernel, case):
    model = build("deepseek_v32", torch.float32 if case == "FP32" else torch.bfloat16, **SPARSE)
    if case == "adapter":
        model = get_peft_model(
            model, LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
        ).base_model.model
    if case == "another forward":
        layer = model.model.layers[0].self_attn.kv_b_proj
        layer.forward = lambda x: 2 * torch.nn.functional.linear(x, layer.weight)
    with torch.set_grad_enabled(case == "gradients"):
        assert torch.equal(switched(model)(TOKENS).logits, model(TOKENS).logits)
    assert not kernel.called


def test_the_hook_of_a_device_map_keeps_the_kernel(kernel):
    model = switched(build("deepseek_v32", **SPARSE))
    add_hook_to_module(model.model.layers[0].self_attn.kv_b_proj, AlignDevicesHook("cpu"))
    logits(model)
    assert kernel.call_count == 1


def test_other_models_are_refused(kernel):
    with pytest.raises(anygemm.ArgumentError, match=r"DeepSeek-V3\.2 or GLM-5.*LlamaAttention"):
        logits(switched(build("llama")))
