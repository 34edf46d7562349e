"""The MoE layer on one device: its checks, and its loop over chunks of tokens."""

import torch

from anygemm.core.checks import check_output
from anygemm.core.views import View
from anygemm.experts.activation import check_activation
from anygemm.experts.arguments import (
    OPTIONAL_TENSORS,
    TENSOR_NAMES,
    WRITTEN_TENSORS,
    LayerOptions,
    LayerTensors,
    with_records,
)
from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.backends import BACKENDS
from anygemm.experts.chunk import plan_chunk
from anygemm.experts.records import ROW_SCHEME, GemvLayer, Routing, SlotBias
from anygemm.experts.routing import check_topk_weights, describe_routing
from anygemm.experts.weights import Experts, describe_experts, prepare_experts, prepare_tokens
from anygemm.experts.workspace import BumpAllocator, check_workspace, partition_workspace, plan_workspace
from anygemm.formats.functions import describe_tokens
from anygemm.formats.operands import Operand, value_shape
from anygemm.gemm.backends import is_weight_only
from anygemm.gemm.problem import CHECKPOINT_ORDER, RowOrder, Unscaled
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def describe_layer(plan: Plan, views: LayerTensors, options: LayerOptions) -> Experts:
    """Check all arguments but the tokens' format and the routing."""
    operation = plan.operation
    check_activation(operation, options.activation, options.interleaved)
    experts = describe_experts(plan, views, options)
    if views.workspace is not None:
        check_workspace(operation, views.workspace)
    for argument, view in (("addend", views.addend), ("out", views.out)):
        if view is not None:
            check_output(operation, argument, view, value_shape(views.x))
    if views.statistics is not None:
        check_output(operation, "statistics", views.statistics, views.w13.shape[:1], (torch.int32,))
    return experts


def allocate_result(plan: Plan, views: LayerTensors) -> View:
    return plan.allocate(value_shape(views.x), views.x.dtype if views.x_scales is None else torch.bfloat16)


def plan_local_layer(plan: Plan, views: LayerTensors, options: LayerOptions) -> tuple[View, ...]:
    name, backend = plan.operation, plan.choose(BACKENDS)
    pair = describe_tokens(name, views.x, views.x_scales)
    experts = describe_layer(plan, views, options)
    routing = describe_routing(plan, views.x, views.topk_ids, views.expert_map, views.w13.shape[0])
    check_topk_weights(name, views.topk_weights, "topk_ids", views.topk_ids)
    result = views.out or allocate_result(plan, views)
    results = (result,) if views.out is None else ()
    if not (views.topk_ids.numel and views.w13.numel):
        if result.numel and views.w2_bias and views.w2_bias.numel and views.topk_ids.numel:
            _plan_only_biases(plan, backend, views, routing, result)
        elif result.numel and views.addend:
            plan.copy("copy the addend", result, views.addend)
        elif result.numel:
            plan.compute("write the sum of no experts", torch.Tensor.zero_, result)
        return results

    tokens, top_k = routing.topk_ids.shape
    keeps_floats = _is_weight_only(plan, views, options, experts, routing)
    sizes = experts.sizes(top_k, keeps_floats)
    workspace, chunk_size = plan_workspace(plan, tokens, sizes, views.workspace)
    w13, w2, activator = experts
    if (
        chunk_size == tokens
        and activator.is_fusable
        and _is_plain(views, options)
        and isinstance(w13, Operand)
        and isinstance(w2, Operand)
        and backend.prefers_gemv(plan, routing, w13, w2)
    ):
        activated = BumpAllocator(workspace.slot).take((tokens * top_k, sizes.intermediate), torch.float32)
        rows, weights = plan.flatten("x", views.x), plan.flatten("topk_weights", views.topk_weights)
        with plan.as_matrix(result) as out:
            layer = GemvLayer(rows, w13, w2, weights, activated, out, quantises=not keeps_floats)
            backend.plan_gemv(plan, layer, routing, options.activation)
        return results

    ready_x = Unscaled(views.x) if experts.is_bf16 or keeps_floats else pair  # None if each chunk quantises its own.
    prepared = prepare_experts(plan, experts, (ready_x or ROW_SCHEME).format, options)
    x = prepare_tokens(plan, ready_x, prepared) if ready_x else plan.flatten("x", views.x)
    weights = plan.flatten("topk_weights", views.topk_weights)
    addend = views.addend and plan.flatten("addend", views.addend)
    with plan.as_matrix(result) as out:
        for first in range(0, tokens, chunk_size):
            count = min(chunk_size, tokens - first)
            # A pair's scale blocks may span chunks, so it stays whole and the chunk's indices start at `first`.
            chunk_x, first_token = (x.rows(first, count), 0) if isinstance(x, View) else (x, first)
            buffers = partition_workspace(workspace.slot, count, sizes, first_token)
            chunk_routing = routing._replace(
                topk_ids=routing.topk_ids.rows(first, count),
                expected_tokens=options.expected_tokens,
                statistics=views.statistics,
            )
            plan_chunk(plan, backend, prepared, options, chunk_x, chunk_routing, buffers)
            backend.plan_weighted_sum(
                plan,
                buffers.y,
                buffers.permutation.slot_rows,
                weights.rows(first, count),
                out.rows(first, count),
                addend=addend and addend.rows(first, count),
                live_share=routing.local_experts / max(routing.id_limit, 1),
                bias=views.w2_bias and SlotBias(views.w2_bias, chunk_routing),
            )
    return results


def _plan_only_biases(plan: Plan, backend: ExpertsBackend, views: LayerTensors, routing: Routing, result: View) -> None:
    """With I = 0, an expert's result is its bias. `y` has no rows, so whatever `slot_rows` holds is dead."""
    y, slot_rows = views.w2_bias.rows(0, 0), plan.allocate(routing.topk_ids.shape, torch.int32)
    weights, bias = plan.flatten("topk_weights", views.topk_weights), SlotBias(views.w2_bias, routing)
    with plan.as_matrix(result) as out:
        backend.plan_weighted_sum(plan, y, slot_rows, weights, out, bias=bias)


def _is_plain(views: LayerTensors, options: LayerOptions) -> bool:
    """Whether it has floating-point tokens, no second bias, and no option of Mega MoE or of expert parallelism."""
    extras = views.x_scales, views.w2_bias, views.addend, views.statistics, options.expected_tokens
    return all(extra is None for extra in extras) and _has_checkpoint_order(options)


def _is_weight_only(plan: Plan, views: LayerTensors, options: LayerOptions, experts: Experts, routing: Routing) -> bool:
    weights = [weight for weight in (experts.w13, experts.w2) if isinstance(weight, Operand)]
    is_possible = bool(weights) and views.x_scales is None and _has_checkpoint_order(options)
    return is_possible and is_weight_only(plan, routing.expected_rows, *weights)


def _has_checkpoint_order(options: LayerOptions) -> bool:
    return RowOrder(*options.w13_order) == RowOrder(*options.w2_order) == CHECKPOINT_ORDER


local_layer = Operation(
    "moe",
    TENSOR_NAMES,
    with_records(plan_local_layer),
    OPTIONAL_TENSORS,
    writes=WRITTEN_TENSORS,
    results=with_records(lambda plan, views, _options: [allocate_result(plan, views)]),
)
