"""Calls that reach the variants of the attention kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import Call, bf16, empty, integers


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.sparse_attention, bf16(8, 128, 576), bf16(65536, 576), integers(8, 2048), 0.1)
    if device.capability != 80:  # The rest is slow to compile, and Ampere has its own decoding and no tuned kernel.
        return
    window, selected = (empty(1024, page_size, 584, dtype=torch.uint8) for page_size in (64, 2))
    yield partial(
        anygemm.sparse_attention,
        *(bf16(4096, 16, 512), window, integers(4096, 128), 0.1),
        lengths=integers(4096),
        sinks=empty(16),
        extra_latent=selected,
        extra_indices=integers(4096, 512),
    )
