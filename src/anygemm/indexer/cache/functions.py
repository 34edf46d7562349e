"""`store_keys` and `gather_keys`: their checks and plans."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP4_DTYPES, FP8, INDEX_DTYPES, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.views import View
from anygemm.formats.functions import plan_quantize
from anygemm.formats.records import FP4_MAX, MX_BLOCK
from anygemm.formats.scheme import Scheme
from anygemm.indexer.cache.backends import reference
from anygemm.indexer.cache.backends.portable import launch
from anygemm.indexer.checks import check_length
from anygemm.indexer.keys import SCALE_BYTES, describe_cache
from anygemm.indexer.mx import check_head_size, is_fp4
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

# The engines' own kernels use these floors, so a cache holds the same scales whichever wrote it.
_FLOOR = 1e-4
_MXFP4 = Scheme((1, MX_BLOCK), PACKED_UE8M0, True, column_major=False, floor=FP4_MAX * 2.0**-126, dtype=FP4)
_OUT = ("the data of out", "the scales of out")


def store_keys(
    keys: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    dtype: torch.dtype = FP8,
    power_of_two: bool = False,
) -> None:
    """Quantise each key to FP8 with one scale, `max(largest magnitude, 1e-4) / 448`, and write it into its slot.

    Args:
        keys: [tokens, head size] in BF16, FP16 or FP32.
        cache: [pages, page size, 1, bytes of a key + 4] in uint8, with any page stride. A page holds the bytes of all
            its keys, and then their scales.
        slots: [tokens], int32 or int64: `page * page size + position in the page`. A token whose slot is not in the
            cache, such as -1, is skipped. A slot that is named twice gets an unspecified mixture of its tokens.
        dtype: `torch.float4_e2m1fn_x2` stores MXFP4 instead, with a UE8M0 scale for every 32 values.
        power_of_two: Round FP32 scales up to powers of two, as UE8M0 scales always are.
    """
    _store.into(cache, (keys, slots), dtype, power_of_two)


def gather_keys(
    cache: torch.Tensor,
    page_table: torch.Tensor,
    cu_lengths: torch.Tensor,
    *,
    total: int | None = None,
    dtype: torch.dtype | None = None,
    out: Pair | None = None,
) -> Quantized:
    """Copy the keys of each request out of the cache, one request after another, as `indexer_logits` takes them.

    Args:
        cache: As for `store_keys`.
        page_table: [requests, pages], int32 or int64. Entries past a request's length are never followed, and
            the others are clamped to the cache.
        cu_lengths: [requests + 1], int32 or int64, rising: request r gets the rows from `cu_lengths[r]` to
            `cu_lengths[r + 1]`. Rows of no request, and those that its row of the table cannot reach, are not written.
        total: The rows of the result, as `cu_lengths` is read on the device only. Keys past them are left out.
        dtype: That of the keys, as for `store_keys`. By default that of `out`, else FP8.
        out: In place of `total`, a pair: data [total, bytes of a key] and scales [total] or [total, 1], with any
            strides.

    Returns:
        `out`, or contiguous data and scales [total]. The scales are FP32, or for FP4 int32 words of MX scales.
    """
    if out is None:
        return Quantized(*_gather((cache, page_table, cu_lengths, None, None), total, dtype, False))
    data, scales = split_pair("gather_keys", "out", out)
    _gather.into_all((data, scales), (cache, page_table, cu_lengths), (total, dtype, True))
    return Quantized(data, scales)


def _plan_store(plan: Plan, keys: View, slots: View, cache: View, dtype: torch.dtype, power_of_two: bool) -> tuple[()]:
    name = plan.operation
    check_dtype(name, "the stored keys (dtype)", dtype, (FP8, FP4))
    paged = describe_cache(name, cache, fp4=dtype == FP4)
    check_output(name, "cache", cache, cache.shape, (torch.uint8,))
    head_size = paged.head_size
    if paged.is_fp4:
        check_head_size(name, "cache", head_size)
    check_dtype(name, "keys", keys.dtype, FLOAT_DTYPES)
    if keys.shape[1:] != (head_size,):
        expected = f"have shape [tokens, {head_size}] for a cache of shape {list(cache.shape)} in {dtype}"
        raise bad_argument(name, "keys", expected, list(keys.shape))
    check_lengths(name, "keys", keys.shape)
    check_dtype(name, "slots", slots.dtype, INDEX_DTYPES)
    if slots.shape != keys.shape[:1]:
        raise bad_argument(name, "slots", f"have shape {[keys.shape[0]]}, one for each key", list(slots.shape))
    scheme = Scheme((1, head_size), power_of_two=check_flag(name, "power_of_two", power_of_two), floor=_FLOOR)
    if keys.numel and cache.numel:
        words = None
        if paged.is_fp4:
            codes, words, _ = plan_quantize(plan, keys, _MXFP4)
            keys = codes.as_bytes()
        (reference if plan.backend == "reference" else launch).plan_store(plan, keys, words, slots, paged, scheme)
    return ()


def _plan_gather(
    plan: Plan,
    cache: View,
    page_table: View,
    cu_lengths: View,
    data: View | None,
    scales: View | None,
    total: int | None,
    dtype: torch.dtype | None,
    has_out: bool,
) -> tuple[View, ...]:
    name = plan.operation
    paged = describe_cache(name, cache, page_table)
    requests, key_bytes = page_table.shape[0], paged.data.shape[2]
    check_dtype(name, "cu_lengths", cu_lengths.dtype, INDEX_DTYPES)
    if cu_lengths.shape != (requests + 1,):
        expected = f"have shape {[requests + 1]}, one more than the rows of page_table"
        raise bad_argument(name, "cu_lengths", expected, list(cu_lengths.shape))
    check_lengths(name, "cu_lengths", cu_lengths.shape)
    rows = None if total is None else check_length(name, "total", total)
    if dtype is not None:
        check_dtype(name, "the keys (dtype)", dtype, (FP8, FP4))
    if has_out:
        data, scales = _checked_out(name, data, scales, rows, key_bytes, dtype)
    elif rows is not None:
        data, scales = _allocate_keys(plan, cache, rows, dtype)
    else:
        raise bad_argument(name, "total or out", "be given, as cu_lengths is read on the device only", "neither")
    if data.numel and requests and paged.capacity:
        backend = reference if plan.backend == "reference" else launch
        backend.plan_gather(plan, paged, page_table, cu_lengths, data.as_bytes(), scales._replace(dtype=torch.float32))
    return () if has_out else (data, scales)


def _allocate_keys(plan: Plan, cache: View, rows: int, dtype: torch.dtype | None) -> tuple[View, View]:
    data = plan.allocate((rows, cache.shape[-1] - SCALE_BYTES), dtype or FP8)
    return data, plan.allocate((rows,), PACKED_UE8M0 if dtype == FP4 else torch.float32)


def _gather_results(plan: Plan, cache: View, *rest: Any) -> tuple[View, View]:
    *_, total, dtype, _has_out = rest
    return _allocate_keys(plan, cache, total, dtype)


def _checked_out(
    operation: str, data: View | None, scales: View | None, rows: int | None, key_bytes: int, dtype: torch.dtype | None
) -> tuple[View, View]:
    """The data, and the scales as a vector."""
    if data is None or scales is None:
        raise bad_argument(operation, _OUT[data is not None], "be a tensor", None)
    if rows is None:
        rows = data.shape[0] if data.ndim else 0
    fp4 = is_fp4(data) if dtype is None else dtype == FP4
    check_output(operation, _OUT[0], data, (rows, key_bytes), FP4_DTYPES if fp4 else (FP8,))
    check_lengths(operation, _OUT[0], data.shape)
    scale_dtypes = (PACKED_UE8M0,) if fp4 else (torch.float32, PACKED_UE8M0)
    check_output(operation, _OUT[1], scales, (rows, 1) if scales.ndim == 2 else (rows,), scale_dtypes)
    return data, scales._replace(shape=(rows,), strides=scales.strides[:1])


_store = Operation("store_keys", ("keys", "slots", "cache"), _plan_store, writes=("cache",))
_gather = Operation(
    "gather_keys",
    ("cache", "page_table", "cu_lengths", *_OUT),
    _plan_gather,
    optional=_OUT,
    writes=_OUT,
    results=_gather_results,
)
