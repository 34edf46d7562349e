"""Per-element checks that run on the tensors' own device."""

import math
from collections.abc import Iterable, Sequence

import torch

import anygemm


def dequantized(pair: Sequence[torch.Tensor]) -> torch.Tensor:
    """In plain PyTorch, so that no kernel vouches for itself."""
    with anygemm.override(backend="reference"):
        return anygemm.dequantize((pair[0], pair[1]))


def same_bits(tensors: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return all(torch.equal(as_integers(x), as_integers(y)) for x, y in zip(tensors, expected, strict=True))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


class ExpectedProduct:
    """`a @ b.T` of two quantised pairs in FP32, and how far each element of a result may be from it."""

    def __init__(self, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
        left, right = dequantized(a), dequantized(b)
        self.exact = left @ right.T
        self.allowed = (left.square_() @ right.square_().T).sqrt_().mul_(0.005).add_(self.exact.abs(), alpha=1 / 128)
        self.allowed.clamp_(min=torch.finfo(torch.float32).tiny)

    def worst_error(self, outputs: Iterable[torch.Tensor]) -> float:
        """As a multiple of the element's allowance: up to 1 is right, and NaN counts as infinite."""
        worst = torch.stack([(out - self.exact).abs_().div_(self.allowed).max() for out in outputs]).max().item()
        return math.inf if math.isnan(worst) else worst
