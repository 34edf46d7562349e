"""Calls that reach the variants of the attention kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    bf16,
    integers,
)


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.sparse_attention, bf16(8, 128, 576), bf16(65536, 576), integers(8, 2048), 0.1)
