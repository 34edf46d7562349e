"""Where the indexer's keys lie: in one matrix, or in the pages of a cache."""

import math
from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import FP4_PAIRS, FP8, INDEX_DTYPES, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.operands import Operand, value_shape
from anygemm.formats.records import WHOLE_AXIS
from anygemm.indexer.mx import describe_words, is_fp4
from anygemm.runtime.plan import Plan

SCALE_BYTES = 4


class Keys(NamedTuple):
    """A matrix of keys counts as a single page. Scales are described by their bytes, as a cache may misalign them."""

    data: View  # [pages, page size, bytes of a key], FP8 or FP4_PAIRS.
    scales: View  # [pages, page size, 4], uint8.
    page_table: View | None = None  # [requests, pages of a request]

    @property
    def is_fp4(self) -> bool:
        return self.data.dtype == FP4_PAIRS

    @property
    def head_size(self) -> int:
        return value_shape(self.data)[2]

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


def describe_cache(operation: str, cache: View, page_table: View | None = None, fp4: bool = False) -> Keys:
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
    page_stride, values, dtype = cache.strides[0], page_size * key_bytes, FP4_PAIRS if fp4 else FP8
    data = cache._replace(shape=(pages, page_size, key_bytes), strides=(page_stride, key_bytes, 1), dtype=dtype)
    scales = cache._replace(
        shape=(pages, page_size, SCALE_BYTES),
        strides=(page_stride, SCALE_BYTES, 1),
        aligned=cache.aligned and values % ALIGNMENT == 0,
        offset=cache.offset + values,
    )
    return Keys(data, scales, page_table)


def describe_matrix(plan: Plan, data: View, scales: View, mx: bool, fp4: bool) -> Keys:
    """Check the pair `keys` against the format of the queries, and make each key's scales one word."""
    name = plan.operation
    if not (is_fp4(data) if fp4 else data.dtype == FP8):
        expected = "be FP4 like q" if fp4 else f"have dtype {FP8} like q"
        raise bad_argument(name, "the data of keys", expected, data.dtype)
    if data.ndim != 2:
        raise bad_argument(name, "the data of keys", "have shape [keys, head size]", list(data.shape))
    check_lengths(name, "keys", data.shape)
    scales = (describe_words(plan, "keys", data, scales) if mx else _single_scales(plan, data, scales)).as_bytes()
    return Keys(
        data._replace(shape=(1, *data.shape), strides=(0, *data.strides), dtype=FP4_PAIRS if fp4 else FP8),
        scales._replace(shape=(1, data.shape[0], SCALE_BYTES), strides=(0, scales.strides[0], 1)),
    )


def _single_scales(plan: Plan, data: View, scales: View) -> View:
    """One for each key, in FP32."""
    name, count = plan.operation, data.shape[0]
    if scales.dtype not in (torch.float32, UE8M0):
        expected = f"have dtype {torch.float32} or {UE8M0}, unless q has MX scales too"
        raise bad_argument(name, "the scales of keys", expected, scales.dtype)
    if scales.shape not in ((count,), (count, 1)):
        raise bad_argument(name, "the scales of keys", f"be one for each key, {[count]}", list(scales.shape))
    scales = scales._replace(shape=(count, 1), strides=(scales.strides[0], 1))
    return flatten_operand(plan, "keys", Operand.of(data, scales, (1, WHOLE_AXIS))).scales if data.numel else scales


def _alignment(view: View) -> int:
    strides = [stride for size, stride in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    return math.gcd(ALIGNMENT, *strides) if view.aligned else 1
