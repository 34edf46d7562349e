"""One grouped GEMM as a benchmark case, in any of the three layouts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anygemm.bench.case import Work
from anygemm.bench.layouts import ExpectedGroups, Layout
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_activations, random_weights, varied_counts
from anygemm.bench.timing import Call
from anygemm.bench.writing import WritingCase
from anygemm.core.integers import ceil_div
from anygemm.gemm.problem import LayoutKind


@dataclass(frozen=True)
class Grouped(WritingCase):
    kind: LayoutKind
    experts: int
    mean_rows: int
    n: int
    k: int

    peers = ("deepgemm",)

    @property
    def label(self) -> str:
        return f"{self.experts}x{self.mean_rows}x{self.n}x{self.k}"

    @property
    def layout(self) -> Layout:
        return Layout(self.kind, varied_counts(self.experts, self.mean_rows), self.mean_rows)

    @property
    def psum(self) -> dict[str, int]:
        """The options that tell a contiguous call its layout."""
        return {"use_psum_layout": True, "expected_m_for_psum_layout": self.mean_rows} if self.kind == "ends" else {}

    @property
    def work(self) -> Work:
        counts, n, k = self.layout.counts, self.n, self.k
        rows = sum(counts)
        return Work(2 * rows * n * k, rows * (row_bytes(k) + 2 * n) + weight_bytes(counts, n, k))

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The data and scales of A, then of B, then the layout."""
        generator, layout = torch.Generator(device).manual_seed(0), self.layout
        a = random_activations((*layout.shape, self.k), generator)
        return [*a, *random_weights(self.experts, self.n, self.k, generator), layout.tensor(device)]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.empty(*self.layout.shape, self.n, dtype=torch.bfloat16, device=device)

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        a, a_scales, b, b_scales, layout = operands
        arguments = (a, a_scales), (b, b_scales), out, layout
        if self.kind == "counts":
            return functools.partial(library.module.m_grouped_fp8_fp4_gemm_nt_masked, *arguments, self.mean_rows)
        return functools.partial(library.module.m_grouped_fp8_gemm_nt_contiguous, *arguments, **self.psum)

    def expected(self, operands: Sequence[torch.Tensor]) -> ExpectedGroups:
        return ExpectedGroups(self.layout, operands[:2], operands[2:4])


def row_bytes(k: int) -> int:
    """Bytes of one FP8 row with its scales."""
    return k + 4 * ceil_div(k, 128)


def weight_bytes(counts: Sequence[int], n: int, k: int) -> int:
    """Bytes of the weights and scales of those experts that have rows."""
    return sum(map(bool, counts)) * (n * k + 4 * ceil_div(n, 128) * ceil_div(k, 128))
