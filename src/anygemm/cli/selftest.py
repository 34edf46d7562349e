"""A quick test of each operation on one device, against plain PyTorch on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct, same_bits

_ROWS, _COLUMNS, _DEPTH = 520, 328, 640  # Partial tiles both ways, and several scale blocks.
_FEW_ROWS = 3


class Check(NamedTuple):
    name: str
    operation: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_right: Callable[[Any], bool]


def checks(device: torch.device) -> list[Check]:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, _DEPTH, generator=generator).bfloat16() for rows in (_ROWS, _COLUMNS))
    with anygemm.override(backend="reference"):
        many, few, b = anygemm.quantize(x), anygemm.quantize(x[:_FEW_ROWS]), anygemm.quantize(weight, (128, 128))
    values = many.data.float() * many.scales.repeat_interleave(128, dim=1)

    def moved(pair: anygemm.Quantized) -> tuple[torch.Tensor, ...]:
        return tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t) for t in pair)

    def product(a: anygemm.Quantized) -> Check:
        expected = ExpectedProduct(a, b)
        name = f"linear, {len(a.data)} rows"
        return Check(name, anygemm.linear, (moved(a), moved(b)), lambda y: expected.worst_error([y.cpu()]) <= 1)

    return [
        Check("quantize", anygemm.quantize, (x.to(device),), lambda pair: same_bits([t.cpu() for t in pair], many)),
        Check("dequantize", anygemm.dequantize, (moved(many),), lambda y: torch.equal(y.cpu(), values)),
        product(few),
        product(many),
    ]
