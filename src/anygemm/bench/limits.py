"""The hardware limit: the rates that cuBLAS and plain memory traffic reach on this card."""

import functools
from collections.abc import Sequence

import torch

from anygemm.bench.report import Limits
from anygemm.bench.timing import MIN_CALLS, Call, time_calls
from anygemm.core.dtypes import FP8

_M, _N, _K = 4096, 8192, 8192
_TRAFFIC_BYTES = 1 << 30


def measure_limits(device: torch.device) -> Limits:
    a, b = (torch.randn(rows, _K, dtype=torch.bfloat16, device=device) for rows in (_M, _N))
    out = a.new_empty(_M, _N)
    bf16_rate, bytes_a_second = (
        _best_rate([functools.partial(torch.mm, a, b.T, out=out)], device),
        _bytes_a_second(device),
    )
    try:
        one = torch.ones((), device=device)
        product = functools.partial(torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=out.dtype, out=out)
        modes = [functools.partial(product, use_fast_accum=fast) for fast in (False, True)]
        return Limits("FP8", _best_rate(modes, device), bytes_a_second, bf16_rate)
    except (RuntimeError, ValueError):  # This GPU has no FP8 products.
        return Limits("BF16", bf16_rate, bytes_a_second)


def _best_rate(products: Sequence[Call], device: torch.device) -> float:
    times = time_calls({index: [product] * MIN_CALLS for index, product in enumerate(products)}, device)
    return 2 * _M * _N * _K / min(times.values()) * 1e6


def _bytes_a_second(device: torch.device) -> float:
    """The memory bandwidth: the higher of a read's and a copy's."""
    memory = torch.rand(_TRAFFIC_BYTES // 4, device=device)
    source, destination = memory.chunk(2)
    copy = functools.partial(destination.copy_, source)
    times = time_calls({"read": [memory.sum] * MIN_CALLS, "copy": [copy] * MIN_CALLS}, device)
    return _TRAFFIC_BYTES / min(times.values()) * 1e6
