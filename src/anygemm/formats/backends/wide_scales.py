"""Quantisation with a scale that depends on a whole row or matrix. Weights get it once, so it is plain PyTorch."""

import torch
from torch.nn.functional import pad

from anygemm.core.dtypes import FP4_PAIRS, FP8
from anygemm.formats import e2m1, nvfp4
from anygemm.formats.backends.reference import chunks, divide_exactly, round_up_to_power_of_two
from anygemm.formats.records import FP4_MAX, FP8_MAX, FP8_SMALLEST, NVFP4_BLOCK
from anygemm.formats.scheme import Scheme


def quantize_fp8(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> None:
    """With a scale for each row or matrix. All tensors are [batch, rows, columns]."""
    largest = _row_maxima(x)
    largest = largest if scheme.block[0] == 1 else largest.amax(1, keepdim=True)
    factors = divide_exactly(largest.clamp(min=scheme.floor), FP8_MAX)
    factors = round_up_to_power_of_two(factors) if scheme.power_of_two else factors
    scales.copy_(factors)
    by_row = factors.reciprocal().expand(*x.shape[:2], 1)
    for batch, first, last in chunks(x.shape, 1):
        rows = batch, slice(first, last)
        data[rows] = (x[rows].float() * by_row[rows]).clamp(-FP8_MAX, FP8_MAX)


def quantize_nvfp4(x: torch.Tensor, data: torch.Tensor, words: torch.Tensor, scheme: Scheme) -> None:
    """A matrix's global scale lets its largest block take the largest E4M3 scale."""
    largest = _row_maxima(x, is_finite=True).amax(1, keepdim=True)
    factors = divide_exactly(largest.clamp(min=scheme.floor), FP4_MAX * FP8_MAX)
    by_row = (round_up_to_power_of_two(factors) if scheme.power_of_two else factors).expand(*x.shape[:2], 1)
    for batch, first, last in chunks(x.shape, 1):
        rows = batch, slice(first, last)
        blocks = pad(x[rows].float(), (0, -x.shape[2] % NVFP4_BLOCK)).unflatten(2, (-1, NVFP4_BLOCK))
        maxima = blocks.abs().amax(3)
        wanted = (divide_exactly(maxima, FP4_MAX) / by_row[rows]).clamp(FP8_SMALLEST, FP8_MAX)
        scales = torch.where(maxima.isfinite(), wanted, torch.nan).to(FP8)
        values = blocks / (scales.float() * by_row[rows])[..., None]
        data.view(FP4_PAIRS)[rows] = e2m1.encode(values.flatten(2)[..., : x.shape[2]])
        words.view(torch.int32)[rows] = nvfp4.join_scales(scales.view(torch.uint8), by_row[rows]).view(torch.int32)


def _row_maxima(x: torch.Tensor, is_finite: bool = False) -> torch.Tensor:
    largest = x.new_empty((*x.shape[:2], 1), dtype=torch.float32)
    for batch, first, last in chunks(x.shape, 1):
        sizes = x[batch, first:last].abs()
        largest[batch, first:last] = (sizes.nan_to_num(0, 0) if is_finite else sizes).amax(2, keepdim=True)
    return largest
