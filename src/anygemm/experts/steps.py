"""The checks of a layer's arguments, and the steps of each chunk of its tokens."""

from typing import Any, NamedTuple

import torch

from anygemm.core.activations import Activation
from anygemm.core.checks import check_dtype, check_lengths, check_output
from anygemm.core.errors import bad_argument
from anygemm.core.views import ALIGNMENT, View
from anygemm.experts.activation import check_activation, plan_activate
from anygemm.experts.backends.portable import permutation as portable
from anygemm.experts.permutation import ROW_SCHEME, check_routing_weights, plan_spread, plan_sum_slots
from anygemm.experts.records import Choices
from anygemm.experts.routing import describe_choices, plan_routes
from anygemm.experts.workspace import Buffers, Sizes, carve, check_workspace, plan_chunks
from anygemm.formats.functions import describe_tokens, quantize_into
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.formats.records import BF16, ROW_FP8, Format
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends import choose_backend
from anygemm.gemm.grouped import plan_grouped
from anygemm.gemm.operands import gatherable_tokens, loadable_experts
from anygemm.gemm.problem import CHECKPOINT_ORDER, Factor, Gating, Groups, RowOrder, Unscaled
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

# The fields of the `RowOrder` of w13 and of w2. With None, the weights are pairs as checkpoints hold them.
Orders = tuple[tuple[Any, ...], tuple[Any, ...]] | None

_WEIGHTS = ("the data of w13", "the scales of w13", "the data of w2", "the scales of w2")
_REST = ("expert_map", "addend", "statistics", "workspace", "out")
NAMES = ("x", "the scales of x", *_WEIGHTS, "topk_ids", "topk_weights", *_REST)
OPTIONAL = ("the scales of x", "the scales of w13", "the scales of w2", *_REST)
WRITES = ("statistics", "workspace", "out")


class Arguments(NamedTuple):
    """A layer's tensors, or their views."""

    x: Any
    x_scales: Any
    w13: Any
    w13_scales: Any
    w2: Any
    w2_scales: Any
    ids: Any
    weights: Any
    expert_map: Any = None
    addend: Any = None
    statistics: Any = None
    workspace: Any = None
    out: Any = None


class Experts(NamedTuple):
    w13: Factor
    w2: Factor
    w13_order: RowOrder
    w2_order: RowOrder
    activation: Activation
    statistics: View | None
    backend: GemmBackend | None = None  # Of both GEMMs, once they are prepared.

    def sizes(self, top_k: int) -> Sizes:
        experts, hidden, intermediate = self.w2.shape
        return Sizes(top_k, experts, hidden, intermediate, isinstance(self.w2, Unscaled))


def describe_experts(name: str, views: Arguments, activation: Activation, orders: Orders) -> Experts:
    """Check all but the tokens' format and the routing."""
    _check_shapes(name, views.x, views.w13, views.w2)
    w13: Factor
    w2: Factor
    if orders and views.w13_scales is None and views.w2_scales is None:
        for argument, view in (("x", views.x), ("w13", views.w13), ("w2", views.w2)):
            check_dtype(name, argument, view.dtype, (torch.bfloat16,))
        w13, w2 = Unscaled(views.w13), Unscaled(views.w2)
    else:
        w13, w2 = _pair(name, "w13", views.w13, views.w13_scales), _pair(name, "w2", views.w2, views.w2_scales)
    check_activation(name, activation)
    if views.workspace is not None:
        check_workspace(name, views.workspace)
    for argument, view in (("addend", views.addend), ("out", views.out)):
        if view is not None:
            check_output(name, argument, view, value_shape(views.x))
    if views.statistics is not None:
        check_output(name, "statistics", views.statistics, w13.shape[:1], (torch.int32,))
    w13_order, w2_order = orders or (CHECKPOINT_ORDER, CHECKPOINT_ORDER)
    return Experts(w13, w2, RowOrder(*w13_order), RowOrder(*w2_order), activation, views.statistics)


