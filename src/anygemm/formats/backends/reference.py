"""Quantisation in plain PyTorch. The kernels give the same bits."""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from anygemm.core.dtypes import FP4, FP4_PAIRS, PACKED_UE8M0, UE8M0
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.formats import e2m1
from anygemm.formats.narrow_floats import to_bits
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.runtime.plan import Plan

_CHUNK_ELEMENTS = 1 << 21  # Bounds the FP32 temporaries.


def plan_quantize(plan: Plan, x: View, data: View, scales: View, scheme: Scheme) -> None:
    plan.compute("quantise in PyTorch", quantize, x, data, scales, scheme)


def plan_dequantize(plan: Plan, operand: Operand, out: View) -> None:
    plan.compute("dequantise in PyTorch", dequantize, operand.data, operand.scales, out, operand.block)


def plan_widen_scales(plan: Plan, summary: str, scales: View, out: View) -> None:
    plan.compute(summary, widen_scales, scales, out)


def plan_copy(plan: Plan, summary: str, source: View, out: View) -> None:
    plan.compute(summary, _copy_padded, source, out)


def quantize(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> None:
    """All tensors are [batch, rows, columns]."""
    block_rows = scheme.block[0]
    for batch, first, last in chunks(x.shape, block_rows):
        rows, scale_rows = slice(first, last), slice(first // block_rows, last // block_rows)
        values, chunk_scales = _quantize_matrices(x[batch, rows].float(), scheme)
        if scheme.dtype == FP4:
            data.view(FP4_PAIRS)[batch, rows] = e2m1.encode(values)
        else:
            data[batch, rows] = values
        if scheme.scale_dtype == torch.float32:
            scales[batch, scale_rows] = chunk_scales
        else:
            exponents = (chunk_scales.view(torch.int32) >> 23).to(torch.uint8)
            padded = pad(exponents, (0, -exponents.shape[-1] % scheme.format.scales_per_item))
            scales[batch, scale_rows] = padded.flatten().view(scheme.scale_dtype).view(*padded.shape[:2], -1)


def dequantize(data: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, block: Sequence[int]) -> None:
    """All tensors are [batch, rows, columns], and the scales are FP32."""
    batches, rows, columns = (torch.arange(n, device=data.device) // b for n, b in zip(out.shape, block, strict=True))
    for batch, first, last in chunks(out.shape, 1):
        chunk_scales = scales[batches[batch, None], rows[first:last]][..., columns]
        out[batch, first:last] = decode(data[batch, first:last]).float() * chunk_scales


def decode(data: torch.Tensor) -> torch.Tensor:
    """FP8 or FP4 in FP16, which holds every value and converts onwards faster."""
    return e2m1.decode(data) if data.dtype == FP4_PAIRS else data.to(torch.float16)


def decode_scales(scales: torch.Tensor) -> torch.Tensor:
    """In FP32, with four for each packed word."""
    return (word_bytes(scales).view(UE8M0) if scales.dtype == PACKED_UE8M0 else scales).float()


def word_bytes(words: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], dim=-1)
    return codes.flatten(-2).to(torch.uint8)


def widen_scales(scales: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(decode_scales(scales)[..., : out.shape[-1]])


def repeat_scales(scales: torch.Tensor, lengths: Sequence[int], block: Sequence[int]) -> torch.Tensor:
    """One scale for each position along the first axes."""
    for axis, (length, size) in enumerate(zip(lengths, block, strict=True)):
        scales = scales.index_select(axis, torch.arange(length, device=scales.device) // size)
    return scales


def divide_exactly(x: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, torch divides by a number inexactly."""
    return x / torch.full_like(x, divisor)


def round_up_to_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    """For positive FP32. NaN becomes infinity, whose exponent is UE8M0's NaN."""
    bits = (scales.view(torch.int32) & 0x7FFFFFFF).clamp(max=0x7F800000)
    return ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def _copy_padded(source: torch.Tensor, out: torch.Tensor) -> None:
    to_bits(out).copy_(pad(to_bits(source), (0, out.shape[-1] - source.shape[-1])))


def chunks(shape: Sequence[int], row_multiple: int) -> list[tuple[slice, int, int]]:
    batches, rows, columns = shape
    height = ceil_div(ceil_div(_CHUNK_ELEMENTS, columns), row_multiple) * row_multiple
    depth = max(height // rows, 1)
    return [
        (slice(batch, batch + depth), row, row + height)
        for batch in range(0, batches, depth)
        for row in range(0, rows, height)
    ]


def _quantize_matrices(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    (_, rows, columns), (block_rows, block_columns) = x.shape, scheme.block
    padded = pad(x, (0, -columns % block_columns, 0, -rows % block_rows))
    blocks = padded.unflatten(2, (-1, block_columns)).unflatten(1, (-1, block_rows))
    largest = blocks.abs().amax(dim=(2, 4), keepdim=True).clamp(min=scheme.floor)
    limit = scheme.format.largest
    scales = divide_exactly(largest, limit)
    if scheme.power_of_two:
        scales = round_up_to_power_of_two(scales)
    values = (blocks * scales.reciprocal()).clamp(-limit, limit).reshape(padded.shape)
    return values[:, :rows, :columns], scales[:, :, 0, :, 0]
