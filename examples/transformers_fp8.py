"""Measure tokens a second of a random Qwen3-MoE in transformers, on its DeepGEMM path, its Triton path, or in BF16.

Needs the extra `anygemm[examples]`. Start it as `anygemm run -- python transformers_fp8.py`, to make DeepGEMM anygemm.
"""

import argparse
import os
import statistics
import time
from typing import NoReturn

import torch
import transformers
from transformers.integrations import finegrained_fp8

import anygemm

# A layer of Qwen3-30B-A3B. The vocabulary is cut, or the head would outweigh so few layers.
SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 4096}
PREFILLS = (512, 4096)  # Tokens of one prompt.
BATCHES = (1, 32)  # Requests that decode together.
CONTEXT, STEPS = 128, 8
DEVICE = "cuda"


def build_model(path: str, layers: int) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=layers, norm_topk_prob=True)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if path != "bf16":
        quantize(model)
    if path == "deepgemm":
        model.set_experts_implementation("deepgemm")
        forbid_triton()
    os.environ["TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR"] = "0" if path == "deepgemm" else "1"
    return model


def quantize(model: transformers.PreTrainedModel) -> None:
    """Give the model transformers' FP8 layers, as loading an FP8 checkpoint does."""
    weights = model.state_dict()
    finegrained_fp8.replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config())
    for scales in [name for name in model.state_dict() if name.endswith("_scale_inv")]:
        name = scales.removesuffix("_scale_inv")
        weights[name], weights[scales] = anygemm.quantize(weights[name], block=(128, 128))
    model.load_state_dict(weights, assign=True)


def forbid_triton() -> None:
    """transformers quietly gives Triton the layers that DeepGEMM cannot take, which would falsify the figures."""

    def refuse() -> NoReturn:
        raise RuntimeError("transformers fell back to Triton; see the warnings above, and `anygemm run`'s")

    finegrained_fp8.load_finegrained_fp8_kernel = refuse


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def random_tokens(requests: int, length: int) -> torch.Tensor:
    return torch.randint(SIZES["vocab_size"], (requests, length), device=DEVICE)


def prefill(model: transformers.PreTrainedModel, length: int) -> float:
    prompt = random_tokens(1, length)
    start = now()
    model(prompt, logits_to_keep=1)
    return length / (now() - start)


def decode(model: transformers.PreTrainedModel, requests: int) -> float:
    """The tokens are drawn beforehand, so that every path gets the same ones."""
    cache = model(random_tokens(requests, CONTEXT), logits_to_keep=1).past_key_values
    steps = random_tokens(requests, STEPS).split(1, dim=1)
    start = now()
    for tokens in steps:
        model(tokens, past_key_values=cache)
    return requests * STEPS / (now() - start)


@torch.inference_mode()
def measure(model: transformers.PreTrainedModel) -> dict[str, float]:
    """Tokens a second in each workload."""
    torch.manual_seed(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length of context.
    rates = {f"prefill of {length} tokens": prefill(model, length) for length in PREFILLS}
    return rates | {f"decode, batch of {requests}": decode(model, requests) for requests in BATCHES}


def report(model: transformers.PreTrainedModel, path: str, repeats: int) -> None:
    rounds = [measure(model) for _ in range(repeats)]
    print(f"transformers {transformers.__version__}, {path}, {len(model.model.layers)} layers")
    for workload in rounds[0]:
        rates = [rates[workload] for rates in rounds]
        print(f"  {workload:<24}{statistics.median(rates):>10.0f} tokens/s  ({min(rates):.0f} to {max(rates):.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", choices=("deepgemm", "triton", "bf16"), default="deepgemm")
    parser.add_argument("--layers", type=int, default=4, help="each takes 1.2 GB (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=5, help="rounds after the warm-up (default: %(default)s)")
    options = parser.parse_args()
    if min(options.layers, options.repeats) < 1:
        parser.error("--layers and --repeats must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("transformers runs FP8 layers only on a GPU, and there is none")
    if options.path == "deepgemm" and "kernels-community/deep-gemm=" not in os.environ.get("LOCAL_KERNELS", ""):
        parser.error("start this with `anygemm run --`, or transformers would load DeepGEMM itself")
    model = build_model(options.path, options.layers)
    measure(model)
    report(model, options.path, options.repeats)


if __name__ == "__main__":
    main()
