"""What the benchmarks of `anygemm.nn` against transformers' BF16 share: the model, the timer and the profile."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from anygemm.bench.timing import ROUNDS, Call, collector_paused, synchronize

LAYERS, VOCABULARY = 48, 151936
QWEN3_30B_A3B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_LISTED_KERNELS = 24


def build(layers: int, experts_implementation: str, device: torch.device) -> Any:
    """Some layers in BF16, with seeded random weights. The head shrinks too, to keep its share of a step."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = QWEN3_30B_A3B | {"num_hidden_layers": layers, "vocab_size": VOCABULARY * layers // LAYERS}
    config = AutoConfig.for_model("qwen3_moe", **sizes)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.set_experts_implementation(experts_implementation)
    return model


def milliseconds(calls: Mapping[str, Call], repeats: int, device: torch.device) -> dict[str, float]:
    """Each call's median time by the wall clock, so the host's counts. They take turns, to share any drift."""

    def burst(call: Call) -> float:
        synchronize(device)
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize(device)
        return (time.perf_counter() - began) * 1e3 / repeats

    with collector_paused():
        rounds = [{name: burst(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(turn[name] for turn in rounds) for name in calls}


def print_profile(name: str, call: Call, repeats: int, device: torch.device) -> None:
    """A kernel that starts early counts its wait for the one before it."""
    with profile(activities=[ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU]) as trace:
        for _ in range(repeats):
            call()
        synchronize(device)
    kernels = [(each.self_device_time_total / repeats, each.count / repeats, each.key) for each in trace.key_averages()]
    kernels = sorted((each for each in kernels if each[0]), reverse=True)
    print(f"\n{name}: {sum(each[0] for each in kernels):.0f} us in {sum(each[1] for each in kernels):g} kernels")
    for microseconds, count, kernel in kernels[:_LISTED_KERNELS]:
        print(f"{microseconds:9.1f} us {count:5g} x {kernel[:90]}")
