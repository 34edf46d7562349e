"""The prenorm GEMM of hyper-connections as a benchmark case."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from anygemm.bench.accuracy import sample, worst_of
from anygemm.bench.case import Case, Work
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_bf16
from anygemm.bench.timing import Call
from anygemm.bench.writing import WritingCase
from anygemm.core.integers import ceil_div
from anygemm.runtime.backends import describe_device

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Prenorm(WritingCase):
    peers: ClassVar[tuple[str, ...]] = ("deepgemm",)

    m: int
    n: int
    k: int

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, 2 * m * k + 4 * n * k + 4 * m * (n + 1))

    def splits(self, device: torch.device) -> int:
        """As the engines choose: enough for tiles of 64 rows to fill the GPU, with 256 of K or more in each."""
        return max(min(describe_device(device).sms // ceil_div(self.m, 64), self.k // 256), 1)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return [
            random_bf16((self.m, self.k), generator),
            torch.randn(self.n, self.k, generator=generator, device=device),
        ]

    def output(self, device: torch.device) -> torch.Tensor:
        """The memory of both results."""
        return torch.empty(self.splits(device) * self.m * (self.n + 1), device=device)

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        d, sqr_sum = _results(out, self.m, self.n)
        return functools.partial(library.module.tf32_hc_prenorm_gemm, *operands, d, sqr_sum, len(d))

    def expected(self, operands: Sequence[torch.Tensor]) -> "ExpectedPrenorm":
        return ExpectedPrenorm(*operands)


class ExpectedPrenorm:
    """Some rows in FP64. A product is allowed five times the noise of weights rounded to TF32."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self.shape, self.rows = (len(a), len(b)), sample(len(a), _CHECKED_ROWS)
        values, weights = a[self.rows].double(), b.double().T
        self.product, self.squares = values @ weights, values.square().sum(1)
        self.allowed = 1e-3 * (values.square() @ weights.square()).sqrt()

    def worst_error(self, outputs: Sequence[torch.Tensor]) -> float:
        if any(out.isnan().any() for out in outputs):
            return math.inf
        errors = []
        for d, sqr_sum in (_results(out, *self.shape) for out in outputs):
            errors.append((d.sum(0)[self.rows] - self.product).abs() / self.allowed)
            errors.append((sqr_sum.sum(0)[self.rows] - self.squares).abs() / (1e-4 * self.squares))
        return worst_of(errors)


def _results(out: torch.Tensor, m: int, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = len(out) // (n + 1)
    return out[:-rows].view(-1, m, n), out[-rows:].view(-1, m)


CASES: list[Case] = [Prenorm(m, 24, k) for m in (1, 32, 512, 4096, 16384) for k in (16384, 28672)]
