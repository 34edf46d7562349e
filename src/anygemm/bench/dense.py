"""The dense FP8 GEMM as a benchmark case."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct, dequantized
from anygemm.bench.case import Case, Trial, Work, output_rotation, race_trials, writing_trial
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import Call, rotation
from anygemm.core.integers import align, ceil_div
from anygemm.runtime.operation import record_plans


@dataclass(frozen=True)
class Dense(Case):
    m: int
    n: int
    k: int

    peers: ClassVar[tuple[str, ...]] = ("deepgemm", "cublaslt", "bf16")

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> Work | None:
        m, n, k = self.m, self.n, self.k
        scales = (m + ceil_div(n, 128)) * ceil_div(k, 128)
        return Work(2 * m * n * k, (m + n) * k + 4 * scales + 2 * m * n)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The data and scales of A, then of B. A's scales are column-major and aligned."""
        generator = torch.Generator(device).manual_seed(0)
        a, b = (torch.randn(rows, self.k, generator=generator, device=device) for rows in (self.m, self.n))
        with anygemm.override(backend="reference"):  # It has nothing to compile.
            return [*anygemm.quantize(a, (1, 128)), *anygemm.quantize(b, (128, 128))]

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.m, self.n, dtype=torch.bfloat16, device=device)

    def call_once(self, library: Library, device: torch.device) -> None:
        with record_plans():  # Allocates the operands and skips quantising them.
            operands = self.operands(device)
        bind(library, operands, self.output(device))()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands = self.operands(device)
        sets = rotation(operands)
        outputs = output_rotation(self.output(device), len(sets))
        expected = functools.cache(lambda: ExpectedProduct(operands[:2], operands[2:]))  # Not before the timing.

        def prepare(library: Library) -> Trial:
            own_sets = rotation(_CONVERSIONS[library.kind](*operands)) if library.kind in _CONVERSIONS else sets
            return writing_trial(
                functools.partial(bind, library), own_sets, outputs, lambda written: expected().worst_error(written)
            )

        return race_trials(libraries, prepare, device)


def bind(library: Library, inputs: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
    """The library's public call, on inputs in its own format."""
    if library.kind == "bf16":
        return functools.partial(torch.mm, inputs[0], inputs[1].T, out=out)
    a, a_scales, b, b_scales = inputs
    if library.kind == "cublaslt":
        return functools.partial(torch._scaled_mm, a, b.T, a_scales, b_scales.T, out_dtype=out.dtype, out=out)
    return functools.partial(library.module.fp8_gemm_nt, (a, a_scales), (b, b_scales), out, compiled_dims="nk")


def _for_cublaslt(*operands: torch.Tensor) -> list[torch.Tensor]:
    """It reads A's scales column-major with no padding, and B's in rows padded to four."""
    a, a_scales, b, b_scales = operands
    if len(a) % 4:
        raise ValueError("its block scaling needs M to be a multiple of 4")
    unpadded = a_scales.new_empty_strided(a_scales.shape, (1, len(a))).copy_(a_scales)
    padded = b_scales.new_empty_strided(b_scales.shape, (align(b_scales.shape[1], 4), 1)).copy_(b_scales)
    return [a, unpadded, b, padded]


def _for_bf16(*operands: torch.Tensor) -> list[torch.Tensor]:
    return [dequantized(operands[:2]).bfloat16(), dequantized(operands[2:]).bfloat16()]


_CONVERSIONS = {"cublaslt": _for_cublaslt, "bf16": _for_bf16}
