"""The checks of attention's tensors, and the description of them that back ends take."""

import torch

from anygemm.attention.caches import Cache, describe_records, describe_rows
from anygemm.attention.problem import KeyList
from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.views import View, row_major

TAIL = "the second part of q"


def describe_queries(operation: str, q: View, tail: View | None) -> View:
    """With a `tail`, what the two would be if they were joined."""
    check_dtype(operation, "q", q.dtype, (torch.bfloat16, torch.float16))
    if q.ndim != 3:
        raise bad_argument(operation, "q", "have shape [tokens, heads, width]", list(q.shape))
    if tail:
        check_dtype(operation, TAIL, tail.dtype, (q.dtype,))
        if tail.ndim != 3 or tail.shape[:2] != q.shape[:2]:
            raise bad_argument(operation, TAIL, f"have shape [{q.shape[0]}, {q.shape[1]}, columns]", list(tail.shape))
        shape = (*q.shape[:2], q.shape[2] + tail.shape[2])
        q = View(q.slot, shape, row_major(shape), q.dtype)
    check_lengths(operation, "q", (q.shape[0] * q.shape[1], q.shape[2]))
    return q


def check_sinks(operation: str, sinks: View, q: View) -> None:
    check_dtype(operation, "sinks", sinks.dtype, (torch.float32,))
    if sinks.shape != q.shape[1:2]:
        raise bad_argument(operation, "sinks", f"have shape {[q.shape[1]]}, one for each head", list(sinks.shape))


def describe_list(operation: str, prefix: str, q: View, latent: View, indices: View, lengths: View | None) -> KeyList:
    """`prefix` starts the names of the list's arguments."""
    cache = _describe_latent(operation, f"{prefix}latent", latent, q)
    indices = _describe_indices(operation, f"{prefix}indices", indices, q)
    if lengths is not None:
        check_dtype(operation, f"{prefix}lengths", lengths.dtype, INDEX_DTYPES)
        if lengths.shape != q.shape[:1]:
            expected = f"have shape {[q.shape[0]]}, one for each token"
            raise bad_argument(operation, f"{prefix}lengths", expected, list(lengths.shape))
    return KeyList(cache, indices, lengths)


def _describe_latent(operation: str, name: str, latent: View, q: View) -> Cache:
    check_dtype(operation, name, latent.dtype, (q.dtype, torch.uint8))
    width = q.shape[2]
    if latent.dtype == q.dtype:
        if latent.shape[-1:] != (width,):
            expected = f"have shape [slots, {width}] or [pages, page size, {width}] for q of shape {list(q.shape)}"
            raise bad_argument(operation, name, expected, list(latent.shape))
        return describe_rows(operation, name, latent)
    cache = describe_records(operation, name, latent)
    if (q.dtype, width) != (torch.bfloat16, cache.width):
        expected = f"have dtype {torch.bfloat16} and a width of {cache.width} for records of {latent.shape[-1]} bytes"
        raise bad_argument(operation, "q", expected, f"{q.dtype} of shape {list(q.shape)}")
    return cache


def _describe_indices(operation: str, name: str, indices: View, q: View) -> View:
    """The chosen slots as [tokens, k]."""
    check_dtype(operation, name, indices.dtype, INDEX_DTYPES)
    matrix, tokens = indices, q.shape[0]
    if indices.ndim == 3 and indices.shape[1] == 1:  # Engines keep an axis for MLA's single key head.
        matrix = indices._replace(shape=indices.shape[::2], strides=indices.strides[::2])
    if matrix.ndim != 2 or matrix.shape[0] != tokens:
        expected = f"have shape [{tokens}, k] or [{tokens}, 1, k] for q of shape {list(q.shape)}"
        raise bad_argument(operation, name, expected, list(indices.shape))
    check_lengths(operation, name, matrix.shape)
    return matrix
