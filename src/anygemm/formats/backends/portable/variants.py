"""Calls that reach the variants of the quantising kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.core.dtypes import FP4, FP8, UE8M0
from anygemm.models.sample_calls import Call, empty, integers, mxfp4


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.quantize, empty(256, 256), (128, 128), scale_dtype=UE8M0)
    yield partial(anygemm.quantize, empty(4096, 4096, dtype=torch.bfloat16))
    yield partial(anygemm.dequantize, (empty(8, 512, dtype=FP8), integers(8, 4)))
    if device.capability < 89:  # FP4 is converted in software on every target.
        yield partial(anygemm.dequantize, mxfp4(32, 6144, 3584, scales=torch.uint8))
        yield partial(anygemm.quantize, empty(256, 256), dtype=FP4)
