"""`moe`: its checks, and the steps of each chunk of tokens."""

import torch

from anygemm.core.activations import Activation
from anygemm.core.errors import bad_argument
from anygemm.core.formats import (
    Operand,
    Pair,
    check_lengths,
    check_output,
    describe_operand,
    shape_of,
    split_pair,
    value_shape,
)
from anygemm.core.views import View
from anygemm.experts.activation import SILU, check_activation, plan_activate
from anygemm.experts.permutation import ROW_SCHEME, check_routing_weights, plan_sum_slots
from anygemm.experts.records import Choices
from anygemm.experts.routing import describe_choices, plan_routes
from anygemm.experts.workspace import Buffers, Sizes, carve, check_workspace, plan_chunks
from anygemm.gemm.functions import loadable, route_tokens
from anygemm.gemm.grouped import fuses_gating, plan_grouped
from anygemm.gemm.problem import GATED_BLOCK, Gating, Groups
from anygemm.quant.functions import describe_tokens, quantize_into
from anygemm.quant.operands import flatten_operand, gatherable
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def moe(
    x: torch.Tensor | Pair,
    w13: Pair,
    w2: Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    group: None = None,
    *,
    activation: Activation = SILU,
    workspace: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Send each token through its experts in block-scaled FP8, and sum their weighted results in slot order.

    Args:
        x: [..., H]. A pair `(data, scales)`, or a float tensor, which is quantised per row in blocks of 128.
        w13: A pair of shape [local experts, 2I, H] in FP8 or FP4, gate rows first. Scale blocks run over all 2I rows.
        w2: A pair of shape [local experts, H, I].
        topk_ids: [..., top-k], int32 or int64. A slot whose id leads to no local expert is skipped.
        topk_weights: [..., top-k], in a float type.
        expert_map: Each id's local expert or -1, int32 or int64. Without it, ids are local.
        group: Must be None: the layer does not communicate.
        activation: A `SwiGLU` or a `SiTU`. Its result is quantised per row in blocks of 128.
        workspace: Contiguous uint8 scratch memory; see `moe_workspace_size`. By default each call allocates its own.
        out: [..., H] in BF16, FP16 or FP32, with any strides. It must not overlap the inputs.

    Returns:
        `out`, or a new contiguous tensor of x's dtype, BF16 for a pair. No gradient is recorded.
    """
    if group is not None:
        raise bad_argument("moe", "group", "be None, as the layer does not communicate", type(group).__name__)
    data, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair("moe", "x", x)
    weights = (*split_pair("moe", "w13", w13), *split_pair("moe", "w2", w2))
    return _moe.into(out, (data, scales, *weights, topk_ids, topk_weights, expert_map, workspace), activation)


def _check_shapes(operation: str, x: View, w13: View, w2: View) -> None:
    if w13.ndim != 3 or w13.shape[1] % 2:
        raise bad_argument(operation, "w13", "have shape [local experts, 2I, H]", list(w13.shape))
    (experts, rows, hidden), for_w13 = value_shape(w13), f"for w13 of {shape_of(w13)}"
    if value_shape(w2) != (experts, hidden, rows // 2):
        raise bad_argument(operation, "w2", f"have shape {[experts, hidden, rows // 2]} {for_w13}", shape_of(w2))
    if value_shape(x)[-1] != hidden:
        raise bad_argument(operation, "x", f"have {hidden} columns {for_w13}", shape_of(x))
    check_lengths(operation, "w13", (experts, rows, hidden))


def _prepared(plan: Plan, name: str, operand: Operand, keep: int, other_block: int) -> Operand:
    """Do once, and not in each chunk, what `plan_grouped` would do to an operand.

    `other_block` is the scale block along K of what it is multiplied by.
    """
    operand = flatten_operand(plan, name, operand, keep, keeps_words=True)
    shape = operand.data.shape
    operand = loadable(plan, name, operand, min(operand.block[-1], other_block), operand.is_fp4)
    if plan.backend != "hopper":  # The portable kernel reads the padding of both operands.
        return operand
    if keep == 2:  # The weights' shape gives K.
        return operand._replace(data=operand.data._replace(shape=shape))
    return operand._replace(data=gatherable(plan, operand.data))


def _plan_experts(
    plan: Plan, w13: Operand, w2: Operand, choices: Choices, buffers: Buffers, activation: Activation
) -> None:
    """Route a chunk, and leave each live slot's result in its row of `buffers.y`."""
    x, routes, gate_up, activated, y, _ = buffers
    plan_routes(plan, choices, routes)
    groups = Groups("ends", routes.ends, routes.alignment, choices.ids.numel / max(choices.id_limit, 1))
    if fuses_gating(plan, x.block[-1], w13, groups):
        plan_grouped(
            plan, ("x", "w13"), x, w13, activated.data, groups, routes.sources, Gating(activation, activated.scales)
        )
    else:
        plan_grouped(plan, ("x", "w13"), x, w13, gate_up, groups, routes.sources)
        width = activated.shape[1] if w2.is_fp4 else w2.shape[2]  # The buffer has no room for FP4's padding.
        padded = activated.data._replace(shape=(gate_up.shape[0], width))
        activated = activated._replace(data=padded)
        plan_activate(plan, gate_up, padded, activated.scales, groups, activation, ROW_SCHEME)
    plan_grouped(plan, ("the activation", "w2"), activated, w2, y, groups)


def _results(plan: Plan, x: View, x_scales: View | None, *_: object) -> tuple[View]:
    return (plan.allocate(value_shape(x), x.dtype if x_scales is None else torch.bfloat16),)


def _plan_moe(
    plan: Plan,
    x: View,
    x_scales: View | None,
    w13_data: View,
    w13_scales: View,
    w2_data: View,
    w2_scales: View,
    ids: View,
    weights: View,
    expert_map: View | None,
    workspace: View | None,
    out: View | None,
    activation: Activation,
) -> tuple[View, ...]:
    name = plan.operation
    pair = describe_tokens(name, x, x_scales)
    _check_shapes(name, x, w13_data, w2_data)
    w13, w2 = describe_operand(name, "w13", w13_data, w13_scales), describe_operand(name, "w2", w2_data, w2_scales)
    choices = describe_choices(plan, x, ids, expert_map, w13_data.shape[0])
    check_routing_weights(name, weights, "topk_ids", ids)
    check_activation(name, activation)
    if workspace is not None:
        check_workspace(name, workspace)
    result = out or _results(plan, x, x_scales)[0]
    check_output(name, "out", result, value_shape(x))
    results = (result,) if out is None else ()
    if not (ids.numel and w13_data.numel):
        if result.numel:
            plan.compute("write the sum of no experts", torch.Tensor.zero_, result)
        return results

    tokens, sizes = choices.ids.shape[0], Sizes(ids.shape[-1], *w2.shape)
    memory, chunk = plan_chunks(plan, tokens, sizes, workspace)
    if pair:
        route_tokens(plan, "x", pair)
    w2 = _prepared(plan, "w2", w2, 2, GATED_BLOCK)
    w13 = _prepared(plan, "w13", w13, 2, (pair or ROW_SCHEME).block[-1])
    source = _prepared(plan, "x", pair, 1, w13.block[-1]) if pair else plan.flatten("x", x)
    weights = plan.flatten("topk_weights", weights)
    with plan.as_matrix(result) as matrix:
        for first in range(0, tokens, chunk):
            count = min(chunk, tokens - first)
            buffers = carve(memory.slot, count, sizes)
            if isinstance(source, Operand):  # Gathered from where it lies, as its scales may span chunks.
                buffers = buffers._replace(x=source, routes=buffers.routes._replace(first_token=first))
            else:
                quantize_into(plan, source.rows(first, count), buffers.x, ROW_SCHEME)
            _plan_experts(plan, w13, w2, choices._replace(ids=choices.ids.rows(first, count)), buffers, activation)
            slot_rows = buffers.routes.slot_rows
            plan_sum_slots(plan, buffers.y, slot_rows, weights.rows(first, count), matrix.rows(first, count))
    return results


_WEIGHTS = ("the data of w13", "the scales of w13", "the data of w2", "the scales of w2")
_moe = Operation(
    "moe",
    ("x", "the scales of x", *_WEIGHTS, "topk_ids", "topk_weights", "expert_map", "workspace", "out"),
    _plan_moe,
    optional=("the scales of x", "expert_map", "workspace", "out"),
    writes=("workspace", "out"),
    results=_results,
)
