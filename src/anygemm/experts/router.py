"""`route`, which chooses each token's experts: its checks and its plan."""

from typing import Any

import torch

from anygemm.core.checks import check_count, check_dtype, check_flag, check_fp32, check_lengths
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.experts.backends import BACKENDS
from anygemm.experts.records import Router
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

SCORINGS = ("softmax", "sigmoid")
MAX_ROUTED_EXPERTS = 16384  # A CTA keeps a token's logits in its registers.


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choose the experts with the highest scores for each token, and weight them by those scores in FP32.

    Ties go to the lowest id, and NaN ranks highest, as in `torch.topk`. So a token's ids are valid and distinct
    whatever its logits hold, and a NaN shows in its weights.

    Args:
        logits: [..., experts], in BF16, FP16 or FP32, with at most 16384 experts.
        top_k: The experts that a token gets.
        scoring: "softmax" over all experts, or "sigmoid".
        bias: [experts], in a float type. It is added to the scores for choosing, and not for weighting.
        groups: Splits the experts into this many equal runs. A group ranks by its best score, or with a `bias` by the
            sum of its best two.
        top_groups: The best groups, to which a token's experts are limited. Several `groups` need it.
        renormalize: Divide a token's weights by their sum plus 1e-20.
        scale: A last factor on the weights.
        is_padding: [...], bool. These tokens get ids of -1, which `moe` skips, and weights of 0.

    Returns:
        `topk_ids` in int32 and `topk_weights` in FP32, both [..., top_k] with the best expert first.
    """
    ids, weights = _route((logits, bias, is_padding), top_k, scoring, groups, top_groups, renormalize, scale)
    return ids, weights


def _allocate_choices(
    plan: Plan, logits: View, _bias: View | None, _padding: View | None, top_k: int, *_: Any
) -> tuple[View, ...]:
    return tuple(plan.allocate((*logits.shape[:-1], top_k), dtype) for dtype in (torch.int32, torch.float32))


def _plan_route(
    plan: Plan, logits: View, bias: View | None, is_padding: View | None, *options: Any
) -> tuple[View, ...]:
    name, backend = plan.operation, plan.choose(BACKENDS)
    check_dtype(name, "logits", logits.dtype, FLOAT_DTYPES)
    if logits.ndim == 0 or not 0 < logits.shape[-1] <= MAX_ROUTED_EXPERTS:
        expected = f"have from 1 to {MAX_ROUTED_EXPERTS} experts along the last axis"
        raise bad_argument(name, "logits", expected, f"shape {list(logits.shape)}")
    for label, view, dtypes, shape in (
        ("bias", bias, FLOAT_DTYPES, logits.shape[-1:]),
        ("is_padding", is_padding, (torch.bool,), logits.shape[:-1]),
    ):
        if view is not None:
            check_dtype(name, label, view.dtype, dtypes)
            if view.shape != shape:
                raise bad_argument(name, label, f"have shape {list(shape)}", list(view.shape))
    router = _describe_router(name, logits.shape[-1], *options)
    check_lengths(name, "logits", (logits.numel // logits.shape[-1],))
    results = _allocate_choices(plan, logits, None, None, router.top_k)
    if logits.numel:
        column = is_padding and is_padding._replace(shape=(*is_padding.shape, 1), strides=(*is_padding.strides, 1))
        inputs = plan.flatten("logits", logits), bias, column and plan.flatten("is_padding", column)
        backend.plan_route(plan, router, *inputs, *(plan.flatten("the result", view) for view in results))
    return results


def _describe_router(
    name: str, experts: int, top_k: int, scoring: str, groups: int, top_groups: Any, renormalize: bool, scale: float
) -> Router:
    top_k, groups = check_count(name, "top_k", top_k, 1), check_count(name, "groups", groups, 1)
    top_groups = check_count(name, "top_groups", 1 if top_groups is None and groups == 1 else top_groups, 1)
    if scoring not in SCORINGS:
        raise bad_argument(name, "scoring", f"be {' or '.join(map(repr, SCORINGS))}", repr(scoring))
    if experts % groups:
        raise bad_argument(name, "groups", f"divide the {experts} experts", groups)
    if top_groups > groups:
        raise bad_argument(name, "top_groups", f"be at most groups, which is {groups}", top_groups)
    if top_k > (candidates := experts // groups * top_groups):
        raise bad_argument(name, "top_k", f"be at most the {candidates} experts that a token may choose from", top_k)
    check_fp32(name, "scale", scale)
    if top_groups == groups:
        groups = top_groups = 1
    return Router(top_k, scoring, groups, top_groups, check_flag(name, "renormalize", renormalize), float(scale))


_route = Operation(
    "route", ("logits", "bias", "is_padding"), _plan_route, optional=("bias", "is_padding"), results=_allocate_choices
)
