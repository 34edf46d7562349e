"""Compile and load every kernel that a layer of experts needs, before the engine captures a graph or serves."""

import functools
import itertools

import torch

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.errors import SlowPathError
from anygemm.core.integers import rising
from anygemm.engines.vllm.experts import BLOCK, ID_DTYPE, WEIGHT_DTYPE, Sizes
from anygemm.experts.layer import moe
from anygemm.experts.workspace import moe_workspace_size
from anygemm.models.calls import Call
from anygemm.models.planning import Kernels, kernels_of
from anygemm.models.sample_calls import bf16, empty, pair
from anygemm.runtime.explanation import explain

_SAMPLES_AN_OCTAVE = 32  # Neighbours are 2% apart, so every count up to 46 is one.


@functools.cache
def prepare_kernels(sizes: Sizes, gpu: Device, device: torch.device) -> int:
    """Return their number. Raises if one does not compile or load, or if the layer would be on a slow path."""
    from anygemm.runtime import compiler  # It imports Triton.
    from anygemm.runtime.driver_launch import DriverLaunch

    with settings.scoped(target=gpu):
        if warnings := explain(layer_call(sizes, sizes.max_tokens)).warnings:
            raise SlowPathError(warnings[0])
    kernels = serving_kernels(sizes, gpu).values()
    compiler.compile_ahead([call for call, _ in kernels], gpu)
    for call, planned_for in kernels:
        DriverLaunch(call, planned_for, device, settings.current().pdl)
    return len(kernels)


def serving_kernels(sizes: Sizes, gpu: Device) -> Kernels:
    """Planning every token count would be slow. So sample them, and bisect wherever neighbours' kernels differ."""
    most = sizes.max_tokens
    counts = sorted({most, *(min(round(tokens), most) for tokens in rising(1, most, _SAMPLES_AN_OCTAVE))})
    planned = {tokens: kernels_of([layer_call(sizes, tokens)], gpu) for tokens in counts}
    gaps = list(itertools.pairwise(counts))
    while gaps:
        low, high = gaps.pop()
        if high - low > 1 and planned[low].keys() != planned[high].keys():
            middle = (low + high) // 2
            planned[middle] = kernels_of([layer_call(sizes, middle)], gpu)
            gaps += [(low, middle), (middle, high)]
    return {variant: kernel for kernels in planned.values() for variant, kernel in kernels.items()}


def layer_call(sizes: Sizes, tokens: int) -> Call:
    """The plug-in's call on meta tensors."""
    _, top_k, experts, hidden, intermediate = sizes
    w13, w2 = (pair(n, k, (BLOCK, BLOCK), experts) for n, k in ((2 * intermediate, hidden), (hidden, intermediate)))
    routing = empty(tokens, top_k, dtype=ID_DTYPE), empty(tokens, top_k, dtype=WEIGHT_DTYPE)
    workspace = empty(moe_workspace_size(*sizes), dtype=torch.uint8)
    return functools.partial(moe, bf16(tokens, hidden), w13, w2, *routing, workspace=workspace)
