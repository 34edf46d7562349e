"""Per-element checks that run on the tensors' own device."""

import math
from collections.abc import Iterable, Sequence

import torch

import anygemm


def dequantized(pair: Sequence[torch.Tensor]) -> torch.Tensor:
    """Dequantise in plain PyTorch, so that no kernel is checked against itself."""
    with anygemm.override(backend="reference"):
        return anygemm.dequantize((pair[0], pair[1]))


def same_bits(tensors: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(as_integers(x), as_integers(y)) for x, y in zip(tensors, expected, strict=True))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def worst_of(errors: Iterable[torch.Tensor]) -> float:
    """The largest element. NaN counts as infinite."""
    worst = torch.stack([error.max() for error in errors]).max().item()
    return math.inf if math.isnan(worst) else worst


def sample(count: int, at_most: int) -> list[int]:
    """Positions spread evenly from the first to the last."""
    return sorted({index * (count - 1) // (at_most - 1) for index in range(at_most)}) if count else []


def take_rows(tensors: Iterable[torch.Tensor], rows: torch.Tensor) -> list[torch.Tensor]:
    """Index each tensor by `rows`, with all its leading axes flattened into one."""
    return [as_integers(tensor).flatten(0, -2)[rows].view(tensor.dtype) for tensor in tensors]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class ExpectedProduct:
    """`a @ b.T` in FP32, and how far each element of a result may be from it. Each is a pair, or BF16 data alone."""

    def __init__(self, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
        left, right = (dequantized(x) if len(x) == 2 else x[0].float() for x in (a, b))
        self.exact = left @ right.T
        self.allowed = (left.square_() @ right.square_().T).sqrt_().mul_(0.005).add_(self.exact.abs(), alpha=1 / 128)
        self.allowed.clamp_(min=torch.finfo(torch.float32).tiny)

    def worst_error(self, outputs: Iterable[torch.Tensor]) -> float:
        """The largest error, as a multiple of its element's tolerance: up to 1 is right."""
        return worst_of((out - self.exact).abs_().div_(self.allowed) for out in outputs)


class ExpectedLayer:
    """A MoE layer with plain SwiGLU in FP32, for a few tokens. `experts` holds local ids, or -1.

    The activation is left unquantised: any change in a gate's last bits moves some of its FP8 roundings, so the
    allowance is set by the noise of that rounding, which is about 2.7% of each term.
    """

    def __init__(
        self,
        x: torch.Tensor,
        w13: Sequence[torch.Tensor],
        w2: Sequence[torch.Tensor],
        experts: torch.Tensor,
        weights: torch.Tensor,
    ) -> None:
        with anygemm.override(backend="reference"):
            tokens = dequantized(anygemm.quantize(x))
        self.exact, squares = torch.zeros_like(tokens), torch.zeros_like(tokens)
        for expert in sorted(set(experts.flatten().tolist()) - {-1}):
            share = (weights * (experts == expert)).sum(1, keepdim=True)
            hidden = swiglu(tokens @ dequantized([part[expert] for part in w13]).T) * share
            down = dequantized([part[expert] for part in w2])
            self.exact += hidden @ down.T
            squares += hidden.square_() @ down.square_().T
        self.spread = squares.sqrt_().clamp_(min=1e-30)

    def worst_error(self, outputs: Iterable[torch.Tensor]) -> float:
        """An element may be off by 20% of the 2-norm of its terms, and a token by 5% in the root mean square."""
        errors = [(out - self.exact).abs_().div_(self.spread) for out in outputs]
        return worst_of(part for error in errors for part in (error / 0.2, error.square().mean(1).sqrt() / 0.05))


class ExpectedLogits:
    """One query's logits in FP32, with the allowance of a product that runs over all its heads."""

    def __init__(self, q: torch.Tensor, weights: torch.Tensor, data: torch.Tensor, scales: torch.Tensor) -> None:
        heads, keys = q.float(), data.float()
        self.exact = (keys @ heads.T).relu_() @ weights * scales
        spread = (keys.square_() @ (weights.square() @ heads.square_())).sqrt_() * scales
        self.allowed = (0.005 * spread + self.exact.abs() / 128).clamp_(min=torch.finfo(torch.float32).tiny)

    def errors(self, row: torch.Tensor) -> torch.Tensor:
        return (row[: len(self.exact)] - self.exact).abs_().div_(self.allowed)

    def selection_error(self, indices: torch.Tensor, k: int) -> torch.Tensor:
        """How far the best key left out is above the worst one chosen. Indices that name no key are padding."""
        length = len(self.exact)
        chosen = torch.zeros(length + 1, dtype=torch.bool, device=indices.device)
        chosen = chosen.index_fill_(0, indices.where(indices >= 0, length).clamp(max=length).long(), True)[:length]
        worst, weakest = self.exact.where(chosen, math.inf).min(0)
        best, strongest = self.exact.where(~chosen, -math.inf).max(0)
        error = (best - worst) / self.allowed[torch.stack([weakest, strongest])].sum()
        return error.clamp(min=0).where(chosen.sum() == min(k, length), math.inf)
