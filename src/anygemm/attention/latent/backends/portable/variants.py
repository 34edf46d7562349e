"""Calls that reach the variants of the latent cache's kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import Call, bf16, empty, integers


def calls(device: Device) -> Iterator[Call]:
    if device.capability not in (0, 80, 90):  # One GPU for each way of converting FP8.
        return
    yield partial(anygemm.store_latent, bf16(33, 576), empty(9, 64, 656, dtype=torch.uint8), integers(33))
    yield partial(anygemm.gather_latent, empty(9, 64, 584, dtype=torch.uint8), integers(33))
