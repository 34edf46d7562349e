"""A decoding step of some of Qwen3-30B-A3B's layers in transformers, in BF16 and in FP8, eager and compiled.

A step is the model's forward pass and the choice of the next token. Compiled, it has a static cache and CUDA graphs,
as in `generate`. BF16 runs its experts on `batched_mm`, as there, and in eager mode also on `grouped_mm`.
"""

import argparse
from typing import Any

import torch

import anygemm
from anygemm.bench.timing import ROUNDS, default_device
from benchmarks.in_transformers import build, milliseconds, print_profile

PROMPT, REPEATS, WARM_UP = 64, 16, 4
CACHE_LENGTH = PROMPT + WARM_UP + REPEATS * (ROUNDS + 1)


class Decoder:
    """Each call adds a token to every request."""

    @torch.no_grad()
    def __init__(self, model: Any, requests: int, compiles: bool) -> None:
        from transformers import DynamicCache, StaticCache

        config = model.config
        self.cache = StaticCache(config, max_cache_len=CACHE_LENGTH) if compiles else DynamicCache(config=config)
        self.tokens = torch.arange(requests * PROMPT, device=model.device).view(requests, -1) % config.vocab_size
        self.forward = model
        self()
        if compiles:
            self.forward = torch.compile(model, mode="reduce-overhead", fullgraph=True)
        for _ in range(WARM_UP):
            self()

    @torch.no_grad()
    def __call__(self) -> None:
        result = self.forward(self.tokens, past_key_values=self.cache, use_cache=True, logits_to_keep=1)
        self.tokens = result.logits.argmax(-1)


def prepare(layers: int, requests: int, compiles: bool, device: torch.device) -> dict[str, Decoder]:
    # cuDNN plans anew for each length of a growing cache, and whichever model went first would pay for all.
    torch.backends.cuda.enable_cudnn_sdp(compiles)
    models = {"BF16": build(layers, "batched_mm", device)}
    if not compiles:
        models["BF16 grouped"] = build(layers, "grouped_mm", device)
    models["FP8"] = anygemm.nn.convert(build(layers, "batched_mm", device), skip="lm_head")
    return {name: Decoder(model.eval(), requests, compiles) for name, model in models.items()}


def report(mode: str, decoders: dict[str, Decoder], device: torch.device) -> None:
    times = milliseconds(decoders, REPEATS, device)
    best = min(each for name, each in times.items() if name != "FP8")
    for name, decoder in decoders.items():
        weights = sum(each.nbytes for each in decoder.forward.parameters()) / 1e9
        speed = f"{best / times[name]:.2f} times as fast as the best BF16"
        print(f"{mode} {name:13}{times[name]:7.3f} ms a step, {speed}, {weights:.1f} GB of weights")
    for name in ("FP8", "BF16"):
        print_profile(f"{mode} {name}", decoders[name], REPEATS, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("eager", "compiled"))
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--requests", type=int, default=1)
    options, device = parser.parse_args(), default_device()
    report(options.mode, prepare(options.layers, options.requests, options.mode == "compiled", device), device)


if __name__ == "__main__":
    main()
