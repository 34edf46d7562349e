"""`store_keys` and `gather_keys`: their checks and plans."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP8, INDEX_DTYPES, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.views import View
from anygemm.formats.functions import plan_quantize
from anygemm.formats.records import ELEMENTS, FP4_MAX, MX_BLOCK, Format
from anygemm.formats.scheme import Scheme
from anygemm.indexer.cache.backends import BACKENDS
from anygemm.indexer.checks import check_length
from anygemm.indexer.formats import KEY_FORMATS, MX_FORMATS, PACKED_MXFP4, PER_KEY_FP8, check_head_size
from anygemm.indexer.keys import SCALE_BYTES, describe_cache
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_FORMATS = {FP8: PER_KEY_FP8, FP4: PACKED_MXFP4}  # By the `dtype` argument.
# The engines' own kernels use these floors on a key's magnitude, so a cache holds the same scales whichever wrote it.
_FP8_FLOOR = 1e-4
_FP4_FLOOR = FP4_MAX * 2.0**-126
# The store itself quantises only with one scale for each key. Other formats are quantised by a step before it.
_QUANTIZED_FIRST = {
    PACKED_MXFP4: Scheme((1, MX_BLOCK), PACKED_UE8M0, True, column_major=False, floor=_FP4_FLOOR, dtype=FP4)
}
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

    Keys move fastest when the cache's address, its page stride and the head size are multiples of 16 bytes. They move
    byte by byte, with a warning, when the address is not, or when the others are not even multiples of 4.

    Args:
        keys: [tokens, head size] in BF16, FP16 or FP32.
        cache: [pages, page size, 1, bytes of a key + 4] in uint8, with or without the axis of 1. A page is
            contiguous, and holds the bytes of all its keys and then their scales. Pages may be any distance apart.
        slots: [tokens], int32 or int64: `page * page size + position in the page`. A token whose slot is not in the
            cache, such as -1, is skipped. A slot that is named twice gets an unspecified mixture of its tokens,
            which may differ from run to run.
        dtype: `torch.float4_e2m1fn_x2` stores MXFP4 instead, for head sizes up to 128. Every 32 values get the
            UE8M0 scale `max(largest magnitude / 6, 2^-126)`, rounded up to a power of two.
        power_of_two: Round FP32 scales up to powers of two, as a model with `scale_fmt="ue8m0"` asks.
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
        total: The rows of the result, as `cu_lengths` is read on the device only. Keys past them are left out,
            and spare rows cost no time.
        dtype: That of the keys, as for `store_keys`. By default that of `out`, else FP8.
        out: In place of `total`, a pair: data [total, bytes of a key] and scales [total] or [total, 1], with any
            strides. FP8 data with int32 scales gathers MXFP8, which `store_keys` does not write.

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
    check_dtype(name, "the stored keys (dtype)", dtype, tuple(_FORMATS))
    paged = describe_cache(name, cache, _FORMATS[dtype])
    check_output(name, "cache", cache, cache.shape, (torch.uint8,))
    head_size = paged.head_size
    check_head_size(name, "cache", head_size, paged.format)
    check_dtype(name, "keys", keys.dtype, FLOAT_DTYPES)
    if keys.shape[1:] != (head_size,):
        expected = f"have shape [tokens, {head_size}] for a cache of shape {list(cache.shape)} in {dtype}"
        raise bad_argument(name, "keys", expected, list(keys.shape))
    check_lengths(name, "keys", keys.shape)
    check_dtype(name, "slots", slots.dtype, INDEX_DTYPES)
    if slots.shape != keys.shape[:1]:
        raise bad_argument(name, "slots", f"have shape {[keys.shape[0]]}, one for each key", list(slots.shape))
    scheme = Scheme((1, head_size), power_of_two=check_flag(name, "power_of_two", power_of_two), floor=_FP8_FLOOR)
    backend = plan.choose(BACKENDS)
    if keys.numel and cache.numel:
        scales = None
        if mx_scheme := _QUANTIZED_FIRST.get(paged.format):
            quantized = plan_quantize(plan, keys, mx_scheme)
            keys, scales = quantized.data.as_bytes(), quantized.scales
        backend.plan_store(plan, keys, scales, slots, paged, scheme)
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
    paged = describe_cache(name, cache, _gathered_format(name, dtype, data, scales), page_table)
    requests, key_bytes = page_table.shape[0], paged.data.shape[2]
    check_dtype(name, "cu_lengths", cu_lengths.dtype, INDEX_DTYPES)
    if cu_lengths.shape != (requests + 1,):
        expected = f"have shape {[requests + 1]}, one more than the rows of page_table"
        raise bad_argument(name, "cu_lengths", expected, list(cu_lengths.shape))
    check_lengths(name, "cu_lengths", cu_lengths.shape)
    rows = None if total is None else check_length(name, "total", total)
    if has_out:
        data, scales = _checked_out(name, data, scales, rows, key_bytes, paged.format)
    elif rows is not None:
        data, scales = _allocate_keys(plan, cache, rows, paged.format)
    else:
        raise bad_argument(name, "total or out", "be given, as cu_lengths is read on the device only", "neither")
    backend = plan.choose(BACKENDS)
    if data.numel and requests and paged.capacity:
        backend.plan_gather(plan, paged, page_table, cu_lengths, data.as_bytes(), scales._replace(dtype=torch.float32))
    return () if has_out else (data, scales)


def _gathered_format(operation: str, dtype: torch.dtype | None, data: View | None, scales: View | None) -> Format:
    """The element is the one that `dtype` states, else that of `out`. Packed scales in `out` make it an MX format."""
    if dtype is None:
        dtype = MX_FORMATS[data.dtype].element if data and data.dtype in MX_FORMATS else FP8
    check_dtype(operation, "the keys (dtype)", dtype, tuple(_FORMATS))
    return MX_FORMATS[dtype] if scales and scales.dtype == PACKED_UE8M0 else _FORMATS[dtype]


def _allocate_keys(plan: Plan, cache: View, rows: int, key_format: Format) -> tuple[View, View]:
    data = plan.allocate((rows, cache.shape[-1] - SCALE_BYTES), key_format.element)
    return data, plan.allocate((rows,), key_format.scale or torch.float32)


def _gather_results(plan: Plan, cache: View, *rest: Any) -> tuple[View, View]:
    *_, total, dtype, _has_out = rest
    return _allocate_keys(plan, cache, total, _FORMATS.get(dtype, PER_KEY_FP8))


def _checked_out(
    operation: str, data: View | None, scales: View | None, rows: int | None, key_bytes: int, key_format: Format
) -> tuple[View, View]:
    """Check the pair `out`, and view its scales as a vector."""
    if data is None or scales is None:
        raise bad_argument(operation, _OUT[data is not None], "be a tensor", None)
    if rows is None:
        rows = data.shape[0] if data.ndim else 0
    check_output(operation, _OUT[0], data, (rows, key_bytes), ELEMENTS[key_format.element].stored_as)
    check_lengths(operation, _OUT[0], data.shape)
    scale_dtypes = [each.scale for each in KEY_FORMATS if each.scale and each.element == key_format.element]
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
