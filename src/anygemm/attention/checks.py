"""The checks of attention's tensors. Each gives the view that back ends take."""

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.views import View


def check_queries(operation: str, q: View) -> None:
    check_dtype(operation, "q", q.dtype, (torch.bfloat16, torch.float16))
    if q.ndim != 3:
        raise bad_argument(operation, "q", "have shape [tokens, heads, width]", list(q.shape))
    check_lengths(operation, "q", (q.shape[0] * q.shape[1], q.shape[2]))


def describe_latent(operation: str, latent: View, q: View) -> View:
    """The cache as [slots, width]. Outside the back ends, only this knows how a slot is stored."""
    check_dtype(operation, "latent", latent.dtype, (q.dtype,))
    matrix, width = _without_head_axis(latent), q.shape[2]
    if matrix.ndim != 2 or matrix.shape[1] != width:
        expected = f"have shape [slots, {width}] or [slots, 1, {width}] for q of shape {list(q.shape)}"
        raise bad_argument(operation, "latent", expected, list(latent.shape))
    check_lengths(operation, "latent", matrix.shape)
    return matrix


def describe_indices(operation: str, indices: View, q: View) -> View:
    """The chosen slots as [tokens, k]."""
    check_dtype(operation, "indices", indices.dtype, INDEX_DTYPES)
    matrix, tokens = _without_head_axis(indices), q.shape[0]
    if matrix.ndim != 2 or matrix.shape[0] != tokens:
        expected = f"have shape [{tokens}, k] or [{tokens}, 1, k] for q of shape {list(q.shape)}"
        raise bad_argument(operation, "indices", expected, list(indices.shape))
    check_lengths(operation, "indices", matrix.shape)
    return matrix


def _without_head_axis(view: View) -> View:
    """Engines keep an axis for MLA's single key head."""
    if view.ndim == 3 and view.shape[1] == 1:
        return view._replace(shape=view.shape[::2], strides=view.strides[::2])
    return view
