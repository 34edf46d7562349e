"""The checks that the indexer's logits and top-k share, for keys in a matrix and in pages."""

from collections.abc import Sequence
from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_lengths, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, FP8, INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import split_pair
from anygemm.core.views import MAX_LENGTH, View
from anygemm.indexer.keys import Keys, describe_cache, describe_matrix
from anygemm.indexer.mx import describe_words, is_fp4
from anygemm.indexer.problem import Bounds, Problem
from anygemm.runtime.plan import Plan

Queries = torch.Tensor | Sequence[torch.Tensor | None]

Q_SCALES = "the scales of q"
PREFILL_TENSORS = ("q", Q_SCALES, "the data of keys", "the scales of keys", "weights", "starts", "ends")
PAGED_TENSORS = ("q", Q_SCALES, "cache", "weights", "lengths", "page_table")


def split_queries(operation: str, q: Any) -> Sequence[Any]:
    """The data, and its MX scales or None."""
    return split_pair(operation, "q", q) if isinstance(q, (tuple, list)) else (q, None)


def describe_prefill(
    plan: Plan,
    q: View,
    q_scales: View | None,
    data: View,
    scales: View,
    weights: View,
    starts: View,
    ends: View,
    max_length: int | None,
) -> Problem:
    name = plan.operation
    q, q_scales = _describe_queries(plan, q, q_scales, "[queries, heads, head size]", 3)
    keys = describe_matrix(plan, data, scales, q_scales is not None, is_fp4(q))
    _check_agreement(name, q, keys, weights)
    rows = q.shape[0]
    longest = keys.capacity if max_length is None else min(check_length(name, "max_length", max_length), keys.capacity)
    bounds = Bounds(
        row_bounds(name, "starts", starts, rows), row_bounds(name, "ends", ends, rows), keys.capacity, longest
    )
    return Problem(q, weights, keys, bounds, 1, q_scales)


def describe_paged(
    plan: Plan,
    q: View,
    q_scales: View | None,
    cache: View,
    weights: View,
    lengths: View,
    page_table: View,
    max_length: int | None,
) -> Problem:
    name = plan.operation
    q, q_scales = _describe_queries(plan, q, q_scales, "[requests, queries, heads, head size]", 4)
    keys = describe_cache(name, cache, page_table, is_fp4(q))
    _check_agreement(name, q, keys, weights)
    requests, queries = q.shape[:2]
    if page_table.shape[0] != requests:
        raise bad_argument(name, "page_table", f"have {requests} rows like q", f"shape {list(page_table.shape)}")
    check_dtype(name, "lengths", lengths.dtype, INDEX_DTYPES)
    if lengths.shape not in ((requests, queries), (requests,)):
        raise bad_argument(name, "lengths", f"have shape {[requests, queries]} or {[requests]}", list(lengths.shape))
    limit = keys.capacity if max_length is None else min(check_length(name, "max_length", max_length), keys.capacity)
    check_lengths(name, "the rows of q, and the keys of a row of page_table,", (requests * queries, limit))
    ends = lengths._replace(shape=(requests, queries), strides=(*lengths.strides, 0)[:2])
    bounds = Bounds(None, ends, limit, limit, staggered=lengths.ndim == 1)
    q, weights = plan.flatten("q", q, keep=2), plan.flatten("weights", weights)
    return Problem(q, weights, keys, bounds, max(queries, 1), q_scales and plan.flatten(Q_SCALES, q_scales))


def row_bounds(operation: str, name: str, view: View, rows: int) -> View:
    check_dtype(operation, name, view.dtype, INDEX_DTYPES)
    if view.shape != (rows,):
        raise bad_argument(operation, name, f"have shape {[rows]}, one for each row", list(view.shape))
    return view._replace(shape=(rows, 1), strides=(*view.strides, 0))


def check_length(operation: str, name: str, value: int, most: int = MAX_LENGTH) -> int:
    if not (is_number(value) and 0 <= value <= most and value == int(value)):
        raise bad_argument(operation, name, f"be an integer from 0 to {most}", repr(value))
    return int(value)


def _describe_queries(plan: Plan, q: View, scales: View | None, axes: str, ndim: int) -> tuple[View, View | None]:
    name = plan.operation
    if not is_fp4(q):
        check_dtype(name, "q", q.dtype, (FP8,))
    elif scales is None:
        raise bad_argument(name, "q", "be FP8, or a pair of FP4 data and MX scales", f"{q.dtype} with no scales")
    if q.ndim != ndim:
        raise bad_argument(name, "q", f"have shape {axes}", list(q.shape))
    check_lengths(name, "q", q.shape)
    if scales is not None and scales.dtype == torch.float32:
        raise bad_argument(name, Q_SCALES, "be MX scales, as a head's FP32 scale belongs in weights", scales.dtype)
    return q.as_bytes() if is_fp4(q) else q, scales and describe_words(plan, "q", q, scales)


def _check_agreement(operation: str, q: View, keys: Keys, weights: View) -> None:
    if q.shape[-1] != keys.data.shape[2]:
        in_bytes = f", in {keys.data.shape[2]} bytes" if keys.is_fp4 else ""
        expected = f"have the keys' head size of {keys.head_size}{in_bytes}"
        raise bad_argument(operation, "q", expected, f"shape {list(q.shape)}")
    check_dtype(operation, "weights", weights.dtype, FLOAT_DTYPES)
    flat = (q.shape[0] * (q.shape[1] if q.ndim == 4 else 1), q.shape[-2])
    if weights.shape not in (flat, q.shape[:-1]):
        expected = f"have shape {list(flat)} for q of shape {list(q.shape)}"
        raise bad_argument(operation, "weights", expected, list(weights.shape))
