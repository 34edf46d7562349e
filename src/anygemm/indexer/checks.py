"""The checks that the indexer's logits and top-k share, for keys in a matrix and in pages."""

from collections.abc import Sequence
from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_lengths, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import split_pair
from anygemm.core.views import MAX_LENGTH, View
from anygemm.formats.records import ELEMENTS
from anygemm.indexer.formats import KEY_FORMAT_FOR_QUERIES, infer_query_format, packed_mx_scales
from anygemm.indexer.keys import Keys, describe_cache, describe_matrix
from anygemm.indexer.problem import Bounds, Problem, Queries
from anygemm.runtime.plan import Plan

QueryArgument = torch.Tensor | Sequence[torch.Tensor | None]  # The data alone, or a pair with its scales.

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
    queries = _describe_queries(plan, q, q_scales, "[queries, heads, head size]", 3)
    keys = describe_matrix(plan, data, scales, KEY_FORMAT_FOR_QUERIES[queries.format])
    _check_head_size_and_weights(name, q, keys, weights)
    rows = q.shape[0]
    longest = keys.capacity if max_length is None else min(check_length(name, "max_length", max_length), keys.capacity)
    bounds = Bounds(
        row_bounds(name, "starts", starts, rows), row_bounds(name, "ends", ends, rows), keys.capacity, longest
    )
    return Problem(queries, weights, keys, bounds, 1)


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
    q, q_scales, q_format = _describe_queries(plan, q, q_scales, "[requests, queries, heads, head size]", 4)
    keys = describe_cache(name, cache, KEY_FORMAT_FOR_QUERIES[q_format], page_table)
    _check_head_size_and_weights(name, q, keys, weights)
    requests, queries = q.shape[:2]
    if page_table.shape[0] != requests:
        raise bad_argument(name, "page_table", f"have {requests} rows like q", f"shape {list(page_table.shape)}")
    check_dtype(name, "lengths", lengths.dtype, INDEX_DTYPES)
    if lengths.shape not in ((requests, queries), (requests,)):
        raise bad_argument(name, "lengths", f"have shape {[requests, queries]} or {[requests]}", list(lengths.shape))
    limit = keys.capacity if max_length is None else min(check_length(name, "max_length", max_length), keys.capacity)
    check_lengths(name, "the rows of q, and the keys of a row of page_table,", (requests * queries, limit))
    ends = lengths._replace(shape=(requests, queries), strides=(*lengths.strides, 0)[:2])
    bounds = Bounds(None, ends, limit, limit, causal=lengths.ndim == 1)
    q, weights = plan.flatten("q", q, keep=2), plan.flatten("weights", weights)
    q_scales = q_scales and plan.flatten(Q_SCALES, q_scales)
    return Problem(Queries(q, q_scales, q_format), weights, keys, bounds, max(queries, 1))


def row_bounds(operation: str, name: str, view: View, rows: int) -> View:
    """Check a start or an end for each row, and view them as `Bounds` does: as requests of one query."""
    check_dtype(operation, name, view.dtype, INDEX_DTYPES)
    if view.shape != (rows,):
        raise bad_argument(operation, name, f"have shape {[rows]}, one for each row", list(view.shape))
    return view._replace(shape=(rows, 1), strides=(*view.strides, 0))


def check_length(operation: str, name: str, value: int, most: int = MAX_LENGTH) -> int:
    if not (is_number(value) and 0 <= value <= most and value == int(value)):
        raise bad_argument(operation, name, f"be an integer from 0 to {most}", repr(value))
    return int(value)


def _describe_queries(plan: Plan, q: View, scales: View | None, axes: str, ndim: int) -> Queries:
    name = plan.operation
    q_format = infer_query_format(name, q, scales)
    if q.ndim != ndim:
        raise bad_argument(name, "q", f"have shape {axes}", list(q.shape))
    check_lengths(name, "q", q.shape)
    if scales is None:
        return Queries(q, None, q_format)
    if scales.dtype == torch.float32:
        raise bad_argument(name, Q_SCALES, "be MX scales, as a head's FP32 scale belongs in weights", scales.dtype)
    data = q._replace(dtype=ELEMENTS[q_format.element].planned_as)
    return Queries(data, packed_mx_scales(plan, "q", q, scales, q_format), q_format)


def _check_head_size_and_weights(operation: str, q: View, keys: Keys, weights: View) -> None:
    if q.shape[-1] != keys.data.shape[2]:
        in_bytes = f", in {keys.data.shape[2]} bytes" if keys.format.values_per_item > 1 else ""
        expected = f"have the keys' head size of {keys.head_size}{in_bytes}"
        raise bad_argument(operation, "q", expected, f"shape {list(q.shape)}")
    check_dtype(operation, "weights", weights.dtype, FLOAT_DTYPES)
    flat = (q.shape[0] * (q.shape[1] if q.ndim == 4 else 1), q.shape[-2])
    if weights.shape not in (flat, q.shape[:-1]):
        expected = f"have shape {list(flat)} for q of shape {list(q.shape)}"
        raise bad_argument(operation, "weights", expected, list(weights.shape))
