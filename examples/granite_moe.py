"""Quantise a Granite MoE model's experts to FP8 and MXFP4, run them through `anygemm.moe`, and compare perplexities.

Needs the extra `anygemm[examples]`. The default text is from Isaac Newton's Opticks (1730), in the public domain.
"""

import argparse
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import anygemm

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("opticks.txt")
WINDOW = 2048  # Tokens that are scored together.
FORMATS = {"FP8": {"block": (128, 128)}, "MXFP4": {"dtype": torch.float4_e2m1fn_x2}}


class QuantizedExperts(torch.nn.Module):
    """Takes the place of a layer's experts. The model's own router still chooses among them."""

    def __init__(self, experts: GraniteMoeExperts, format_name: str) -> None:
        super().__init__()
        self.w13 = anygemm.quantize(experts.gate_up_proj, **FORMATS[format_name])
        self.w2 = anygemm.quantize(experts.down_proj, **FORMATS[format_name])

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        return anygemm.moe(x, self.w13, self.w2, topk_ids, topk_weights.float())


@contextlib.contextmanager
def quantized_experts(model: PreTrainedModel, format_name: str) -> Iterator[None]:
    originals = {layer.block_sparse_moe: layer.block_sparse_moe.experts for layer in model.model.layers}
    try:
        for block, experts in originals.items():
            block.experts = QuantizedExperts(experts, format_name)
        yield
    finally:
        for block, experts in originals.items():
            block.experts = experts


@torch.inference_mode()
def perplexity(model: PreTrainedModel, tokens: torch.Tensor) -> float:
    """Over every token but the first. A window starts with the last token of the one before."""
    loss = 0.0
    for first in range(0, len(tokens) - 1, WINDOW):
        window = tokens[first : first + WINDOW + 1]
        logits = model(window[None, :-1], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits.float(), window[1:], reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a GraniteMoe model's name or folder (default: %(default)s)")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file to score")
    options = parser.parse_args()
    try:
        text = options.text.read_text(encoding="utf-8")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text).input_ids)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(tokens) < 2:
        parser.error(f"{options.text} must hold at least two tokens, and has {len(tokens)}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    if model.config.model_type != "granitemoe" or model.config.hidden_act != "silu":
        parser.error(f"{options.model} must be a GraniteMoe model with SiLU experts")
    tokens = tokens.to(device)
    print(f"{options.model} on {device}, {len(tokens)} tokens of {options.text.name}", flush=True)
    before = perplexity(model, tokens)
    print(f"perplexity, unquantised: {before:.3f}", flush=True)
    for format_name in FORMATS:
        with quantized_experts(model, format_name):
            after = perplexity(model, tokens)
        print(f"perplexity, {format_name} experts: {after:.3f} ({after / before - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
