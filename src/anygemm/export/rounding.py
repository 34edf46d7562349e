"""Quantise one matrix for a checkpoint, and measure what that loses."""

import math
from typing import NamedTuple

import torch

from anygemm.core.dtypes import FP4, UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.export.schemes import Scheme
from anygemm.formats.records import FP4_MAX
from anygemm.nn.frozen import freeze, thaw


class Loss(NamedTuple):
    """Sums of squares."""

    error: float = 0
    weight: float = 0

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / self.weight) if self.weight else 0.0

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.error + other.error, self.weight + other.weight)


def round_matrix(name: str, weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor, Loss]:
    """Its data and scales on the CPU, in the types that checkpoints have."""
    data, scales, errors = _round(weight, weight, scheme)
    if scheme.dtype == FP4:
        # A scale that is rounded up to a power of two can waste half of the codes. Clipping may then lose less.
        limit = scales.view(UE8M0).float()[..., None] * (FP4_MAX / 2)
        clipped = weight.unflatten(1, (-1, scheme.block[1])).float().clamp(-limit, limit).flatten(1)
        finer_data, finer_scales, finer_errors = _round(clipped, weight, scheme)
        is_better = finer_errors < errors
        data = torch.where(is_better.repeat_interleave(scheme.block[1] // 2, 1), finer_data, data)
        scales, errors = torch.where(is_better, finer_scales, scales), torch.minimum(finer_errors, errors)
    total = weight.float().square().sum(1).sum(dtype=torch.float64)
    loss = Loss(errors.sum(dtype=torch.float64).item(), total.item())
    if not math.isfinite(loss.error + loss.weight):
        raise ArgumentError(f"{name} holds NaN, infinity or values near it, so the checkpoint is damaged")
    return data.cpu(), scales.cpu(), loss


def _round(values: torch.Tensor, weight: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, ...]:
    """With the squared difference from `weight` in each row of each block."""
    data, scales = (part.data for part in freeze(values, scheme.block, scheme.dtype))
    difference = thaw(data, scales.view(UE8M0) if scheme.dtype == FP4 else scales, torch.float32) - weight
    return data, scales, difference.square_().unflatten(1, (-1, scheme.block[1])).sum(2)
