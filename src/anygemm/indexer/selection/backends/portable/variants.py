"""Calls that reach the variants of the top-k kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    bf16,
    paged_tensors,
)


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.paged_indexer_topk, *paged_tensors(2, 64), k=2048, as_slots=True, max_length=16384)
    yield partial(anygemm.select_topk, bf16(4, 1 << 20), 8192)  # Long rows are split into slices.
