"""Fine-tune a MoE model of transformers in BF16 and in FP8, and plot both losses.

The model is a small Qwen3-MoE that reads bytes. It is first trained in BF16 on one text. Two copies then learn another
text from the same batches, and are scored on its last tenth, which they never see.
"""

import argparse
import copy
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import torch
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM

import anygemm
from anygemm.bench.chart import INK, LOSS, STYLE, WIN

BASE_RATE, TUNING_RATE = 2e-3, 5e-4
SMOOTHING = 10  # Steps whose losses are averaged in the chart.


class Size(NamedTuple):
    width: int
    layers: int
    experts: int
    length: int  # Bytes in a window.
    windows: int  # In a batch of the fine-tuning. The base model's have twice as many.
    steps: int  # Of the fine-tuning. The base model takes twice as many.


SIZES = {"cpu": Size(128, 1, 8, 32, 8, 20), "cuda": Size(512, 4, 16, 256, 16, 300)}


def build_model(size: Size) -> Any:
    heads = {"num_attention_heads": size.width // 64, "num_key_value_heads": size.width // 128, "head_dim": 64}
    experts = {
        "num_experts": size.experts,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": max(size.width // 2, 128),
    }
    routing = {"norm_topk_prob": True, "router_aux_loss_coef": 0.01}
    sizes = {"vocab_size": 256, "hidden_size": size.width, "num_hidden_layers": size.layers, "use_cache": False}
    config = AutoConfig.for_model("qwen3_moe", **heads, **experts, **routing, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def draw_batches(text: torch.Tensor, steps: int, windows: int, length: int) -> torch.Tensor:
    every_window = text.unfold(0, length, 1)
    return every_window[torch.randint(len(every_window), (steps, windows)).to(text.device)].long()


def train(model: Any, batches: torch.Tensor, rate: float) -> list[float]:
    """Each step's loss, without the routers' balancing term. The optimiser keeps the weights in FP32."""
    weights = list(model.train().parameters())
    masters = [weight.detach().float() for weight in weights]
    optimiser = torch.optim.AdamW(masters, rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, len(batches), pct_start=0.1, cycle_momentum=False)
    losses = []
    for batch in batches:
        result = model(batch, labels=batch, output_router_logits=True)
        for master, grad in zip(masters, torch.autograd.grad(result.loss, weights), strict=True):
            master.grad = grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimiser.step()
        schedule.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.detach().copy_(master)
        losses.append((result.loss - model.config.router_aux_loss_coef * result.aux_loss).detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def score(model: Any, text: torch.Tensor, size: Size) -> float:
    """The mean loss of a text's whole windows."""
    windows = text.unfold(0, size.length, size.length).long()
    total = sum(model.eval()(batch, labels=batch).loss * len(batch) for batch in windows.split(size.windows))
    return float(total) / len(windows)


def compare(base_text: torch.Tensor, text: torch.Tensor, size: Size) -> dict[str, Any]:
    seen, held_out = text.tensor_split([len(text) * 9 // 10])
    with text.device:
        base = build_model(size)
    print(f"{base.num_parameters():,} parameters on {text.device}", flush=True)
    base_losses = train(base, draw_batches(base_text, 2 * size.steps, 2 * size.windows, size.length), BASE_RATE)
    scores, losses = {"the base": score(base, held_out, size)}, {}
    batches = draw_batches(seen, size.steps, size.windows, size.length)
    for name in ("BF16", "FP8"):
        model = copy.deepcopy(base)
        if name == "FP8":
            anygemm.nn.convert(model, trainable=True, skip="lm_head")
        losses[name] = train(model, batches, TUNING_RATE)
        scores[name] = score(model, held_out, size)
    scores["FP8, frozen"] = score(anygemm.nn.convert(model, skip="lm_head"), held_out, size)
    return {"base losses": base_losses, "losses": losses, "held out": scores}


def plot(losses: dict[str, list[float]], path: Path) -> None:
    def smoothed(values: list[float]) -> list[float]:
        return [statistics.fmean(values[max(end - SMOOTHING, 0) : end]) for end in range(1, len(values) + 1)]

    bf16, fp8 = smoothed(losses["BF16"]), smoothed(losses["FP8"])
    with mpl.rc_context(STYLE | {"axes.edgecolor": INK, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 4.8), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        top.plot(bf16, color=LOSS, linewidth=3, label="BF16")
        top.plot(fp8, color=WIN, linewidth=1.3, label="FP8")
        top.set(ylabel="Nats a byte", title=f"Fine-tuning loss, as a mean of {SMOOTHING} steps")
        top.legend(frameon=False)
        bottom.axhline(0, color=INK, linewidth=0.8)
        bottom.plot([100 * (ours / theirs - 1) for ours, theirs in zip(fp8, bf16, strict=True)], color=WIN)
        bottom.set(xlabel="Step", ylabel="FP8 over\nBF16, in %")
        figure.savefig(path, transparent=True)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_text", type=Path, help="a file that the base model learns")
    parser.add_argument("text", type=Path, help="a file to fine-tune on")
    parser.add_argument("folder", type=Path, help="for losses.json and losses.svg")
    parser.add_argument("--size", choices=SIZES, default=device, help="of model and run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    size, texts = SIZES[options.size], []
    try:
        for path in (options.base_text, options.text):
            if len(contents := bytearray(path.read_bytes())) < 10 * size.length:
                parser.error(f"{path} must hold at least {10 * size.length} bytes, and has {len(contents)}")
            texts.append(torch.frombuffer(contents, dtype=torch.uint8).to(device))
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    torch.manual_seed(options.seed)
    results = compare(texts[0], texts[1], size)
    for name, loss in results["held out"].items():
        print(f"Held-out loss of {name}: {loss:.4f}")
    (options.folder / "losses.json").write_text(json.dumps(results))
    plot(results["losses"], options.folder / "losses.svg")


if __name__ == "__main__":
    main()
