"""Calls that reach the variants of the backward pass's own kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

from anygemm import SwiGLU
from anygemm.core.device import Device
from anygemm.experts.backward.functions import gather_columns, gating_gradients
from anygemm.models.sample_calls import Call, bf16, empty, integers, pair


def calls(device: Device) -> Iterator[Call]:
    rows = bf16(256, 256), pair(256, 512, (1, 128)), pair(256, 256, (1, 128)), integers(256), empty(256)
    yield partial(gather_columns, bf16(256, 256), integers(256))
    if device.capability == 90:
        yield partial(gating_gradients, *rows, SwiGLU(), with_columns=True)
    elif device.capability < 89:  # One older NVIDIA target and one of AMD.
        yield partial(gating_gradients, *rows, SwiGLU(clamp=7), with_columns=True)
