"""Calls that reach the variants of the portable logits kernel that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    empty,
    integers,
    paged_tensors,
    prefill_tensors,
)


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.indexer_logits, *prefill_tensors(4096, 32))
    yield partial(anygemm.paged_indexer_logits, *paged_tensors(3, 200, 150, 3))  # Many long heads, an unaligned cache.
    fp4_q = empty(32, 1, 64, 64, dtype=torch.uint8), integers(32, 1, 64)
    yield partial(anygemm.paged_indexer_logits, fp4_q, *paged_tensors(1, 64, 64)[1:])
