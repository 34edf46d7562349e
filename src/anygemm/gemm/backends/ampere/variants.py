"""Calls that reach the variants of the Ampere GEMM that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import Call, bf16, empty, mxfp4, nvfp4, pair, routing


def calls(device: Device) -> Iterator[Call]:
    """The three architectures get the same PTX, so they share the variants."""
    weight = pair(4096, 7168, (128, 128))
    if device.capability == 80:
        yield from (partial(anygemm.linear, bf16(m, 7168), weight) for m in (1, 4096))
        yield partial(anygemm.moe, bf16(64, 3584), mxfp4(64, 6144, 3584), mxfp4(64, 3584, 3072), *routing(64, 8))
    elif device.capability == 86:
        yield partial(anygemm.linear, bf16(4096, 7168), weight)
        yield partial(anygemm.linear, bf16(1, 7168), nvfp4(4096, 7168))
    else:
        x, bias = (empty(*shape, dtype=torch.float16) for shape in ((32, 2048), (7167,)))
        yield partial(anygemm.linear, x, pair(7167, 2048, (1, 32)), bias)
