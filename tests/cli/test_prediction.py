"""What `doctor` says that vLLM runs each layer on."""

import json

import pytest
import torch

from anygemm.cli.prediction import NOT_LOADED, plug_in_kernels, predict
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.engines.vllm import sparse_workloads, warmup
from anygemm.engines.vllm.formats import UNKNOWN
from anygemm.models.layers import Experts
from configs import FP8, GLM_5, KIMI_K3, QWEN3_30B, V4_PRO, V32, describe, scheme

PLUG_IN, HUMMING = "anygemm's plug-in", "Humming (Marlin in 0.26)"
ON_ADA = "Marlin (Triton in 0.26)"
MODELOPT = {"quant_method": "modelopt"}
BLOCKS = scheme(num_bits=8, type="float", block_structure=[128, 128])
ROWS = scheme(num_bits=8, type="float", strategy="channel")


@pytest.mark.parametrize(
    ("quantization", "target", "linear", "experts"),
    [
        (FP8, "sm90", PLUG_IN, PLUG_IN),
        (BLOCKS, "sm90", PLUG_IN, PLUG_IN),
        (FP8 | {"store_dtype": "mxfp4"}, "sm90", PLUG_IN, PLUG_IN),
        (MODELOPT | {"quant_algo": "FP8_PB_WO"}, "sm90", "anygemm as DeepGEMM", "Triton"),
        (FP8, "sm80", PLUG_IN, PLUG_IN),
        (FP8 | {"store_dtype": "mxfp4"}, "sm86", PLUG_IN, PLUG_IN),
        (BLOCKS, "sm80", "Humming", PLUG_IN),
        (ROWS, "sm86", "Humming", PLUG_IN),
        (FP8, "sm89", ON_ADA, "Triton"),
        (BLOCKS, "sm89", ON_ADA, "Triton"),
        (FP8 | {"store_dtype": "mxfp4"}, "sm89", ON_ADA, PLUG_IN),
        (FP8, "sm100", "DeepGEMM", "FlashInfer"),
        (FP8, "gfx942", "not known", "not known"),
        (ROWS, "sm90", PLUG_IN, PLUG_IN),
        (ROWS, "sm89", "CUTLASS", "Triton"),
        (MODELOPT | {"quant_algo": "FP8"}, "sm90", PLUG_IN, PLUG_IN),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "sm90", PLUG_IN, PLUG_IN),
        (MODELOPT | {"quant_algo": "NVFP4"}, "sm90", PLUG_IN, PLUG_IN),
        (MODELOPT | {"quant_algo": "NVFP4"}, "sm80", PLUG_IN, PLUG_IN),
        (MODELOPT | {"quant_algo": "MXFP8"}, "sm90", PLUG_IN, PLUG_IN),
        (MODELOPT | {"quant_algo": "NVFP4"}, "sm89", "Marlin", "Marlin"),
        ({"quant_method": "awq", "bits": 4}, "sm90", "Machete", HUMMING),
        ({"quant_method": "exl3"}, "sm90", "not known", "not known"),
        (None, "sm80", "cuBLAS", "Triton"),
    ],
)
def test_each_format_has_its_kernel(tmp_path, quantization, target, linear, experts):
    model = describe(tmp_path, QWEN3_30B | {"quantization_config": quantization})
    found = [predict(layer, model, TARGETS[target]) for layer in model.layers]
    assert [each.kernel for each in found] == [linear, linear, experts]
    assert [each.kernel.startswith(PLUG_IN) for each in found] == [each.workload is not None for each in found]


@pytest.mark.parametrize(
    ("config", "tp", "ep", "reason"),
    [
        (QWEN3_30B, 8, 1, None),
        (QWEN3_30B, 1, 8, None),
        (KIMI_K3 | {"architectures": ["KimiK3ForConditionalGeneration"]}, 8, 1, None),
        (QWEN3_30B | {"quantization_config": {"quant_method": "awq", "bits": 4}}, 1, 1, UNKNOWN),
        (V4_PRO | {"architectures": ["DeepseekV4ForCausalLM"]}, 8, 1, None),
        (V4_PRO | {"architectures": ["DeepseekV41ForCausalLM"]}, 8, 1, "the model has its own"),
        (QWEN3_30B, 16, 1, "a rank's intermediate size is not a multiple of 32"),
        (QWEN3_30B | {"architectures": ["ErgoForCausalLM"]}, 1, 1, "the model has its own"),
    ],
)
def test_the_split_and_the_model_reach_the_plug_ins_decision(tmp_path, config, tp, ep, reason):
    model = describe(tmp_path, config, tp, ep)
    (experts,) = (layer for layer in model.layers if isinstance(layer, Experts))
    assert predict(experts, model, TARGETS["sm90"]).refusal == reason


