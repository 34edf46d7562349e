"""`indexer_logits` and `paged_indexer_logits`. One kernel serves both."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_output
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import View
from anygemm.indexer.checks import (
    PAGED_TENSORS,
    PREFILL_TENSORS,
    Q_SCALES,
    QueryArgument,
    check_length,
    describe_paged,
    describe_prefill,
    split_queries,
)
from anygemm.indexer.planning import allocate_logits, plan_logits
from anygemm.indexer.problem import Logits, Problem
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def indexer_logits(
    q: QueryArgument,
    keys: Pair,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    *,
    max_length: int | None = None,
    fill: bool = True,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Score key j for query i: `scales[j] * sum(weights[i, h] * relu(q[i, h] @ data[j]) for each head h)`.

    Any number of heads and any head size work. Hopper's tuned kernel takes up to 256 heads of up to 128, in FP8 with
    one scale for each key. Other calls there run the portable kernel, with a warning. Keys that a query does not
    score may hold anything, NaN included.

    MXFP4 and MXFP8 have a UE8M0 scale for every 32 values, and head sizes up to 128. Their logits are those of the
    scaled values. Kernels decode them to BF16, which is exact except that 2^128 and above becomes infinite, and
    that bits below 2^-133 are rounded off.

    Args:
        q: [queries, heads, head size] in FP8, whose scales belong in `weights`. Or an MX pair `(data, scales)`.
            Its data is FP8, or FP4 in `head size / 2` bytes of float4_e2m1fn_x2, int8 or uint8. Its scales are
            float8_e8m0fnu or uint8 [queries, heads, ceil(head size / 32)], or int32 [queries, heads] with a head's
            first scale in the lowest byte. Unused bytes may hold anything.
        keys: A pair `(data, scales)`: [keys, head size] in FP8, and one FP32 or UE8M0 scale for each key. If `q` has
            MX scales, the keys have its format.
        weights: [queries, heads] in BF16, FP16 or FP32. They may be negative.
        starts: [queries], int32 or int64: the first key that each query scores.
        ends: [queries]: the key after its last. Both are clamped to the keys that exist.
        max_length: Compress the result to this many columns, with key j in column `j - starts[i]`. A longer range
            is cut short. By default key j is in column j.
        fill: Write -inf outside each range. Otherwise those columns are left as they are.
        out: [queries, columns] in BF16, FP16 or FP32, with any strides.
        out_dtype: The result's dtype. By default that of `out`, else FP32.

    Returns:
        `out`, or a new matrix whose rows are a multiple of 1024 bytes apart.
    """
    data, scales = split_pair("indexer_logits", "keys", keys)
    tensors = *split_queries("indexer_logits", q), data, scales, weights, starts, ends
    result = _prefill.into(out, tensors, max_length, fill, out_dtype)
    return result if out is not None else result[:, : data.shape[0] if max_length is None else int(max_length)]


