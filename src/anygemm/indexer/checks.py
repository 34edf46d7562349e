"""The checks that the indexer's logits and top-k share, for keys in a matrix and in pages."""

from anygemm.core.errors import bad_argument
from anygemm.core.formats import FLOAT_DTYPES, FP8, INDEX_DTYPES, MAX_LENGTH, check_dtype, check_lengths
from anygemm.core.settings import is_number
from anygemm.core.views import View
from anygemm.indexer.keys import Keys, describe_cache, describe_matrix
from anygemm.indexer.problem import Bounds, Problem
from anygemm.runtime.plan import Plan

PREFILL_TENSORS = ("q", "the data of keys", "the scales of keys", "weights", "starts", "ends")
PAGED_TENSORS = ("q", "cache", "weights", "lengths", "page_table")


def describe_prefill(
    plan: Plan, q: View, data: View, scales: View, weights: View, starts: View, ends: View, max_length: int | None
) -> Problem:
    name = plan.operation
    keys = describe_matrix(plan, data, scales)
    _check_queries(name, q, "[queries, heads, head size]", 3, keys, weights)
    rows = q.shape[0]
    longest = keys.capacity if max_length is None else min(check_length(name, "max_length", max_length), keys.capacity)
    bounds = Bounds(
        row_bounds(name, "starts", starts, rows), row_bounds(name, "ends", ends, rows), keys.capacity, longest
    )
    return Problem(q, weights, keys, bounds, 1)


def describe_paged(
    plan: Plan, q: View, cache: View, weights: View, lengths: View, page_table: View, max_length: int | None
) -> Problem:
    name = plan.operation
    keys = describe_cache(name, cache, page_table)
    _check_queries(name, q, "[requests, queries, heads, head size]", 4, keys, weights)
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
    return Problem(plan.flatten("q", q, keep=2), plan.flatten("weights", weights), keys, bounds, max(queries, 1))


def row_bounds(operation: str, name: str, view: View, rows: int) -> View:
    check_dtype(operation, name, view.dtype, INDEX_DTYPES)
    if view.shape != (rows,):
        raise bad_argument(operation, name, f"have shape {[rows]}, one for each row", list(view.shape))
    return view._replace(shape=(rows, 1), strides=(*view.strides, 0))


def check_length(operation: str, name: str, value: int, most: int = MAX_LENGTH) -> int:
    if not (is_number(value) and 0 <= value <= most and value == int(value)):
        raise bad_argument(operation, name, f"be an integer from 0 to {most}", repr(value))
    return int(value)


def _check_queries(operation: str, q: View, axes: str, ndim: int, keys: Keys, weights: View) -> None:
    check_dtype(operation, "q", q.dtype, (FP8,))
    if q.ndim != ndim:
        raise bad_argument(operation, "q", f"have shape {axes}", list(q.shape))
    if q.shape[-1] != keys.data.shape[2]:
        expected = f"have the keys' head size of {keys.data.shape[2]}"
        raise bad_argument(operation, "q", expected, f"shape {list(q.shape)}")
    check_lengths(operation, "q", q.shape)
    check_dtype(operation, "weights", weights.dtype, FLOAT_DTYPES)
    flat = (q.shape[0] * (q.shape[1] if ndim == 4 else 1), q.shape[-2])
    if weights.shape not in (flat, q.shape[:-1]):
        expected = f"have shape {list(flat)} for q of shape {list(q.shape)}"
        raise bad_argument(operation, "weights", expected, list(weights.shape))
