"""The hardware limit: the rates that cuBLAS and plain memory traffic reach on this card."""

import functools

import torch

from anygemm.bench.report import Limits
from anygemm.bench.timing import MIN_CALLS, time_calls
from anygemm.core.formats import FP8

_M, _N, _K = 4096, 8192, 8192
_TRAFFIC_BYTES = 1 << 30


def measure_limits(device: torch.device) -> Limits:
    precision, microseconds = _time_product(device)
    return Limits(precision, 2 * _M * _N * _K / microseconds * 1e6, _bytes_a_second(device))


def _time_product(device: torch.device) -> tuple[str, float]:
    a, b = (torch.randn(rows, _K, dtype=torch.bfloat16, device=device) for rows in (_M, _N))
    out = a.new_empty(_M, _N)
    try:
        one = torch.ones((), device=device)
        product = functools.partial(torch._scaled_mm, a.to(FP8), b.to(FP8).T, one, one, out_dtype=out.dtype, out=out)
        modes = {fast: [functools.partial(product, use_fast_accum=fast)] * MIN_CALLS for fast in (False, True)}
        return "FP8", min(time_calls(modes, device).values())
    except (RuntimeError, ValueError):  # This GPU has no FP8 products.
        return "BF16", time_calls({"mm": [functools.partial(torch.mm, a, b.T, out=out)] * MIN_CALLS}, device)["mm"]


def _bytes_a_second(device: torch.device) -> float:
    """The better of a read and a copy."""
    memory = torch.rand(_TRAFFIC_BYTES // 4, device=device)
    source, destination = memory.chunk(2)
    copy = functools.partial(destination.copy_, source)
    times = time_calls({"read": [memory.sum] * MIN_CALLS, "copy": [copy] * MIN_CALLS}, device)
    return _TRAFFIC_BYTES / min(times.values()) * 1e6
