"""Both passes of one layer of Qwen3-30B-A3B's experts, in FP8 and in transformers' BF16 on `torch._grouped_mm`."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import anygemm
from anygemm.bench.timing import default_device
from benchmarks.in_transformers import QWEN3_30B_A3B, build, milliseconds, print_profile

RESULTS = ("the result", "x", "the router's weights", "gate_up_proj", "down_proj")
REPEATS = 5


@dataclass(frozen=True)
class Step:
    experts: torch.nn.Module
    forward: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # Tokens, ids and weights.
    grad: torch.Tensor

    def __call__(self) -> tuple[torch.Tensor, ...]:
        y = self.forward(*self.inputs)
        wanted = [each for each in (*self.inputs, *self.experts.parameters()) if each.requires_grad]
        return y.detach(), *torch.autograd.grad(y, wanted, self.grad)

    def megabytes(self) -> tuple[float, float]:
        """What the forward pass keeps beside its inputs and result, and the peak of both passes with the gradients."""
        before = torch.cuda.memory_allocated()
        y = self.forward(*self.inputs)
        kept = torch.cuda.memory_allocated() - before - y.nbytes
        del y
        torch.cuda.reset_peak_memory_stats()
        self()
        return kept / 1e6, (torch.cuda.max_memory_allocated() - before) / 1e6


def prepare(tokens: int, compiles: bool, device: torch.device) -> dict[str, Step]:
    """Each has run once."""
    block = build(1, "grouped_mm", device).model.layers[0].mlp
    x, grad = torch.randn(2, tokens, QWEN3_30B_A3B["hidden_size"], device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        _, weights, ids = block.gate(x)
    inputs = x.clone().requires_grad_(), ids, weights.requires_grad_()
    layers = {"BF16": block.experts, "FP8": anygemm.nn.convert(copy.deepcopy(block.experts), trainable=True)}
    layers["FP8 frozen"] = anygemm.nn.convert(copy.deepcopy(block.experts))
    steps = {name: Step(experts, experts, inputs, grad) for name, experts in layers.items()}
    for name in ("BF16", "FP8") if compiles else ():
        steps[f"{name} compiled"] = replace(steps[name], forward=torch.compile(layers[name], fullgraph=True))
    for step in steps.values():
        step()
    return steps


def report(steps: dict[str, Step], device: torch.device) -> None:
    times = milliseconds(steps, REPEATS, device)
    for name, step in steps.items():
        baseline = "BF16 compiled" if "compiled" in name else "BF16"
        memory = ", keeps {:.0f} MB, peak {:.0f} MB".format(*step.megabytes()) if device.type == "cuda" else ""
        print(
            f"{name:14}{times[name]:7.2f} ms, {times[baseline] / times[name]:.2f} times as fast as {baseline}{memory}"
        )
    for name, ours, theirs in zip(RESULTS, steps["FP8"](), steps["BF16"](), strict=True):
        print(f"FP8 differs by {(ours.float() - theirs).norm() / theirs.float().norm():.1%} for {name}")
    for name in ("FP8", "BF16"):
        print_profile(name, steps[name], REPEATS, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--compile", action="store_true", help="also time both under torch.compile")
    options, device = parser.parse_args(), default_device()
    report(prepare(options.tokens, options.compile, device), device)


if __name__ == "__main__":
    main()
