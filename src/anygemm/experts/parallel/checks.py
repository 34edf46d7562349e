"""The checks of a call's arguments against its group's configuration."""

from typing import Any, NamedTuple

import torch

from anygemm.core.checks import check_dtype
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.local import describe_layer
from anygemm.experts.parallel.config import SCALE_BLOCK, GroupConfig
from anygemm.experts.routing import check_topk_weights, describe_routing
from anygemm.experts.weights import Experts
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.functions import describe_tokens
from anygemm.formats.operands import Operand, shape_of
from anygemm.runtime.plan import Plan


class DispatchInput(NamedTuple):
    """The arguments of `dispatch`: tensors in a call, and their `View`s in a planner."""

    x: Any
    x_scales: Any
    topk_ids: Any
    topk_weights: Any


DISPATCH_INPUT_NAMES = ("x", "the scales of x", "topk_ids", "topk_weights")


class LocalTokens(NamedTuple):
    """A rank's own tokens, as checked matrices."""

    x: View | Operand
    topk_ids: View
    topk_weights: View


def describe_dispatch(plan: Plan, config: GroupConfig, views: DispatchInput, masked: bool = False) -> LocalTokens:
    """If `masked`, a token's repeats of an id become one slot, so that an expert gets at most a row a token."""
    name, (x, x_scales, ids, weights) = plan.operation, views
    pair = describe_tokens(name, x, x_scales)
    if config.is_bf16 or pair:
        check_dtype(name, "the data of x", x.dtype, (config.dtype,))
    if x.shape[-1] != config.hidden:
        raise bad_argument(name, "x", f"have {config.hidden} columns like the group", shape_of(x))
    if pair and pair.block[-1] < min(SCALE_BLOCK, config.hidden):
        expected = f"cover at least {SCALE_BLOCK} columns each, as tokens travel in such blocks"
        raise bad_argument(name, "the scales of x", expected, f"blocks of {pair.block[-1]}")
    flat_ids = describe_routing(plan, x, ids, None, config.local_experts).topk_ids
    check_topk_weights(name, weights, "topk_ids", ids)
    tokens, top_k = flat_ids.shape
    if top_k != config.top_k:
        raise bad_argument(name, "topk_ids", f"have {config.top_k} columns like the group", shape_of(ids))
    if tokens > config.capacity:
        expected = f"have at most {config.capacity} tokens, the group's capacity"
        raise bad_argument(name, "x", expected, f"{tokens} tokens")
    flat_x = flatten_operand(plan, "x", pair) if pair and tokens else plan.flatten("x", x)
    routing = flat_ids, plan.flatten("topk_weights", weights)
    if masked and tokens:
        merged = plan.allocate(flat_ids.shape, ids.dtype), plan.allocate(flat_ids.shape, torch.float32)
        plan.compute("merge each token's repeated ids", _merge_repeats, *routing, *merged)
        routing = merged
    return LocalTokens(flat_x, *routing)


def describe_parallel_layer(
    plan: Plan, config: GroupConfig, views: LayerTensors, options: LayerOptions
) -> tuple[LocalTokens, Experts]:
    name = plan.operation
    if views.expert_map is not None:
        expected = "be None with a group, whose rank r has the r-th range of ids"
        raise bad_argument(name, "expert_map", expected, "a tensor")
    tokens = describe_dispatch(plan, config, DispatchInput(views.x, views.x_scales, views.topk_ids, views.topk_weights))
    experts = describe_layer(plan, views, options)
    if views.w13.shape[0] != config.local_experts or not views.w13.numel:
        share = f"{config.local_experts} of the group's {config.global_experts} experts"
        raise bad_argument(name, "w13", f"hold {share}, none of them empty", shape_of(views.w13))
    if experts.is_bf16 != config.is_bf16:
        expected = "be in BF16 exactly if the group was built with token_dtype=torch.bfloat16"
        raise bad_argument(name, "w13", expected, f"{views.w13.dtype} in a group for {config.dtype}")
    return tokens, experts


def _merge_repeats(ids: torch.Tensor, weights: torch.Tensor, kept: torch.Tensor, sums: torch.Tensor) -> None:
    is_same = ids[:, :, None] == ids[:, None, :]
    kept.copy_(ids.masked_fill(is_same.tril(-1).any(2), -1))
    sums.copy_(torch.where(is_same, weights[:, None, :].float(), 0).sum(2))
