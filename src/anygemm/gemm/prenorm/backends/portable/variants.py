"""Calls that reach the variants of the prenorm kernel that CI compiles."""

from collections.abc import Iterator
from functools import partial

from anygemm import compat
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    bf16,
    empty,
)


def calls(device: Device) -> Iterator[Call]:
    for m, splits in ((1, 64), (4096, 2), (16384, 1)) if device.capability == 90 else ((16384, 1),):
        outputs = empty(splits, m, 24), empty(splits, m)
        yield partial(compat.tf32_hc_prenorm_gemm, bf16(m, 16384), empty(24, 16384), *outputs, splits)
