"""Where the indexer's keys lie: in one matrix, or in the pages of a cache."""

import math
from typing import NamedTuple

import torch

from anygemm.core.errors import bad_argument
from anygemm.core.formats import FP8, INDEX_DTYPES, UE8M0, WHOLE_AXIS, Operand, check_dtype, check_lengths
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.quant.operands import flatten_operand
from anygemm.runtime.plan import Plan

SCALE_BYTES = 4


class Keys(NamedTuple):
    """A matrix of keys counts as a single page. Scales are described by their bytes, as a cache may misalign them."""

    data: View  # [pages, page size, head size], FP8.
    scales: View  # [pages, page size, 4], uint8.
    page_table: View | None = None  # [requests, pages of a request]

    @property
    def data_alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every key."""
        return math.gcd(_alignment(self.data), self.data.shape[2])

    @property
    def has_whole_scales(self) -> bool:
        """Whether every scale can be loaded as one word."""
        return self.scales.strides[1] % SCALE_BYTES == 0 and (
            self.page_table is None or self.data_alignment >= SCALE_BYTES
        )

    @property
    def capacity(self) -> int:
        """The most keys that a row can reach."""
        pages, page_size, _ = self.data.shape
        return page_size if self.page_table is None else min(pages, 1) * self.page_table.shape[1] * page_size


def describe_cache(operation: str, cache: View, page_table: View | None = None) -> Keys:
    """A page holds the bytes of all its keys, and then their FP32 scales."""
    check_dtype(operation, "cache", cache.dtype, (torch.uint8,))
    if cache.ndim not in (3, 4) or cache.shape[2:-1] not in ((), (1,)) or cache.shape[-1] <= SCALE_BYTES:
        expected = "have shape [pages, page size, head size + 4], with or without an axis of 1 before the last"
        raise bad_argument(operation, "cache", expected, list(cache.shape))
    pages, page_size, head_size = cache.shape[0], cache.shape[1], cache.shape[-1] - SCALE_BYTES
    if page_size == 0:
        raise bad_argument(operation, "cache", "have pages of at least 1 key", f"shape {list(cache.shape)}")
    axes = zip(cache.shape[1:], cache.strides[1:], row_major(cache.shape[1:]), strict=True)
    if pages and any(size > 1 and stride != dense for size, stride, dense in axes):
        raise bad_argument(operation, "cache", "be contiguous within each page", f"strides {list(cache.strides)}")
    check_lengths(operation, "cache", (pages, page_size * cache.shape[-1]))
    if page_table is not None:
        check_dtype(operation, "page_table", page_table.dtype, INDEX_DTYPES)
        if page_table.ndim != 2:
            raise bad_argument(operation, "page_table", "have shape [requests, pages]", list(page_table.shape))
    page_stride, values = cache.strides[0], page_size * head_size
    data = cache._replace(shape=(pages, page_size, head_size), strides=(page_stride, head_size, 1), dtype=FP8)
    scales = cache._replace(
        shape=(pages, page_size, SCALE_BYTES),
        strides=(page_stride, SCALE_BYTES, 1),
        aligned=cache.aligned and values % ALIGNMENT == 0,
        offset=cache.offset + values,
    )
    return Keys(data, scales, page_table)


def describe_matrix(plan: Plan, data: View, scales: View) -> Keys:
    """Check the pair `keys`, and make its scales FP32."""
    name = plan.operation
    check_dtype(name, "the data of keys", data.dtype, (FP8,))
    check_dtype(name, "the scales of keys", scales.dtype, (torch.float32, UE8M0))
    if data.ndim != 2:
        raise bad_argument(name, "the data of keys", "have shape [keys, head size]", list(data.shape))
    count = data.shape[0]
    if scales.shape not in ((count,), (count, 1)):
        raise bad_argument(name, "the scales of keys", f"be one for each key, {[count]}", list(scales.shape))
    check_lengths(name, "keys", data.shape)
    scales = scales._replace(shape=(count, 1), strides=(scales.strides[0], 1))
    if data.numel:
        scales = flatten_operand(plan, "keys", Operand(data, scales, (1, WHOLE_AXIS))).scales
    scales = scales.as_bytes()
    return Keys(
        data._replace(shape=(1, *data.shape), strides=(0, *data.strides)),
        scales._replace(shape=(1, count, SCALE_BYTES), strides=(0, scales.strides[0], 1)),
    )


def _alignment(view: View) -> int:
    strides = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return math.gcd(ALIGNMENT, *strides) if view.aligned else 1
