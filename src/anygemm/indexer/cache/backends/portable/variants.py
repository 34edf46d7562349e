"""Calls that reach the variants of the key cache's kernels that CI compiles."""

from collections.abc import Iterator
from functools import partial

import anygemm
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    bf16,
    integers,
    paged_tensors,
)


def calls(device: Device) -> Iterator[Call]:
    _, cache, _, _, page_table = paged_tensors(2, 64)
    yield partial(anygemm.store_keys, bf16(33, 576)[:, :128], cache, integers(33))
    yield partial(anygemm.gather_keys, cache, page_table, integers(33), total=4096)
