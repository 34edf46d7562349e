"""`sparse_attention`: its checks and its plan."""

import math
from typing import NamedTuple

import torch

from anygemm.attention.backends import BACKENDS
from anygemm.attention.checks import check_queries, describe_indices, describe_latent
from anygemm.attention.problem import Problem
from anygemm.core.checks import is_number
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

    Any shape works. The fastest kernel takes a width of up to 576 and a value size of up to 512, in contiguous,
    aligned slots whose width and stride are multiples of 16. Other calls log a warning.

    Args:
        q: [tokens, heads, width] in BF16 or FP16.
        latent: [slots, width] or [slots, 1, width], of q's dtype. All heads share it, and a slot that is not chosen
            may hold anything.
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
    check_queries(name, q)
    latent, indices, width = describe_latent(name, latent, q), describe_indices(name, indices, q), q.shape[2]
    if not (is_number(scale) and abs(scale) <= _LARGEST_SCALE):
        raise bad_argument(name, "scale", f"be a number of magnitude at most {_LARGEST_SCALE}", repr(scale))
    if not (is_number(value_size) and 0 <= value_size <= width and value_size == int(value_size)):
        raise bad_argument(name, "value_size", f"be an integer from 0 to the width of {width}", repr(value_size))

    out, lse = _results(plan, q, latent, indices, scale, int(value_size))
    problem = Problem(q, latent, indices, out, lse, float(scale))
    backend = plan.choose(BACKENDS, lambda each: each.refusal(problem))
    if lse.numel == 0:
        return out, lse
    if indices.numel and latent.shape[0]:
        backend.plan_attention(plan, problem)
    else:
        plan.compute("write zeros, as there are no keys", torch.Tensor.zero_, out)
        plan.compute("write -inf as their log-sum-exp", torch.Tensor.fill_, lse, -math.inf)
    return out, lse


def _results(plan: Plan, q: View, _latent: View, _indices: View, _scale: float, value_size: int) -> tuple[View, View]:
    tokens, heads, _ = q.shape
    return plan.allocate((tokens, heads, value_size), q.dtype), plan.allocate((tokens, heads), torch.float32)


_sparse_attention = Operation("sparse_attention", ("q", "latent", "indices"), _plan_sparse_attention, results=_results)
