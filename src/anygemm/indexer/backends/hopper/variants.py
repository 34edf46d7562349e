"""Calls that reach the variants of the Hopper logits kernel that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    paged_tensors,
    prefill_tensors,
)


def calls(device: Device) -> Iterator[Call]:
    for heads in (16, 32, 64):
        yield partial(anygemm.indexer_logits, *prefill_tensors(4096, heads))
    yield partial(
        anygemm.indexer_logits, *prefill_tensors(1, 64), max_length=4096, fill=False, out_dtype=torch.bfloat16
    )
    for queries, heads in ((1, 64), (2, 64), (3, 64), (4, 64), (6, 64), (1, 32), (8, 32), (1, 16)):
        yield partial(anygemm.paged_indexer_logits, *paged_tensors(queries, heads), fill=queries == 2)
    yield partial(anygemm.paged_indexer_logits, *paged_tensors(5, 24, 64, 4), fill=True)
