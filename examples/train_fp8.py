"""Train a small language model with a dense and an expert layer, in BF16 and then in FP8, and compare the losses.

The model predicts each character from the few before it. Both runs start from the same weights and see the same
batches. The default text is from Isaac Newton's Opticks (1730), in the public domain.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy, gelu, rms_norm

import anygemm

TEXT = Path(__file__).with_name("opticks.txt")
CONTEXT, VOCABULARY = 4, 256
EXPERTS, TOP_K = 4, 2
ALIGNMENT = 128  # Each expert's rows start on a multiple of it.
LEARNING_RATE = 3e-3


class Size(NamedTuple):
    width: int
    batch: int
    steps: int


SIZES = {"cpu": Size(width=128, batch=256, steps=400), "cuda": Size(width=256, batch=1024, steps=300)}


def bf16_grouped_linear(x: torch.Tensor, weight: torch.Tensor, *, ends: torch.Tensor) -> torch.Tensor:
    """The baseline: multiply each block of rows by its expert's weight."""
    firsts = torch.arange(0, len(x), ALIGNMENT, device=x.device)
    experts = torch.searchsorted(ends, firsts, right=True).clamp(max=len(weight) - 1)
    return torch.bmm(x.unflatten(0, (-1, ALIGNMENT)), weight[experts].mT).flatten(0, 1)


class Experts(torch.nn.Module):
    def __init__(self, width: int, grouped_linear: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.grouped_linear = grouped_linear
        self.router = torch.nn.Linear(width, EXPERTS, bias=False)
        self.up, self.down = (torch.nn.Parameter(torch.randn(EXPERTS, width, width) / width**0.5) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.router(x).float().softmax(-1).topk(TOP_K)
        # `permute` has no gradient, so it gives only the layout, and torch moves the tokens.
        layout = anygemm.permute(x.detach(), ids, EXPERTS, alignment=ALIGNMENT)
        slots = layout.slot_rows.long()
        rows = x.new_zeros(len(layout.row_experts), x.shape[1]).index_put((slots,), x[:, None])
        rows = gelu(self.grouped_linear(rows, self.up, ends=layout.ends))
        rows = self.grouped_linear(rows, self.down, ends=layout.ends)
        return (rows[slots] * weights[..., None]).sum(1)


class Model(torch.nn.Module):
    """With no residual path, all that the head and the embedding learn passes through both layers."""

    def __init__(self, width: int, grouped_linear: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, width // CONTEXT)
        self.dense = torch.nn.Linear(width, width)
        self.experts = Experts(width, grouped_linear)
        self.head = torch.nn.Linear(width, VOCABULARY)

    def forward(self, contexts: torch.Tensor) -> torch.Tensor:
        x = gelu(self.dense(self.embedding(contexts).flatten(1)))
        x = self.experts(rms_norm(x, x.shape[1:]))
        return self.head(rms_norm(x, x.shape[1:]))


def build_model(width: int, fp8: bool) -> Model:
    if not fp8:
        return Model(width, bf16_grouped_linear)
    return anygemm.nn.convert(Model(width, anygemm.nn.grouped_linear), trainable=True, skip=["router", "head"])


def train(text: torch.Tensor, size: Size, fp8: bool, seed: int) -> list[float]:
    """Each step's loss. Weights and optimiser are FP32 in both runs."""
    torch.manual_seed(seed)
    model, windows = build_model(size.width, fp8).to(text.device), text.unfold(0, CONTEXT + 1, 1)
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, size.steps)
    losses = []
    for batch in torch.randint(len(windows), (size.steps, size.batch)).to(text.device):
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = cross_entropy(model(windows[batch, :-1]).float(), windows[batch, -1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def final_loss(losses: list[float]) -> float:
    """The mean over the last tenth of the steps."""
    return statistics.fmean(losses[len(losses) * 9 // 10 :])


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=TEXT, help="a file to learn")
    parser.add_argument("--size", choices=SIZES, default=device, help="of model and run (default: %(default)s)")
    parser.add_argument("--steps", type=int, help="instead of the size's own")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    size = SIZES[options.size] if options.steps is None else SIZES[options.size]._replace(steps=options.steps)
    try:
        text = torch.tensor(list(options.text.read_bytes()), device=device)
    except OSError as error:
        parser.error(str(error))
    if len(text) <= CONTEXT:
        parser.error(f"{options.text} must hold more than {CONTEXT} bytes, and has {len(text)}")
    if size.steps < 1:
        parser.error(f"--steps must be at least 1, and is {size.steps}")

    print(f"{size.steps} steps of {size.batch} tokens at width {size.width} on {device}", flush=True)
    final = {}
    for name in ("BF16", "FP8"):
        losses = train(text, size, name == "FP8", options.seed)
        final[name] = final_loss(losses)
        print(f"{name + ' loss:':10} {losses[0]:.4f} at first, {final[name]:.4f} in the end", flush=True)
    print(f"FP8 against BF16: {final['FP8'] / final['BF16'] - 1:+.2%}")


if __name__ == "__main__":
    main()
