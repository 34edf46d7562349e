"""A forward pass of stock vLLM on what `anygemm quantize` writes, against transformers on the same values."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import anygemm
import tiny_models
from anygemm.export.schemes import MXFP4, block_fp8
from anygemm.export.selection import select
from anygemm.export.source import open_source
from anygemm.export.writing import write_checkpoint

pytestmark = pytest.mark.gpu
PROMPT = list(range(3, 203))
ENGINE = """
import json, sys, vllm
prompt = json.loads(sys.argv[2])
sizes = {"max_model_len": 256, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.01}
llm = vllm.LLM(sys.argv[1], skip_tokenizer_init=True, enforce_eager=True, **sizes)
sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
(reply,) = llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
scores = [each[token].logprob for each, token in zip(reply.prompt_logprobs[1:], prompt[1:])]
open(sys.argv[3], "w").write(json.dumps(scores))
"""


def write(folder, scheme):
    """Every token uses every expert, so that rounding changes no choice of the router. The experts weigh the most."""
    model = tiny_models.build("qwen3_moe", num_experts_per_tok=4)
    for name, parameter in model.named_parameters():
        parameter.data *= 2 if "experts" in name else 1
    model.save_pretrained(folder / "source")
    source = open_source(str(folder / "source"))
    write_checkpoint(source, select(source, [scheme], []), folder / "target", torch.device("cpu"))
    return folder / "target"


@torch.no_grad()
def in_transformers(folder):
    """The source's weights are replaced by the written ones, decoded."""
    from transformers import AutoModelForCausalLM

    source, tokens, written = folder.parent / "source", torch.tensor(PROMPT), load_file(folder / "model.safetensors")
    decoded = {name: tensor for name, tensor in written.items() if tensor.dtype == torch.bfloat16}
    for name, scales in written.items():
        if "_scale" in name:
            weight = name.partition("_scale")[0]
            data = written[weight if weight in written else f"{weight}_packed"]
            decoded[weight] = anygemm.dequantize((data, scales)).bfloat16()
    assert decoded.keys() == load_file(source / "model.safetensors").keys()
    save_file(decoded, source / "model.safetensors", {"format": "pt"})
    logits = AutoModelForCausalLM.from_pretrained(source)(tokens[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@pytest.mark.parametrize("scheme", [block_fp8(128), MXFP4], ids=lambda scheme: scheme.label)
def test_log_probabilities(tmp_path, scheme):
    folder, result = write(tmp_path, scheme), tmp_path / "scores.json"
    variables = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1"}
    variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", ENGINE, folder, json.dumps(PROMPT), result]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=400)
    expected = in_transformers(folder)
    gap = (torch.tensor(json.loads(result.read_text())) - expected).abs().mean()
    assert gap < 0.15 * expected.std()  # All FP8 rounding gives 0.09, and experts at half scale 0.4.
