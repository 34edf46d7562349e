"""Load a checkpoint's scales into finer blocks, through the engine's own loader."""

import functools
from typing import Any

import torch

from anygemm.engines.vllm.deployment import BLOCK
from anygemm.formats.narrow_floats import reinterpret, to_bits


def repeat_on_load(scales: Any, dim: int, block: int, length: int | None = None) -> None:
    """Each stored scale is repeated along `dim` before the loader cuts out the rank's share, so no value changes.

    Args:
        length: The weight's along `dim`, over all ranks, for a loader that divides whatever it is given between them.
    """
    if block == BLOCK:
        return
    loader = scales.weight_loader

    @functools.wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        repeated = to_bits(loaded_weight).repeat_interleave(BLOCK // block, dim)
        kept = repeated if length is None else repeated.narrow(dim, 0, length // block)
        return loader(param, reinterpret(kept, loaded_weight.dtype), *args, **kwargs)

    scales.weight_loader = load
