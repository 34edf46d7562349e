"""`select_topk`, `indexer_topk` and `paged_indexer_topk`: their checks and plans."""

import math
from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import MAX_LENGTH, View
from anygemm.indexer.checks import (
    PAGED_TENSORS,
    PREFILL_TENSORS,
    Q_SCALES,
    QueryArgument,
    check_length,
    describe_paged,
    describe_prefill,
    row_bounds,
    split_queries,
)
from anygemm.indexer.planning import choose_backend, launch_logits, padded_columns
from anygemm.indexer.problem import Bounds, Logits, Problem
from anygemm.indexer.selection.backends import choose_selector
from anygemm.indexer.selection.chunks import split_rows
from anygemm.indexer.selection.problem import MAX_TOP_K, Selection
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

LOGITS_BYTES = 1 << 29  # The most logits that are held at a time, unless one row needs more.


def select_topk(
    logits: torch.Tensor,
    k: int,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Find each row's k largest logits, exactly. Of equal ones the earliest win, and NaN counts as -inf.

    A logit of -inf can be chosen like any other, so give the ranges even for logits that are filled outside them.

    Args:
        logits: [rows, columns] in BF16, FP16 or FP32.
        k: From 0 to 8192.
        starts: [rows], int32 or int64: each row's first column to look at. 0 by default.
        ends: [rows]: the column after its last. Both are clamped to the matrix, and nothing outside them is read.
        out: [rows, k] in int32, with any strides.

    Returns:
        [rows, k] in int32: offsets from the row's start in rising order, then -1 where it has fewer than k.
    """
    return _select.into(out, (logits, starts, ends), k)


def indexer_topk(
    q: QueryArgument,
    keys: Pair,
    weights: torch.Tensor,
    starts: torch.Tensor,
    ends: torch.Tensor,
    k: int,
    *,
    max_length: int | None = None,
    as_slots: bool = False,
    page_table: torch.Tensor | None = None,
    page_size: int = 64,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`select_topk` of `indexer_logits`, of which it holds at most 512 MiB at a time, unless one row needs more.

    The arguments are those of the two functions. To budget memory, read `scratch_bytes` from `anygemm.explain`: it
    counts all that a call allocates but its result.

    Args:
        max_length: Cut each range to this many keys, which lets more rows share that memory.
        as_slots: Give rows of `keys`, rather than offsets from `starts`.
        page_table: [queries, pages], int32 or int64, with any strides: the pages that each query's keys were gathered
            from. With it the result is `page * page_size + position in the page`, which `sparse_attention` takes as
            it is, and each range is cut to the keys that a row of the table reaches.
    """
    tensors = *split_queries("indexer_topk", q), *split_pair("indexer_topk", "keys", keys), weights, starts, ends
    return _prefill.into(out, (*tensors, page_table), page_size, k, max_length, as_slots)


def paged_indexer_topk(
    q: QueryArgument,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor,
    k: int,
    *,
    max_length: int | None = None,
    as_slots: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`select_topk` of `paged_indexer_logits`, of which it holds at most 512 MiB at a time.

    Args:
        max_length: Cut each length to this, which lets more rows share that memory.
        as_slots: Give `page * page size + position in the page`, rather than positions in the request.
            `sparse_attention` takes these as they are, if the latent cache has the same pages.
    """
    tensors = *split_queries("paged_indexer_topk", q), cache, weights, lengths, page_table
    return _paged.into(out, tensors, k, max_length, as_slots)


def _result(plan: Plan, out: View | None, rows: int, k: int) -> View:
    shape = rows, check_length(plan.operation, "k", k, MAX_TOP_K)
    result = out or plan.allocate(shape, torch.int32)
    check_output(plan.operation, "out", result, shape, (torch.int32,))
    return result


def _plan_if_empty(plan: Plan, result: View, bounds: Bounds) -> bool:
    """Finish a call that has no results or no keys, and say whether this is one."""
    if result.numel and not bounds.max_length:
        plan.compute("write the indices of no keys", torch.Tensor.fill_, result, -1)
    return not (result.numel and bounds.max_length)


def _plan_select(
    plan: Plan, logits: View, starts: View | None, ends: View | None, out: View | None, k: int
) -> tuple[View, ...]:
    name = plan.operation
    check_dtype(name, "logits", logits.dtype, FLOAT_DTYPES)
    if logits.ndim != 2:
        raise bad_argument(name, "logits", "have shape [rows, columns]", list(logits.shape))
    check_lengths(name, "logits", logits.shape)
    rows, columns = logits.shape
    starts, ends = starts and row_bounds(name, "starts", starts, rows), ends and row_bounds(name, "ends", ends, rows)
    bounds, result = Bounds(starts, ends, columns, columns), _result(plan, out, rows, k)
    if not _plan_if_empty(plan, result, bounds):
        selection = Selection(Logits(logits, compressed=False), bounds, 1, result)
        choose_selector(plan, selection)(selection)
    return (result,) if out is None else ()


def _plan_from_queries(
    plan: Plan, problem: Problem, out: View | None, k: int, as_slots: bool, origin: tuple[View, int] | None = None
) -> tuple[View, ...]:
    """Score and select in even chunks of rows, which reuse one buffer of logits.

    Args:
        origin: For gathered keys, a page table with a row for each query, and its page size.
    """
    name = plan.operation
    result, as_slots = _result(plan, out, problem.rows, k), check_flag(name, "as_slots", as_slots)
    pages, page_size, _ = problem.keys.data.shape
    if as_slots:
        check_length(name, "the number of slots", pages * page_size)
    if not _plan_if_empty(plan, result, problem.bounds):
        columns = padded_columns(problem.bounds.max_length, torch.float32)
        max_rows = max(LOGITS_BYTES // (columns * torch.float32.itemsize), 1)
        logits_backend, problem = choose_backend(plan, problem)
        chunks = split_rows(plan, problem, max_rows)
        buffer, select, first = plan.allocate((chunks[0].rows, columns), torch.float32), None, 0
        for chunk in chunks:
            rows, table = chunk.rows, chunk.keys.page_table if as_slots else None
            logits, indices = Logits(buffer.rows(0, rows), compressed=True), result.rows(first, rows)
            selection = Selection(
                logits, chunk.bounds, chunk.queries_per_request, indices, as_slots, table, (pages, page_size)
            )
            if origin:
                cache_shape = MAX_LENGTH // origin[1], origin[1]
                selection = selection._replace(page_table=origin[0].rows(first, rows), cache_shape=cache_shape)
            select = select or choose_selector(plan, selection)
            launch_logits(plan, logits_backend, chunk, logits)
            select(selection)
            first += rows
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
    page_table: View | None,
    out: View | None,
    page_size: int,
    k: int,
    max_length: int | None,
    as_slots: bool,
) -> tuple[View, ...]:
    problem = describe_prefill(plan, q, q_scales, data, scales, weights, starts, ends, max_length)
    if page_table is None:
        return _plan_from_queries(plan, problem, out, k, as_slots)
    name = plan.operation
    check_dtype(name, "page_table", page_table.dtype, INDEX_DTYPES)
    if page_table.ndim != 2 or page_table.shape[0] != problem.rows:
        raise bad_argument(name, "page_table", f"have shape [{problem.rows}, pages]", list(page_table.shape))
    if not (page_size := check_length(name, "page_size", page_size)):
        raise bad_argument(name, "page_size", "be at least 1", page_size)
    if check_flag(name, "as_slots", as_slots):
        raise bad_argument(name, "as_slots", "be false with a page_table", as_slots)
    bounds = problem.bounds._replace(max_length=min(problem.bounds.max_length, page_table.shape[1] * page_size))
    return _plan_from_queries(plan, problem._replace(bounds=bounds), out, k, False, (page_table, page_size))


def _plan_paged(
    plan: Plan,
    q: View,
    q_scales: View | None,
    cache: View,
    weights: View,
    lengths: View,
    page_table: View,
    out: View | None,
    k: int,
    max_length: int | None,
    as_slots: bool,
) -> tuple[View, ...]:
    problem = describe_paged(plan, q, q_scales, cache, weights, lengths, page_table, max_length)
    return _plan_from_queries(plan, problem, out, k, as_slots)


def _results_from_queries(plan: Plan, q: View, *rest: Any) -> tuple[View]:
    *_, k, _max_length, _as_slots = rest
    return (plan.allocate((math.prod(q.shape[:-2]), k), torch.int32),)


_OUT = ("out",)
_OPTIONAL = (Q_SCALES, "out")
_select = Operation(
    "select_topk",
    ("logits", "starts", "ends", "out"),
    _plan_select,
    optional=("starts", "ends", "out"),
    writes=_OUT,
    results=lambda plan, logits, _starts, _ends, _out, k: [plan.allocate((logits.shape[0], k), torch.int32)],
)
_prefill = Operation(
    "indexer_topk",
    (*PREFILL_TENSORS, "page_table", *_OUT),
    _plan_prefill,
    optional=(*_OPTIONAL, "page_table"),
    writes=_OUT,
    results=_results_from_queries,
)
_paged = Operation(
    "paged_indexer_topk",
    PAGED_TENSORS + _OUT,
    _plan_paged,
    optional=_OPTIONAL,
    writes=_OUT,
    results=_results_from_queries,
)
