"""`indexer_logits` and `paged_indexer_logits`, and the planning of every call for logits."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_output
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.formats import Pair, split_pair
from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.formats.conversions import align_rows
from anygemm.indexer.backends import reference
from anygemm.indexer.backends.hopper import launch as hopper
from anygemm.indexer.backends.portable import launch as portable
from anygemm.indexer.checks import (
    PAGED_TENSORS,
    PREFILL_TENSORS,
    Q_SCALES,
    Queries,
    check_length,
    describe_paged,
    describe_prefill,
    split_queries,
)
from anygemm.indexer.problem import Logits, Problem
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan, Refusal

_ROW_ALIGNMENT = 1024  # Bytes. The top-k kernels of engines count on it.
_MAX_PRODUCTS = 1 << 35  # Rows times keys of one launch, so that its count of tiles fits 32 bits.
_PLANNERS = {"hopper": hopper.plan_logits, "portable": portable.plan_logits, "reference": reference.plan_logits}


def indexer_logits(
    q: Queries,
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

    Args:
        q: [queries, heads, head size] in FP8, whose scales belong in `weights`. Or a pair of FP4 or FP8 data and MX
            scales, one for every 32 values: an int32 for each head, or UE8M0 [queries, heads, head size / 32].
        keys: A pair `(data, scales)`: [keys, head size] in FP8, and one FP32 or UE8M0 scale for each key. If `q` has
            MX scales, the keys have its format.
        weights: [queries, heads] in BF16, FP16 or FP32.
        starts: [queries], int32 or int64. Query i scores the keys from `starts[i]`,
        ends: and before `ends[i]`. Both are clamped to the keys that exist.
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
    q: Queries,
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

    Args:
        q: [requests, queries, heads, head size] in FP8, or a pair with MX scales, whose format the cache then has.
        cache: [pages, page size, 1, bytes of a key + 4] in uint8, as `store_keys` writes it, with any page stride.
        weights: [requests * queries, heads] or [requests, queries, heads], in BF16, FP16 or FP32.
        lengths: [requests, queries], int32 or int64: how many keys each query scores. Of shape [requests], it is
            the last query's, and each earlier query scores one key less.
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


def padded_columns(columns: int, dtype: torch.dtype) -> int:
    return align(max(columns, 1), _ROW_ALIGNMENT // dtype.itemsize)


def allocate_logits(plan: Plan, rows: int, columns: int, dtype: torch.dtype | None) -> View:
    """Whole rows, padding included. They are FP32 by default."""
    dtype = dtype or torch.float32
    return plan.allocate((rows, padded_columns(columns, dtype)), dtype)


def suit_backend(plan: Plan, problem: Problem) -> Problem:
    """Copy what the kernels cannot load, and leave to the portable kernel what the Hopper one cannot serve."""
    q, keys = problem.q, problem.keys
    if plan.backend == "reference" or not (q.numel and problem.bounds.longest):
        return problem
    obstacle = hopper.obstacle(problem)  # TEMPORARY
    refusal = obstacle and Refusal(f"{obstacle[0]}, so the portable kernel runs", obstacle[1])
    plan.choose({"hopper": "hopper", "portable": "portable"}, lambda name: refusal if name == "hopper" else None)
    if keys.page_table is None:
        keys = keys._replace(data=_loadable(plan, "keys", keys.data))
    elif keys.data_alignment < 4:
        remedy = "Align the cache, its page stride and its head size to 16 bytes"
        plan.miss_tuned_path("the cache's keys are misaligned, so they are loaded byte by byte", remedy)
    return problem._replace(q=_loadable(plan, "q", q), keys=keys)


def plan_logits(plan: Plan, problem: Problem, logits: Logits) -> None:
    """For a problem from `suit_backend`."""
    if logits.view.numel == 0 or not (logits.fill or problem.bounds.longest):
        return
    if not problem.bounds.longest:
        plan.compute("write the logits of no keys", torch.Tensor.fill_, logits.view, -torch.inf)
        return
    step = max(_MAX_PRODUCTS // (problem.queries * max(problem.bounds.keys, logits.view.shape[1])), 1)
    for first in range(0, problem.requests, step):
        count = min(step, problem.requests - first)
        rows = logits.view.rows(first * problem.queries, count * problem.queries)
        planner = _PLANNERS[plan.backend if problem.q.numel else "reference"]  # Queries with no heads score 0.
        planner(plan, problem.of_requests(first, count), logits._replace(view=rows))


def _loadable(plan: Plan, name: str, data: View) -> View:
    is_loadable = data.has_aligned_rows if plan.backend == "hopper" else data.strides[2] == 1 or data.shape[2] == 1
    if is_loadable:
        return data
    plan.miss_tuned_path(
        f"the rows of {name} are not contiguous, apart and 16-byte aligned, so each call copies them first",
        "Make it contiguous and aligned",
    )
    return align_rows(plan, f"copy {name} into aligned rows", data)._replace(shape=data.shape)


def _plan_result(
    plan: Plan,
    problem: Problem,
    columns: int,
    compressed: bool,
    out: View | None,
    fill: bool,
    out_dtype: torch.dtype | None,
) -> tuple[View, ...]:
    name, shape = plan.operation, (problem.q.shape[0], columns)
    if out_dtype is not None:
        check_dtype(name, "the result (out_dtype)", out_dtype, FLOAT_DTYPES)
    result = out or allocate_logits(plan, *shape, out_dtype)
    check_output(name, "out", out or result._replace(shape=shape), shape)
    check_dtype(name, "out", result.dtype, (out_dtype or result.dtype,))
    logits = Logits(result._replace(shape=shape), compressed, check_flag(name, "fill", fill))
    plan_logits(plan, suit_backend(plan, problem), logits)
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
