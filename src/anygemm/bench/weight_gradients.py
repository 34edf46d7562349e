"""The products that add to an FP32 gradient, as benchmark cases: of one weight, and of each expert's."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.case import Work
from anygemm.bench.grouped import row_bytes
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_activations, random_bf16, varied_counts
from anygemm.bench.timing import Call
from anygemm.bench.writing import WritingCase
from anygemm.core.integers import align

_BLOCK = 128
_RECIPE = (1, 1, _BLOCK)


@dataclass(frozen=True)
class WeightGradient(WritingCase):
    """Both operands have a scale for each 1x128 block."""

    m: int
    n: int
    k: int

    peers = ("deepgemm",)
    accumulates = True

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, (m + n) * row_bytes(k) + 8 * m * n)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        return [part for rows in (self.m, self.n) for part in random_activations((rows, self.k), generator)]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.m, self.n, device=device)

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        a, b = tuple(operands[:2]), tuple(operands[2:])
        return functools.partial(library.module.fp8_gemm_nt, a, b, out, out, recipe=_RECIPE, compiled_dims="nk")

    def expected(self, operands: Sequence[torch.Tensor]) -> ExpectedProduct:
        return ExpectedProduct(operands[:2], operands[2:])


class _ExpectedByGroup(NamedTuple):
    factors: Sequence[tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]]

    def worst_error(self, outputs: Sequence[torch.Tensor]) -> float:
        """One group at a time, as the products are large."""
        groups = enumerate(self.factors)
        return max(ExpectedProduct(*factors).worst_error(out[group] for out in outputs) for group, factors in groups)


@dataclass(frozen=True)
class KGrouped(WritingCase):
    """In the one layout of each type that DeepGEMM has on Hopper: flat with K last in FP8, K first in BF16."""

    groups: int
    m: int
    n: int
    mean_k: int
    is_bf16: bool = False

    peers = ("deepgemm",)
    accumulates = True

    @property
    def label(self) -> str:
        return f"{self.groups}x{self.m}x{self.n}x{self.mean_k}"

    @property
    def sizes(self) -> list[int]:
        return [align(size, _BLOCK) for size in varied_counts(self.groups, self.mean_k)]

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, sum(self.sizes)
        operand_bytes = (m + n) * (2 * k if self.is_bf16 else row_bytes(k))
        return Work(2 * m * n * k, operand_bytes + 8 * self.groups * m * n, self.is_bf16)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """A, then B, each with its scales if it has any, then the sizes."""
        generator, k = torch.Generator(device).manual_seed(0), sum(self.sizes)
        layout = torch.tensor(self.sizes, dtype=torch.int32, device=device)
        if self.is_bf16:
            return [*(random_bf16((k, rows), generator) for rows in (self.m, self.n)), layout]
        (a, a_scales), (b, b_scales) = (random_activations((rows, k), generator) for rows in (self.m, self.n))
        return [a.flatten(), a_scales, b.flatten(), b_scales, layout]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.groups, self.m, self.n, device=device)

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        rest = out, self.sizes, operands[-1], out
        if self.is_bf16:
            return functools.partial(library.module.k_grouped_bf16_gemm_tn_contiguous, *operands[:2], *rest)
        a, b = tuple(operands[:2]), tuple(operands[2:4])
        return functools.partial(library.module.k_grouped_fp8_gemm_nt_contiguous, a, b, *rest)

    def expected(self, operands: Sequence[torch.Tensor]) -> _ExpectedByGroup:
        def cut(side: int, start: int, end: int) -> list[torch.Tensor]:
            if self.is_bf16:
                return [operands[side][start:end].T]
            data, scales = operands[2 * side : 2 * side + 2]
            rows = len(scales)
            return [data[start * rows : end * rows].view(rows, -1), scales[:, start // _BLOCK : end // _BLOCK]]

        runs = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return _ExpectedByGroup([(cut(0, *run), cut(1, *run)) for run in runs])
