"""Where the indexer's keys lie: in one matrix, or in the pages of a cache."""

import math
from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import INDEX_DTYPES, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.operands import Operand
from anygemm.formats.records import ELEMENTS, Format
from anygemm.indexer.formats import PER_KEY_FP8, packed_mx_scales
from anygemm.runtime.plan import Plan

SCALE_BYTES = 4


class Keys(NamedTuple):
    """A matrix of keys counts as a single page. Scales are described by their bytes, as a cache may misalign them."""

    data: View  # [pages, page size, bytes of a key]
    scales: View  # [pages, page size, 4], uint8.
    format: Format
    page_table: View | None = None  # [requests, pages of a request]

    @property
    def head_size(self) -> int:
        return self.data.shape[2] * self.format.values_per_item

    @property
    def data_alignment(self) -> int:
        """The largest power of two, up to 16, that divides the address of every key."""
        return math.gcd(_alignment(self.data), self.data.shape[2])

    @property
    def has_aligned_scales(self) -> bool:
        """Whether each key's scales can be loaded as one word."""
        return self.scales.strides[1] % SCALE_BYTES == 0 and (
            self.page_table is None or self.data_alignment >= SCALE_BYTES
        )

    @property
    def capacity(self) -> int:
        """The most keys that one query can score."""
        pages, page_size, _ = self.data.shape
        return page_size if self.page_table is None else min(pages, 1) * self.page_table.shape[1] * page_size


def describe_cache(operation: str, cache: View, key_format: Format, page_table: View | None = None) -> Keys:
    """A page holds the bytes of all its keys, and then a word of scales for each."""
    check_dtype(operation, "cache", cache.dtype, (torch.uint8,))
    if cache.ndim not in (3, 4) or cache.shape[2:-1] not in ((), (1,)) or cache.shape[-1] <= SCALE_BYTES:
        expected = "have shape [pages, page size, head size + 4], with or without an axis of 1 before the last"
        raise bad_argument(operation, "cache", expected, list(cache.shape))
    pages, page_size, key_bytes = cache.shape[0], cache.shape[1], cache.shape[-1] - SCALE_BYTES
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
    page_stride, data_bytes, dtype = cache.strides[0], page_size * key_bytes, ELEMENTS[key_format.element].planned_as
    data = cache._replace(shape=(pages, page_size, key_bytes), strides=(page_stride, key_bytes, 1), dtype=dtype)
    scales = cache._replace(
        shape=(pages, page_size, SCALE_BYTES),
        strides=(page_stride, SCALE_BYTES, 1),
        aligned=cache.aligned and data_bytes % ALIGNMENT == 0,
        offset=cache.offset + data_bytes,
    )
    return Keys(data, scales, key_format, page_table)


def describe_matrix(plan: Plan, data: View, scales: View, key_format: Format) -> Keys:
    """Check the pair `keys` against the format that the queries imply, and make each key's scales one word."""
    name, element = plan.operation, ELEMENTS[key_format.element]
    if data.dtype not in element.stored_as:
        expected = f"be {element.name}" if len(element.stored_as) > 1 else f"have dtype {element.dtype}"
        raise bad_argument(name, "the data of keys", f"{expected} like q", data.dtype)
    if data.ndim != 2:
        raise bad_argument(name, "the data of keys", "have shape [keys, head size]", list(data.shape))
    check_lengths(name, "keys", data.shape)
    if key_format == PER_KEY_FP8:
        scales = _fp32_scales(plan, data, scales).as_bytes()
    else:
        scales = packed_mx_scales(plan, "keys", data, scales, key_format).as_bytes()
    return Keys(
        data._replace(shape=(1, *data.shape), strides=(0, *data.strides), dtype=element.planned_as),
        scales._replace(shape=(1, data.shape[0], SCALE_BYTES), strides=(0, scales.strides[0], 1)),
        key_format,
    )


def _fp32_scales(plan: Plan, data: View, scales: View) -> View:
    """Check that there is one scale for each key, and widen UE8M0 ones."""
    name, count = plan.operation, data.shape[0]
    if scales.dtype not in (torch.float32, UE8M0):
        expected = f"have dtype {torch.float32} or {UE8M0}, unless q has MX scales too"
        raise bad_argument(name, "the scales of keys", expected, scales.dtype)
    if scales.shape not in ((count,), (count, 1)):
        raise bad_argument(name, "the scales of keys", f"be one for each key, {[count]}", list(scales.shape))
    scales = scales._replace(shape=(count, 1), strides=(scales.strides[0], 1))
    return flatten_operand(plan, "keys", Operand.of(data, scales, PER_KEY_FP8.block)).scales if data.numel else scales


def _alignment(view: View) -> int:
    strides = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return math.gcd(ALIGNMENT, *strides) if view.aligned else 1
