"""`sparse_attention`: its checks and its plan."""

import math
from typing import NamedTuple

import torch

from anygemm.attention.backends import reference
from anygemm.attention.backends.portable import launch as portable
from anygemm.attention.problem import Problem
from anygemm.core.checks import check_dtype, check_lengths, is_number
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_LARGEST_SCALE = 1e38  # Still finite in FP32 once it is in base 2.


class Attended(NamedTuple):
    """The result of attention, and what it takes to merge that with attention over other keys."""

    out: torch.Tensor  # [tokens, heads, value size]
    lse: torch.Tensor  # [tokens, heads]: the natural log of the sum of exp(score).


def sparse_attention(
    q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor, scale: float, *, value_size: int = 512
) -> Attended:
    """Compute `softmax(scale * q[t] @ keys.T) @ keys[:, :value_size]` for each t, with `keys = latent[indices[t]]`.

    Args:
        q: [tokens, heads, width] in BF16 or FP16.
        latent: [slots, width] or [slots, 1, width], of q's dtype. A slot that is not chosen may hold anything.
        indices: [tokens, k] or [tokens, 1, k], int32 or int64. One that is no slot, such as -1, is skipped, and a
            repeated one counts twice.
        scale: The factor on the scores.
        value_size: How many of a slot's first columns are also its value.

    Returns:
        `out` in q's dtype and `lse` in FP32, both contiguous. A token with no keys gets zeros and -inf.
    """
    return Attended(*_sparse_attention((q, latent, indices), scale, value_size))


def _plan_sparse_attention(
    plan: Plan, q: View, latent: View, indices: View, scale: float, value_size: int
) -> tuple[View, View]:
    name = plan.operation
    check_dtype(name, "q", q.dtype, (torch.bfloat16, torch.float16))
    check_dtype(name, "latent", latent.dtype, (q.dtype,))
    check_dtype(name, "indices", indices.dtype, (torch.int32, torch.int64))
    if q.ndim != 3:
        raise bad_argument(name, "q", "have shape [tokens, heads, width]", list(q.shape))
    tokens, heads, width = q.shape
    keys, chosen = _without_head_axis(latent), _without_head_axis(indices)
    if keys.ndim != 2 or keys.shape[1] != width:
        expected = f"have shape [slots, {width}] or [slots, 1, {width}] for q of shape {list(q.shape)}"
        raise bad_argument(name, "latent", expected, list(latent.shape))
    if chosen.ndim != 2 or chosen.shape[0] != tokens:
        expected = f"have shape [{tokens}, k] or [{tokens}, 1, k] for q of shape {list(q.shape)}"
        raise bad_argument(name, "indices", expected, list(indices.shape))
    check_lengths(name, "q", (tokens * heads, width))
    check_lengths(name, "latent", keys.shape)
    check_lengths(name, "indices", chosen.shape)
    if not (is_number(scale) and abs(scale) <= _LARGEST_SCALE):
        raise bad_argument(name, "scale", f"be a number of magnitude at most {_LARGEST_SCALE}", repr(scale))
    if not (is_number(value_size) and 0 <= value_size <= width and value_size == int(value_size)):
        raise bad_argument(name, "value_size", f"be an integer from 0 to the width of {width}", repr(value_size))

    out, lse = _results(plan, q, latent, indices, scale, int(value_size))
    if lse.numel == 0:
        return out, lse
    if chosen.numel == 0 or keys.shape[0] == 0:
        plan.compute("write the sum of no values", torch.Tensor.zero_, out)
        plan.compute("write the log of no weight", torch.Tensor.fill_, lse, -math.inf)
    elif plan.backend == "reference":
        plan.compute("gather and attend in PyTorch", reference.attend, q, keys, chosen, out, lse, float(scale))
    else:
        portable.plan_attention(plan, Problem(q, keys, chosen, out, lse, float(scale)))
    return out, lse


def _results(plan: Plan, q: View, _latent: View, _indices: View, _scale: float, value_size: int) -> tuple[View, View]:
    tokens, heads, _ = q.shape
    return plan.allocate((tokens, heads, value_size), q.dtype), plan.allocate((tokens, heads), torch.float32)


def _without_head_axis(view: View) -> View:
    """Engines keep an axis for the one key head."""
    if view.ndim == 3 and view.shape[1] == 1:
        return view._replace(shape=view.shape[::2], strides=view.strides[::2])
    return view


_sparse_attention = Operation("sparse_attention", ("q", "latent", "indices"), _plan_sparse_attention, results=_results)
