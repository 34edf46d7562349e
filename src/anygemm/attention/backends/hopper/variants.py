"""Calls that reach the variants of the Hopper attention kernel that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import Call, bf16, empty, integers


def calls(device: Device) -> Iterator[Call]:
    attend, indices = partial(anygemm.sparse_attention, scale=0.1), empty(512, 2048, dtype=torch.int32)
    yield partial(attend, bf16(512, 128, 576), bf16(4096, 576), indices)
    yield partial(attend, bf16(512, 128, 576), empty(64, 64, 656, dtype=torch.uint8), indices)
    yield partial(attend, bf16(4096, 16, 576), bf16(4096, 576), indices.repeat(8, 1))
    v4, more = empty(64, 64, 584, dtype=torch.uint8), {"lengths": integers(512), "sinks": empty(64)}
    yield partial(attend, bf16(512, 64, 512), v4, indices, extra_latent=v4, extra_indices=indices, **more)
