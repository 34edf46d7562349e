"""Calls that reach the variants of the Hopper top-k that CI compiles."""

from collections.abc import Iterator
from functools import partial

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import Call, empty, integers, paged_tensors


def calls(device: Device) -> Iterator[Call]:
    yield partial(anygemm.paged_indexer_topk, *paged_tensors(2, 64), k=2048, as_slots=True)
    yield partial(anygemm.select_topk, empty(4096, 16384), 2048, integers(4096), integers(4096))
