"""The BF16 GEMMs as benchmark cases: dense, and with grouped rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.case import Work
from anygemm.bench.grouped import Grouped
from anygemm.bench.layouts import ExpectedGroups
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_bf16
from anygemm.bench.timing import Call
from anygemm.bench.writing import WritingCase


@dataclass(frozen=True)
class DenseBf16(WritingCase):
    m: int
    n: int
    k: int

    peers = ("deepgemm", "bf16")

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, 2 * ((m + n) * k + m * n), is_bf16=True)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return [random_bf16((rows, self.k), generator) for rows in (self.m, self.n)]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.m, self.n, dtype=torch.bfloat16, device=device)

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        a, b = operands
        if library.kind == "bf16":
            return functools.partial(torch.mm, a, b.T, out=out)
        return functools.partial(library.module.bf16_gemm_nt, a, b, out, compiled_dims="nk")

    def expected(self, operands: Sequence[torch.Tensor]) -> ExpectedProduct:
        return ExpectedProduct(operands[:1], operands[1:])


@dataclass(frozen=True)
class GroupedBf16(Grouped):
    @property
    def work(self) -> Work:
        counts, n, k = self.layout.counts, self.n, self.k
        rows, busy_experts = sum(counts), sum(map(bool, counts))
        return Work(2 * rows * n * k, 2 * (rows * (k + n) + busy_experts * n * k), is_bf16=True)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        generator, layout = torch.Generator(device).manual_seed(0), self.layout
        shapes = (*layout.shape, self.k), (self.experts, self.n, self.k)
        return [*(random_bf16(shape, generator) for shape in shapes), layout.tensor(device)]

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        a, b, layout = operands
        if self.kind == "counts":
            return functools.partial(library.module.m_grouped_bf16_gemm_nt_masked, a, b, out, layout, self.mean_rows)
        return functools.partial(library.module.m_grouped_bf16_gemm_nt_contiguous, a, b, out, layout, **self.psum)

    def expected(self, operands: Sequence[torch.Tensor]) -> ExpectedGroups:
        return ExpectedGroups(self.layout, operands[:1], operands[1:2])