def paged_indexer_logits(
    q: QueryArgument,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor,
    *,
    max_length: int | None = None,
    fill: bool = False,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`indexer_logits` over each request's keys in a paged cache.

    The result has a row for each query of each request, and a column for each position in a request. Hopper's tuned
    kernel also needs pages of a multiple of 4 keys, and the cache's address, its page stride and the head size to
    be multiples of 16 bytes.

    Args:
        q: [requests, queries, heads, head size] in FP8, or a pair with MX scales, whose format the cache then has.
        cache: [pages, page size, 1, bytes of a key + 4] in uint8, as `store_keys` writes it, with any page stride.
        weights: [requests * queries, heads] or [requests, queries, heads], in BF16, FP16 or FP32.
        lengths: [requests, queries], int32 or int64: how many keys each query scores, which may be 0. Of shape
            [requests], it is the last query's, and each earlier query scores one key less.
        page_table: [requests, pages], int32 or int64. Entries past a request's length are never followed, and
            the others are clamped to the cache.
        max_length: The result's columns, at which lengths are cut. By default, the keys of a row of `page_table`.
        fill: Write -inf past each length, which costs time for every column. Otherwise they are left as they are.
        out: [requests * queries, columns] in BF16, FP16 or FP32, with any strides.
        out_dtype: The result's dtype. By default that of `out`, else FP32.

    Returns:
        `out`, or a new matrix whose rows are a multiple of 1024 bytes apart.
    """
    tensors = *split_queries("paged_indexer_logits", q), cache, weights, lengths, page_table
    result = _paged.into(out, tensors, max_length, fill, out_dtype)
    if out is not None:
        return result
    return result[:, : page_table.shape[1] * cache.shape[1] if max_length is None else int(max_length)]


def _plan_result(
    plan: Plan,
    problem: Problem,
    columns: int,
    compressed: bool,
    out: View | None,
    fill: bool,
    out_dtype: torch.dtype | None,
) -> tuple[View, ...]:
    name, shape = plan.operation, (problem.rows, columns)
    if out_dtype is not None:
        check_dtype(name, "the result (out_dtype)", out_dtype, FLOAT_DTYPES)
    result = out or allocate_logits(plan, *shape, out_dtype)
    check_output(name, "out", out or result._replace(shape=shape), shape)
    check_dtype(name, "out", result.dtype, (out_dtype or result.dtype,))
    logits = Logits(result._replace(shape=shape), compressed, check_flag(name, "fill", fill))
    plan_logits(plan, problem, logits)
    return (result,) if out is None else ()


def _plan_prefill(
    plan: Plan,
    q: View,
    q_scales: View | None,
    data: View,
    scales: View,
    weights: View,
    starts: View,
    ends: View,
    out: View | None,
    max_length: int | None,
    fill: bool,
    out_dtype: torch.dtype | None,
) -> tuple[View, ...]:
    problem = describe_prefill(plan, q, q_scales, data, scales, weights, starts, ends, max_length)
    columns = data.shape[0] if max_length is None else int(max_length)
    return _plan_result(plan, problem, columns, max_length is not None, out, fill, out_dtype)


def _plan_paged(
    plan: Plan,
    q: View,
    q_scales: View | None,
    cache: View,
    weights: View,
    lengths: View,
    page_table: View,
    out: View | None,
    max_length: int | None,
    fill: bool,
    out_dtype: torch.dtype | None,
) -> tuple[View, ...]:
    problem = describe_paged(plan, q, q_scales, cache, weights, lengths, page_table, max_length)
    if max_length is None:
        max_length = check_length(
            plan.operation, "the keys of a row of page_table", page_table.shape[1] * cache.shape[1]
        )
    return _plan_result(plan, problem, int(max_length), False, out, fill, out_dtype)


def _prefill_results(plan: Plan, q: View, _q_scales: View | None, data: View, *rest: Any) -> tuple[View]:
    *_, max_length, _fill, out_dtype = rest
    return (allocate_logits(plan, q.shape[0], data.shape[0] if max_length is None else max_length, out_dtype),)


def _paged_results(plan: Plan, q: View, _q_scales: View | None, cache: View, *rest: Any) -> tuple[View]:
    *_, page_table, _out, max_length, _fill, out_dtype = rest
    columns = page_table.shape[1] * cache.shape[1] if max_length is None else max_length
    return (allocate_logits(plan, q.shape[0] * q.shape[1], columns, out_dtype),)


_OUT = ("out",)
_OPTIONAL = (Q_SCALES, "out")
_prefill = Operation(
    "indexer_logits", PREFILL_TENSORS + _OUT, _plan_prefill, optional=_OPTIONAL, writes=_OUT, results=_prefill_results
)
_paged = Operation(
    "paged_indexer_logits", PAGED_TENSORS + _OUT, _plan_paged, optional=_OPTIONAL, writes=_OUT, results=_paged_results
)