def allocate_result(plan: Plan, x: View, x_scales: View | None, *_: object) -> tuple[View]:
    return (plan.allocate(value_shape(x), x.dtype if x_scales is None else torch.bfloat16),)


def prepare_experts(plan: Plan, experts: Experts, tokens: Format) -> Experts:
    """Choose the back end of both GEMMs, and make any copies of the weights once, not in each chunk."""
    w13, w2 = experts.w13, experts.w2
    activated = BF16 if isinstance(w2, Unscaled) else ROW_FP8
    products = Product("grouped", "x", tokens, w13.format), Product("grouped", "the activation", activated, w2.format)
    backend = choose_backend(plan, *products)
    w2 = loadable_experts(plan, "w2", w2, backend.needs(activated, w2.format))
    w13 = loadable_experts(plan, "w13", w13, backend.needs(tokens, w13.format), "k_last")
    return experts._replace(w13=w13, w2=w2, backend=backend)


def prepare_tokens(plan: Plan, x: Factor, experts: Experts) -> Factor:
    """Likewise for tokens that are gathered from where they lie."""
    if isinstance(x, Operand) and experts.backend:
        return gatherable_tokens(plan, "x", x, experts.backend.needs(x.format, experts.w13.format))
    return Unscaled(plan.flatten("x", x.data))


def plan_experts(plan: Plan, experts: Experts, x: View | Factor, choices: Choices, buffers: Buffers) -> None:
    """Route a chunk, and leave each live slot's result in its row of `buffers.y`.

    `x` is the chunk's tokens if they are yet to be quantised, and else all that `buffers.routes` may point to.
    """
    (_, routes, activated, gate_up, _, y, _), (w13, w2, order, w2_order, activation, statistics, backend) = (
        buffers,
        experts,
    )
    assert backend
    plan_routes(plan, choices, routes._replace(statistics=statistics))
    groups = Groups("ends", routes.ends, routes.alignment, choices.expected_rows, choices.awaits_others)
    x, sources = _plan_rows(plan, x, choices, buffers, backend.gathers(w13, groups))
    scales = activated.scales if isinstance(activated, Operand) else None
    if isinstance(x, Operand) and scales and backend.fuses_gating(plan, x.block[-1], w13, groups):
        gating = Gating(activation, scales)
        plan_grouped(plan, ("x", "w13"), x, w13, activated.data, groups, sources, gating, order=order, backend=backend)
    else:
        plan_grouped(plan, ("x", "w13"), x, w13, gate_up, groups, sources, order=order, backend=backend)
        width = activated.shape[1] if w2.is_fp4 else w2.shape[2]  # The buffer has no room for FP4's padding.
        activated = activated._replace(data=activated.data._replace(shape=(gate_up.shape[0], width)))
        plan_activate(plan, gate_up, activated.data, scales, groups, activation, ROW_SCHEME)
    plan_grouped(plan, ("the activation", "w2"), activated, w2, y, groups, order=w2_order, backend=backend)


def _plan_rows(
    plan: Plan, x: View | Factor, choices: Choices, buffers: Buffers, gathers: bool
) -> tuple[Factor, View | None]:
    """The first GEMM's tokens, and the rows of them that it gathers unless they have been sorted."""
    routes, out = buffers.routes, buffers.sorted_x
    chunk = routes.first_token, choices.ids.shape[0]
    if isinstance(out, Unscaled):
        assert isinstance(x, Unscaled)
        if not gathers:
            portable.spread(plan, x.data.rows(*chunk), routes, out.data, None, ROW_SCHEME, choices.arrivals)
            return out, None
    elif not gathers and out.shape[1] % ALIGNMENT == 0:
        if isinstance(x, View):
            plan_spread(plan, x, routes, out, None)
            return out, None
        if isinstance(x, Operand) and x.block == out.block:
            own = Operand.of(x.data.rows(*chunk), x.scales.rows(*chunk), x.block)
            plan_spread(plan, own, routes, out, None, choices.arrivals)
            return out, None
    if isinstance(x, View):
        assert isinstance(buffers.x, Operand)
        quantize_into(plan, x, buffers.x, ROW_SCHEME)
        x = buffers.x
    return x, routes.sources


