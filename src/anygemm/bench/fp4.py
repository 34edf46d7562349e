"""Our masked product with MXFP4 weights, against a peer's with FP8 weights of the same shape."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anygemm.bench.case import Trial, Work, output_rotation, race_trials, writing_trial
from anygemm.bench.grouped import Grouped, row_bytes
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_activations, random_fp4_weights
from anygemm.bench.report import Result
from anygemm.bench.timing import Call, rotation
from anygemm.core.integers import ceil_div
from anygemm.formats.records import MX_BLOCK


@dataclass(frozen=True)
class MaskedFp4(Grouped):
    @property
    def work(self) -> Work:
        counts, n, k = self.layout.counts, self.n, self.k
        weights = sum(map(bool, counts)) * n * (k // 2 + ceil_div(k, MX_BLOCK))
        return Work(2 * sum(counts) * n * k, sum(counts) * (row_bytes(k) + 2 * n) + weights)

    def operands_of(self, library: Library, device: torch.device) -> list[torch.Tensor]:
        if not library.is_ours:
            return self.operands(device)
        generator, layout = torch.Generator(device).manual_seed(0), self.layout
        a = random_activations((*layout.shape, self.k), generator)
        return [*a, *random_fp4_weights(self.experts, self.n, self.k, generator), layout.tensor(device)]

    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        if not library.is_ours:
            return super().bind(library, operands, out)
        a, a_scales, b, b_scales, counts = operands
        arguments = (a, a_scales), (b, b_scales), out, counts, self.mean_rows
        product = library.module.m_grouped_fp8_fp4_gemm_nt_masked
        return functools.partial(product, *arguments, recipe_a=(1, 128), recipe_b=(1, MX_BLOCK))

    def call_once(self, library: Library, device: torch.device) -> None:
        self.bind(library, self.operands_of(library, device), self.output(device))()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        def prepare(library: Library) -> Trial:
            operands = self.operands_of(library, device)
            sets = rotation(operands)
            outputs = output_rotation(self.output(device), len(sets))
            bind = functools.partial(self.bind, library)
            return writing_trial(bind, sets, outputs, lambda written: self.expected(operands).worst_error(written))

        return race_trials(libraries, prepare, device)
