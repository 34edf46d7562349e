"""Quantisation as a benchmark case. It has no peer, and memory bandwidth bounds it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import anygemm
from anygemm.bench.accuracy import same_bits
from anygemm.bench.case import Case, Trial, Work, allocating_trial, race_trials
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import rotation
from anygemm.core.integers import ceil_div


@dataclass(frozen=True)
class Quantization(Case):
    rows: int
    columns: int
    block: tuple[int, int]

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.columns} in {self.block[0]}x{self.block[1]}"

    @property
    def work(self) -> Work:
        scales = ceil_div(self.rows, self.block[0]) * ceil_div(self.columns, self.block[1])
        return Work(0, 3 * self.rows * self.columns + 4 * scales)

    def call_once(self, library: Library, device: torch.device) -> None:
        anygemm.quantize(torch.empty(self.rows, self.columns, dtype=torch.bfloat16, device=device), self.block)

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        generator = torch.Generator(device).manual_seed(0)
        x = torch.randn(self.rows, self.columns, generator=generator, dtype=torch.bfloat16, device=device)
        sets = rotation([x])
        with anygemm.override(backend="reference"):
            expected = anygemm.quantize(x, self.block)

        def prepare(library: Library) -> Trial:
            quantize = functools.partial(anygemm.quantize, block=self.block)
            return allocating_trial(quantize, sets, lambda pair: 0 if same_bits(pair, expected) else math.inf)

        return race_trials(libraries, prepare, device)