def _check_shapes(operation: str, x: View, w13: View, w2: View) -> None:
    if w13.ndim != 3 or w13.shape[1] % 2:
        raise bad_argument(operation, "w13", "have shape [local experts, 2I, H]", list(w13.shape))
    (experts, rows, hidden), for_w13 = value_shape(w13), f"for w13 of {shape_of(w13)}"
    if value_shape(w2) != (experts, hidden, rows // 2):
        raise bad_argument(operation, "w2", f"have shape {[experts, hidden, rows // 2]} {for_w13}", shape_of(w2))
    if value_shape(x)[-1] != hidden:
        raise bad_argument(operation, "x", f"have {hidden} columns {for_w13}", shape_of(x))
    check_lengths(operation, "w13", (experts, rows, hidden))


def _pair(operation: str, name: str, data: View, scales: View | None) -> Operand:
    if scales is None:
        raise bad_argument(operation, f"the scales of {name}", "be a tensor", "NoneType")
    return describe_operand(operation, name, data, scales)


def plan_local(plan: Plan, *arguments: Any) -> tuple[View, ...]:
    """Takes the views of `Arguments`, the activation, the `Orders`, and the tokens to choose kernels for or None."""
    *tensors, activation, orders, expected_tokens = arguments
    name, views = plan.operation, Arguments(*tensors)
    pair = describe_tokens(name, views.x, views.x_scales)
    experts = describe_experts(name, views, activation, orders)
    choices = describe_choices(plan, views.x, views.ids, views.expert_map, views.w13.shape[0])
    check_routing_weights(name, views.weights, "topk_ids", views.ids)
    result = views.out or allocate_result(plan, views.x, views.x_scales)[0]
    results = (result,) if views.out is None else ()
    if not (views.ids.numel and views.w13.numel):
        if result.numel and views.addend:
            plan.copy("copy the addend", result, views.addend)
        elif result.numel:
            plan.compute("write the sum of no experts", torch.Tensor.zero_, result)
        return results

    tokens, sizes = choices.ids.shape[0], experts.sizes(views.ids.shape[-1])
    memory, chunk = plan_chunks(plan, tokens, sizes, views.workspace)
    experts = prepare_experts(plan, experts, BF16 if sizes.is_bf16 else (pair or ROW_SCHEME).format)
    in_place = Unscaled(views.x) if sizes.is_bf16 else pair
    source = prepare_tokens(plan, in_place, experts) if in_place else plan.flatten("x", views.x)
    weights, addend = plan.flatten("topk_weights", views.weights), views.addend and plan.flatten("addend", views.addend)
    with plan.as_matrix(result) as matrix:
        for first in range(0, tokens, chunk):
            count = min(chunk, tokens - first)
            buffers = carve(memory.slot, count, sizes)
            if not isinstance(source, View):  # Gathered from where it lies, as its scales may span chunks.
                buffers = buffers._replace(routes=buffers.routes._replace(first_token=first))
            own = choices._replace(ids=choices.ids.rows(first, count), expected_tokens=expected_tokens)
            plan_experts(plan, experts, source.rows(first, count) if isinstance(source, View) else source, own, buffers)
            factors, out = weights.rows(first, count), matrix.rows(first, count)
            plan_sum_slots(
                plan, buffers.y, buffers.routes.slot_rows, factors, out, addend=addend and addend.rows(first, count)
            )
    return results


local_layer = Operation("moe", NAMES, plan_local, OPTIONAL, writes=WRITES, results=allocate_result)
