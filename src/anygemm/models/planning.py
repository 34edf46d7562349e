"""Plan a model's calls for a device, which need not be at hand."""

from collections.abc import Hashable, Iterable, Iterator

import torch

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.models.calls import Call
from anygemm.models.layers import Layer
from anygemm.models.warmup import serving_calls
from anygemm.runtime.explanation import Explanation, explain
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.operation import record_plans

Kernels = dict[Hashable, tuple[KernelCall, Device]]  # Keyed by `compiler.variant`.


def explain_layer(layer: Layer, dtype: torch.dtype, device: Device) -> Explanation:
    with settings.scoped(target=device):
        return explain(next(serving_calls(layer, dtype, device)))


def kernels_of(calls: Iterable[Call], device: Device) -> Kernels:
    from anygemm.runtime.compiler import variant  # It imports Triton.

    return {variant(*launch): launch for launch in _launches(calls, device)}


def _launches(calls: Iterable[Call], device: Device) -> Iterator[tuple[KernelCall, Device]]:
    for call in calls:
        with settings.scoped(target=device), record_plans() as plans:
            call()
        yield from ((step, plan.device) for plan in plans for step in plan.steps if isinstance(step, KernelCall))
