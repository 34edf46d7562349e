"""What the ranks of a group agree on, and the checks of a call against it."""

from typing import NamedTuple

import torch

from anygemm.core.activations import Activation
from anygemm.core.checks import check_dtype
from anygemm.core.dtypes import FP8
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.experts.permutation import ROW_SCHEME, check_routing_weights
from anygemm.experts.routing import describe_choices
from anygemm.experts.steps import Arguments, Experts, Orders, describe_experts
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.functions import describe_tokens
from anygemm.formats.operands import Operand, shape_of
from anygemm.gemm.problem import Unscaled
from anygemm.runtime.plan import Plan

BLOCK = ROW_SCHEME.block[1]  # Columns that share a scale.
SUM_DTYPE = torch.bfloat16  # In which a token's sum over one rank's experts returns.
ROW_BYTES = 128  # Rows of tokens start on a cache line.


class Wire(NamedTuple):
    ranks: int
    experts: int  # Of all ranks.
    top_k: int
    hidden: int
    capacity: int  # The most tokens that one rank passes to a call.
    is_bf16: bool = False  # Otherwise tokens travel as FP8, with FP32 scales.

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_bf16 else FP8

    @property
    def scale_columns(self) -> int:
        return 0 if self.is_bf16 else ceil_div(self.hidden, BLOCK)


class Rows(NamedTuple):
    """The matrices in which tokens travel, a row each."""

    data: View
    scales: View | None
    ids: View
    weights: View


class Tokens(NamedTuple):
    """A rank's own tokens, as checked matrices."""

    x: View | Operand
    ids: View
    weights: View


def describe_sent(
    plan: Plan, wire: Wire, x: View, x_scales: View | None, ids: View, weights: View, merges: bool = False
) -> Tokens:
    """With `merges`, a token's repeats of an id become one slot, so that no expert gets more rows than tokens."""
    name = plan.operation
    pair = describe_tokens(name, x, x_scales)
    if wire.is_bf16 or pair:
        check_dtype(name, "the data of x", x.dtype, (wire.dtype,))
    if x.shape[-1] != wire.hidden:
        raise bad_argument(name, "x", f"have {wire.hidden} columns like the group", shape_of(x))
    if pair and pair.block[-1] < min(BLOCK, wire.hidden):
        expected = f"cover at least {BLOCK} columns each, as tokens travel in such blocks"
        raise bad_argument(name, "the scales of x", expected, f"blocks of {pair.block[-1]}")
    flat_ids = describe_choices(plan, x, ids, None, wire.local_experts).ids
    check_routing_weights(name, weights, "topk_ids", ids)
    tokens, top_k = flat_ids.shape
    if top_k != wire.top_k:
        raise bad_argument(name, "topk_ids", f"have {wire.top_k} columns like the group", shape_of(ids))
    if tokens > wire.capacity:
        raise bad_argument(name, "x", f"have at most {wire.capacity} tokens, the group's capacity", f"{tokens} tokens")
    source = flatten_operand(plan, "x", pair) if pair and tokens else plan.flatten("x", x)
    routing = flat_ids, plan.flatten("topk_weights", weights)
    if merges and tokens:
        merged = plan.allocate(flat_ids.shape, ids.dtype), plan.allocate(flat_ids.shape, torch.float32)
        plan.compute("merge each token's repeated ids", _merge_repeats, *routing, *merged)
        routing = merged
    return Tokens(source, *routing)


def describe_shared_layer(
    plan: Plan, wire: Wire, views: Arguments, activation: Activation, orders: Orders
) -> tuple[Tokens, Experts]:
    name = plan.operation
    if views.expert_map is not None:
        raise bad_argument(name, "expert_map", "be None with a group, whose rank r has the r-th run of ids", "a tensor")
    tokens = describe_sent(plan, wire, views.x, views.x_scales, views.ids, views.weights)
    experts = describe_experts(name, views, activation, orders)
    if views.w13.shape[0] != wire.local_experts or not views.w13.numel:
        share = f"{wire.local_experts} of the group's {wire.experts} experts"
        raise bad_argument(name, "w13", f"hold {share}, none of them empty", shape_of(views.w13))
    if isinstance(experts.w13, Unscaled) != wire.is_bf16:
        raise bad_argument(name, "w13", "be quantised exactly if the group's tokens are", views.w13.dtype)
    return tokens, experts


def _merge_repeats(ids: torch.Tensor, weights: torch.Tensor, kept: torch.Tensor, sums: torch.Tensor) -> None:
    is_same = ids[:, :, None] == ids[:, None, :]
    kept.copy_(ids.masked_fill(is_same.tril(-1).any(2), -1))
    sums.copy_(torch.where(is_same, weights[:, None, :].float(), 0).sum(2))
