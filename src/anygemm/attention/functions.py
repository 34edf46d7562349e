"""`sparse_attention`: its checks and its plan."""

import math
from typing import Any, NamedTuple

import torch

from anygemm.attention.backends import BACKENDS
from anygemm.attention.checks import TAIL, check_sinks, describe_list, describe_queries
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
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    latent: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    *,
    value_size: int = 512,
    lengths: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    extra_latent: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
    extra_lengths: torch.Tensor | None = None,
) -> Attended:
    """Compute `softmax(scale * q[t] @ keys.T) @ keys[:, :value_size]` for each t, with `keys = latent[indices[t]]`.

    Any shape works. The fastest kernel takes a width of up to 576 and a value size of up to 512, in contiguous,
    aligned slots whose width and strides are multiples of 16. Other calls log a warning.

    Args:
        q: [tokens, heads, width] in BF16 or FP16, or its first and its last columns apart, as MLA makes them.
        latent: [slots, width] or [pages, page size, width] in q's dtype, with or without an axis of 1 before the last.
            Or, for BF16 queries, FP8 records in uint8, as `store_latent` writes them: 656 bytes for a width of 576,
            or 584 for 512. It is read in place. All heads share it, and a slot that is not chosen may hold anything.
        indices: [tokens, k] or [tokens, 1, k], int32 or int64: `page * page size + position in the page`. One that is
            no slot, such as -1, is skipped, and a repeated one counts twice.
        scale: The factor on the scores.
        value_size: How many of a slot's first columns are also its value.
        lengths: [tokens], int32 or int64. Only so many of a token's first indices count.
        sinks: [heads] in FP32: the score of one more key, whose value is zero. `scale` does not apply to it.
        extra_latent: A second cache of the same kind of slot, in pages of any size.
        extra_indices: Its slots, which join the same softmax.
        extra_lengths: As `lengths`, for `extra_indices`.

    Returns:
        `out` in q's dtype and `lse` in FP32, both contiguous. `lse` leaves the sink out, as FlashMLA's does. A token
        with no keys gets zeros and -inf.
    """
    first, tail = q if isinstance(q, tuple) and len(q) == 2 else (q, None)
    tensors = first, tail, latent, indices, lengths, sinks, extra_latent, extra_indices, extra_lengths
    return Attended(*_sparse_attention(tensors, scale, value_size))


def _plan_sparse_attention(
    plan: Plan,
    first: View,
    tail: View | None,
    latent: View,
    indices: View,
    lengths: View | None,
    sinks: View | None,
    extra_latent: View | None,
    extra_indices: View | None,
    extra_lengths: View | None,
    scale: float,
    value_size: int,
) -> tuple[View, View]:
    name = plan.operation
    q = describe_queries(name, first, tail)
    lists, width = [describe_list(name, "", q, latent, indices, lengths)], q.shape[2]
    if extra_latent and extra_indices:
        check_dtype(name, "extra_latent", extra_latent.dtype, (latent.dtype,))
        lists.append(describe_list(name, "extra_", q, extra_latent, extra_indices, extra_lengths))
        check_lengths(name, "indices and extra_indices together", [sum(each.indices.shape[1] for each in lists)])
    elif extra_latent or extra_indices or extra_lengths:
        raise bad_argument(
            name, "extra_indices" if extra_latent else "extra_latent", "be given for a second list", None
        )
    if sinks:
        check_sinks(name, sinks, q)
    if not (is_number(scale) and abs(scale) <= _LARGEST_SCALE):
        raise bad_argument(name, "scale", f"be a number of magnitude at most {_LARGEST_SCALE}", repr(scale))
    if not (is_number(value_size) and 0 <= value_size <= width and value_size == int(value_size)):
        raise bad_argument(name, "value_size", f"be an integer from 0 to the width of {width}", repr(value_size))

    out, lse = _results(plan, first, int(value_size))
    filled = tuple(each for each in lists if each.indices.numel and each.cache.slots)
    problem = Problem(q, filled or tuple(lists), sinks, out, lse, float(scale))
    backend = plan.choose(BACKENDS, lambda each: each.refusal(problem) if filled else None)
    if lse.numel == 0:
        return out, lse
    if filled and tail and backend.reads_parts(first, tail):
        backend.plan_attention(plan, problem._replace(q=first, q_tail=tail))
    elif filled:
        backend.plan_attention(plan, problem._replace(q=_plan_join(plan, q, first, tail)) if tail else problem)
    else:
        plan.compute("write zeros, as there are no keys", torch.Tensor.zero_, out)
        plan.compute("write -inf as their log-sum-exp", torch.Tensor.fill_, lse, -math.inf)
    return out, lse


def _plan_join(plan: Plan, q: View, first: View, tail: View) -> View:
    joined = plan.allocate(q.shape, q.dtype)
    plan.compute("join the parts of q", lambda out, *parts: torch.cat(parts, 2, out=out), joined, first, tail)
    return joined


def _results(plan: Plan, q: View, *rest: Any) -> tuple[View, View]:
    (tokens, heads, _), value_size = q.shape, rest[-1]
    return plan.allocate((tokens, heads, value_size), q.dtype), plan.allocate((tokens, heads), torch.float32)


_OPTIONAL = ("lengths", "sinks", "extra_latent", "extra_indices", "extra_lengths")
_sparse_attention = Operation(
    "sparse_attention",
    ("q", TAIL, "latent", "indices", *_OPTIONAL),
    _plan_sparse_attention,
    (TAIL, *_OPTIONAL),
    results=_results,
)
