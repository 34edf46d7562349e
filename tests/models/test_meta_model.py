"""Models that transformers builds, and the built-in families against it. It needs anygemm[models]."""

import math

import pytest
import torch

import anygemm
import configs
from anygemm.models import checkpoint
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.layers import missing_from_moe, weights_of
from anygemm.models.rank import describe_model, describe_rank
from anygemm.models.sources import meta_model
from configs import save

transformers = pytest.importorskip("transformers", minversion="5.27")

SMALL = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 512, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
MOE = SMALL | {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MIXTRAL = MOE | {"model_type": "mixtral", "num_local_experts": 4}
NEMOTRON = MOE | {"model_type": "nemotron_h", "n_routed_experts": 4, "hybrid_override_pattern": "M*E-"}
NEMOTRON |= {"mamba_num_heads": 8, "n_groups": 2, "moe_shared_expert_intermediate_size": 128, "mlp_hidden_act": "relu2"}


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(checkpoint, "build_on_meta", lambda config: meta_model.build(meta_model.sanitised(config)))


def shapes(model):
    return {layer.name: [weight[:2] for weight in weights_of(layer)] for layer in model.layers}


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    "config",
    [
        configs.V3,
        configs.V32,
        configs.V4_FLASH | {"compress_ratios": [0, 4, 128, 4]},
        configs.QWEN3_30B,
        configs.GLM_45,
        configs.GLM_5,
        {"model_type": "qwen3", "num_hidden_layers": 2},
        {
            "model_type": "kimi_linear",
            "num_hidden_layers": 8,
            "layer_types": ["linear_attention", "full_attention"] * 4,
        },
    ],
    ids=lambda config: config["model_type"],
)
def test_the_built_in_families_agree_with_transformers(tmp_path, monkeypatch, config):
    ours = read_checkpoint(save(tmp_path, config))
    monkeypatch.setattr(checkpoint, "FAMILIES", {})
    theirs = read_checkpoint(tmp_path)
    assert (ours.source, theirs.source) == ("the config", "the config, by transformers")
    assert describe_rank(ours, 8, 1).layers == describe_rank(theirs, 8, 1).layers
    assert ours.parameters == pytest.approx(theirs.parameters, rel=1e-4)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("config", "missing"),
    [
        (SMALL | {"model_type": "llama", "tie_word_embeddings": True}, None),
        (SMALL | {"model_type": "phi3"}, None),
        (MIXTRAL, []),
        (MOE | {"model_type": "qwen3_5_moe_text", "num_experts": 4}, []),
        (MOE | {"model_type": "granitemoe", "num_local_experts": 4}, []),
        (MOE | {"model_type": "gpt_oss", "num_local_experts": 4}, []),
        (MOE | {"model_type": "llama4_text", "num_local_experts": 4}, ["router weights on the input"]),
        (NEMOTRON, []),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_a_config_and_its_saved_weights_give_one_plan(tmp_path, config, missing):
    from_config = describe_model(save(tmp_path, config), 2)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="2MB")
    saved = read_checkpoint(tmp_path)
    assert (saved.source, saved.parameters) == ("the weights' headers", pytest.approx(model.num_parameters(), abs=4))
    assert describe_rank(saved, 2, 1).layers == from_config.layers
    assert math.isclose(describe_rank(saved, 2, 1).size, from_config.size, abs_tol=8)
    assert from_config.notes == ()
    assert missing is None or missing_from_moe(from_config.layers[-1]) == missing


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("ignored", ["model.layers.1.block_sparse_moe*", "model.layers.1.mlp.experts"])
def test_an_ignore_list_may_use_the_makers_names_or_transformers(tmp_path, ignored):
    model = configs.describe(tmp_path, MIXTRAL | {"quantization_config": {"quant_algo": "FP8", "ignore": [ignored]}})
    found = {layer.name: layer.w2.storage.scheme for layer in model.layers[2:]}
    assert found == {"experts (layers 0, 2-3)": "fp8_tensor", "experts (layer 1)": "float"}


@pytest.mark.usefixtures("in_this_process")
def test_a_multimodal_type_with_only_its_text_sizes_keeps_them(tmp_path):
    found = read_checkpoint(save(tmp_path, SMALL | {"model_type": "mistral3"}))
    assert shapes(describe_rank(found, 1, 1))["MLP down"] == [(256, 384)]
    assert not [matrix.name for matrix in found.matrices if "vision" in matrix.name]


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "novel"}, "shapes of novel .* has no such language model.*safetensors files"),
        (MIXTRAL | {"hidden_size": "wide"}, "cannot build it .*hidden_size"),
        ({"model_type": "llava", "vision_config": {"depth": 10**9}}, "vision_config.depth to be at most 1024"),
    ],
)
def test_what_transformers_cannot_build_is_named(tmp_path, config, words):
    with pytest.raises(anygemm.ArgumentError, match=words):
        configs.describe(tmp_path, config)


def test_no_code_of_the_checkpoints_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    model = configs.describe(tmp_path, MIXTRAL | {"auto_map": classes, "attn_implementation": "flash_attention_2"})
    assert shapes(model)["experts"] == [(768, 256), (256, 384)]
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("in_this_process")
def test_a_language_model_by_itself_is_known_by_its_multimodal_names(tmp_path):
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.language_model.layers.*.self_attn*"]}
    config = SMALL | {"model_type": "gemma3_text", "quantization_config": stated}
    layers = describe_model(save(tmp_path, config)).layers
    assert [layer.name for layer in layers if layer.weight.storage.is_quantised] == ["MLP gate and up", "MLP down"]
