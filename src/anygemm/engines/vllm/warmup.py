"""Find every kernel that a workload needs, and load those before the engine captures a graph or serves."""

import functools
import itertools
from collections.abc import Iterable

import torch

from anygemm.core import settings
from anygemm.core.backends import PORTABLE, REFERENCE
from anygemm.core.device import Device
from anygemm.core.integers import rising
from anygemm.engines.vllm.workloads import Workload
from anygemm.models.planning import Kernels, kernels_of
from anygemm.runtime.explanation import explain

_SAMPLES_AN_OCTAVE = 32  # Neighbours are 2% apart, so every count up to 46 is one.


def kernels_at(workload: Workload, counts: Iterable[int], gpu: Device) -> Kernels:
    return kernels_of((functools.partial(workload.run, tokens) for tokens in counts), gpu)


def covering_counts(workload: Workload, gpu: Device) -> list[int]:
    """A few token counts that reach all its kernels.

    Planning every count would be slow. So sample them, and bisect wherever neighbours' kernels differ.
    """
    most = workload.max_tokens
    counts = sorted({most, *(min(round(tokens), most) for tokens in rising(1, most, _SAMPLES_AN_OCTAVE))})
    planned = {tokens: kernels_at(workload, [tokens], gpu).keys() for tokens in counts}
    gaps = list(itertools.pairwise(counts))
    while gaps:
        low, high = gaps.pop()
        if high - low > 1 and planned[low] != planned[high]:
            middle = (low + high) // 2
            planned[middle] = kernels_at(workload, [middle], gpu).keys()
            gaps += [(low, middle), (middle, high)]
    return sorted(set({variant: tokens for tokens, variants in planned.items() for variant in variants}.values()))


def slow_path(workload: Workload, gpu: Device) -> str | None:
    if (forced := settings.current().backend) in (PORTABLE.name, REFERENCE.name):
        return f"the {forced} back end is forced"
    with settings.scoped(target=gpu):
        return next(iter(explain(functools.partial(workload.run, workload.max_tokens)).warnings), None)


def load(kernels: Kernels) -> None:
    """Onto the current GPU, compiling any that the cache lacks. Raises if one does not compile or load."""
    from anygemm.runtime import compiler  # It imports Triton.
    from anygemm.runtime.driver_launch import DriverLaunch

    for target in {planned_for for _, planned_for in kernels.values()}:
        compiler.compile_ahead([call for call, planned_for in kernels.values() if planned_for == target], target)
    for call, planned_for in kernels.values():
        DriverLaunch(call, planned_for, torch.device("cuda", torch.cuda.current_device()))