@pytest.mark.parametrize(
    ("config", "architecture", "target", "indexer", "attention"),
    [
        (V32, "DeepseekV32ForCausalLM", "sm90", PLUG_IN, PLUG_IN),
        (GLM_5, "GlmMoeDsaForCausalLM", "sm90", PLUG_IN, PLUG_IN),
        (V4_PRO, "DeepseekV4ForCausalLM", "sm90", PLUG_IN, f"{PLUG_IN}, in decode"),
        (V32, "OtherForCausalLM", "sm90", "anygemm as DeepGEMM", "FlashMLA or FlashAttention"),
        (V32, "DeepseekV32ForCausalLM", "sm80", PLUG_IN, PLUG_IN),
        (V4_PRO, "DeepseekV4ForCausalLM", "sm80", PLUG_IN, PLUG_IN),
        (V32, "OtherForCausalLM", "sm86", "nothing", "nothing"),
    ],
)
def test_sparse_attention_and_its_indexer(tmp_path, config, architecture, target, indexer, attention):
    model = describe(tmp_path, config | {"architectures": [architecture]}, 8, 8)
    layers = (layer for layer in model.layers if layer.name in ("indexer", "sparse attention"))
    assert [predict(layer, model, TARGETS[target]).kernel for layer in layers] == [indexer, attention]


@pytest.mark.parametrize(
    ("config", "architecture", "name", "served"),
    [
        (V32, "DeepseekV32", "sparse attention", sparse_workloads.Attention(256, (16,), 2048, torch.bfloat16, True)),
        (V4_PRO, "DeepseekV4", "sparse attention", sparse_workloads.WindowAttention(256, 16, 128, top_k=0)),
        (V32, "DeepseekV32", "indexer", sparse_workloads.Indexer(256, 64, 4, 163840, 64, 128, 2048)),
    ],
    ids=["an FP8 cache", "only a window", "speculated tokens"],
)
def test_warmup_covers_each_way_to_serve_a_sparse_layer(tmp_path, config, architecture, name, served):
    model, gpu = describe(tmp_path, config | {"architectures": [f"{architecture}ForCausalLM"]}, 8, 8), TARGETS["sm90"]
    (layer,) = (layer for layer in model.layers if layer.name == name)
    with settings.scoped(pdl=True):
        needed = warmup.kernels_at(served, (1, 40, 256), gpu)
    assert set() < needed.keys() <= plug_in_kernels(layer, model, gpu).keys()


_STATED = {"quantization": {"quant_algo": "FP8"}}
_SIGNED = _STATED | {"producer": {"name": "modelopt"}}


@pytest.mark.parametrize(
    ("section", "side_file", "kernel"),
    [
        (None, _SIGNED, PLUG_IN),
        (_SIGNED, None, PLUG_IN),
        (None, {"quantization": {"quant_algo": "FP8", "modelopt_quant_config": {}}}, PLUG_IN),
        (MODELOPT | {"quant_algo": "FP8"}, _STATED, PLUG_IN),
        (None, _STATED, NOT_LOADED),
        (None, _STATED | {"producer": "modelopt"}, NOT_LOADED),
        ({"quant_algo": "FP8"}, _SIGNED, NOT_LOADED),
    ],
)
def test_a_format_counts_only_where_vllm_finds_its_method(tmp_path, section, side_file, kernel):
    if side_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
    model = describe(tmp_path, QWEN3_30B | {"quantization_config": section})
    assert {predict(layer, model, TARGETS["sm90"]).kernel for layer in model.layers} == {kernel}
