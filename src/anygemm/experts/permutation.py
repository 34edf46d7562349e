"""`permute` and `unpermute`: their checks and plans."""

import math
from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype, check_fp32, check_lengths, check_output, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.experts.backends import reference
from anygemm.experts.backends.portable import permutation as portable
from anygemm.experts.records import Arrivals, Routes
from anygemm.experts.routing import MAX_EXPERTS, describe_choices, most_rows, plan_routes
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.functions import describe_tokens, plan_quantize
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.grouped import check_alignment
from anygemm.gemm.problem import GATED_BLOCK, Groups
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

ROW_SCHEME = Scheme((1, GATED_BLOCK))


class Permuted(NamedTuple):
    """Tokens sorted by expert, with both of the layouts that describe them to `grouped_linear` and `activate`."""

    x: Quantized  # [M, H]. Dead rows are uninitialised.
    ends: torch.Tensor  # [experts]
    row_experts: torch.Tensor  # [M], with -1 for a dead row.
    slot_rows: torch.Tensor  # Shaped like `topk_ids`: each slot's row, or -1.


def permute(
    x: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    num_experts: int,
    *,
    expert_map: torch.Tensor | None = None,
    alignment: int = 128,
) -> Permuted:
    """Copy each token to one row for each of its experts, sorted by expert and then in the order of `topk_ids`.

    Args:
        x: [..., H]. A pair `(data, scales)`, or a float tensor, which is quantised per row in blocks of 128.
        topk_ids: [..., top-k], int32 or int64. A slot whose id leads to no local expert gets no row.
        num_experts: The local experts, from 1 to 4096.
        expert_map: Each id's local expert or -1, int32 or int64. Without it, ids are local.
        alignment: Each expert's first row is a multiple of it.

    Returns:
        Enough rows for any routing, with FP32 row-major scales, and their int32 layouts.
    """
    values, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair("permute", "x", x)
    data, row_scales, *layouts = _permute((values, scales, topk_ids, expert_map), num_experts, alignment)
    return Permuted(Quantized(data, row_scales), *layouts)


def unpermute(
    y: torch.Tensor,
    slot_rows: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    scale: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `scale * sum(topk_weights[t, k] * y[slot_rows[t, k]])` in FP32, in the order of k, and round once.

    Args:
        y: [M, H] in BF16, FP16 or FP32.
        slot_rows: [..., top-k], int32. A slot whose row is not in `y` is skipped, whatever its weight.
        topk_weights: [..., top-k], in a float type.
        scale: A factor on the whole result.
        out: [..., H] in BF16, FP16 or FP32, with any strides.

    Returns:
        `out`, or a new contiguous tensor of y's dtype.
    """
    return _unpermute.into(out, (y, slot_rows, topk_weights), scale)


def check_routing_weights(operation: str, weights: View, slots_name: str, slots: View) -> None:
    check_dtype(operation, "topk_weights", weights.dtype, (*FLOAT_DTYPES, torch.float64))
    if weights.shape != slots.shape:
        expected = f"have shape {list(slots.shape)} like {slots_name}"
        raise bad_argument(operation, "topk_weights", expected, list(weights.shape))


def plan_sum_slots(
    plan: Plan,
    y: View,
    slot_rows: View,
    weights: View | None,
    out: View,
    scale: float = 1.0,
    addend: View | None = None,
) -> None:
    """The views are matrices, and only `y` may be empty. With no `weights`, each slot counts once."""
    if plan.backend == "reference":
        plan.compute(
            "weight and add each token's rows in PyTorch", _sum_slots, y, slot_rows, weights, out, scale, addend
        )
    else:
        portable.sum_slots(plan, y, slot_rows, weights, out, scale, addend)


def _sum_slots(
    y: torch.Tensor,
    slot_rows: torch.Tensor,
    weights: torch.Tensor | None,
    out: torch.Tensor,
    scale: float,
    addend: torch.Tensor | None,
) -> None:
    total = out if addend is None else torch.empty_like(out, dtype=torch.float32)
    reference.sum_slots(y, slot_rows, torch.ones_like(slot_rows) if weights is None else weights, total, scale)
    if addend is not None:
        out.copy_(total + addend)


def _permuted(
    plan: Plan, x: View, x_scales: View | None, ids: View, _map: View | None, experts: int, alignment: int
) -> tuple[View, ...]:
    rows, columns = most_rows(ids.numel, experts, alignment), x.shape[-1]
    block = (describe_tokens(plan.operation, x, x_scales) or ROW_SCHEME).block[-1]
    data = plan.allocate((rows, columns), FP8)
    scales = plan.allocate((rows, ceil_div(columns, block)), torch.float32)  # Row-major: rows arrive scattered.
    return data, scales, *(plan.allocate(shape, torch.int32) for shape in ([experts], [rows], ids.shape))


def _plan_permute(
    plan: Plan, x: View, x_scales: View | None, ids: View, expert_map: View | None, experts: int, alignment: int
) -> tuple[View, ...]:
    name = plan.operation
    pair = describe_tokens(name, x, x_scales)
    if pair:
        check_dtype(name, "the data of x", x.dtype, (FP8,))
    if not is_number(experts) or experts not in range(1, MAX_EXPERTS + 1):
        raise bad_argument(name, "num_experts", f"be an integer from 1 to {MAX_EXPERTS}", repr(experts))
    choices, alignment = describe_choices(plan, x, ids, expert_map, int(experts)), check_alignment(name, alignment)
    data, scales, ends, row_experts, slot_rows = _permuted(plan, x, x_scales, ids, None, choices.experts, alignment)
    check_lengths(name, "the permuted x", data.shape)
    if ids.numel == 0:
        plan.compute("write the ends of no rows", torch.Tensor.zero_, ends)
    else:
        routes = Routes(alignment, ends, plan.flatten("slot_rows", slot_rows), None)
        plan_routes(plan, choices, routes)
        tokens = flatten_operand(plan, "x", pair) if pair and x.shape[-1] else plan.flatten("x", x)
        plan_spread(plan, tokens, routes, Operand.of(data, scales, (1, (pair or ROW_SCHEME).block[-1])), row_experts)
    return data, scales, ends, row_experts, slot_rows


def plan_spread(
    plan: Plan,
    x: View | Operand,
    routes: Routes,
    out: Operand,
    row_experts: View | None,
    arrivals: Arrivals | None = None,
) -> None:
    if plan.backend != "reference":
        portable.spread(plan, x, routes, out, row_experts, ROW_SCHEME, arrivals)
        return
    if row_experts is not None:
        groups = Groups("ends", routes.ends, routes.alignment, 0.0)
        plan.compute("label the rows in PyTorch", reference.label_rows, routes.ends, row_experts, groups)
    if out.data.numel:
        data, scales, held = x if isinstance(x, Operand) else plan_quantize(plan, x, ROW_SCHEME)
        views = data, scales, routes.slot_rows, out.data, out.scales
        plan.compute("copy each token to its rows in PyTorch", reference.spread, *views, held.block[0])


def _plan_unpermute(
    plan: Plan, y: View, slot_rows: View, weights: View, out: View | None, scale: float
) -> tuple[View, ...]:
    name = plan.operation
    check_dtype(name, "y", y.dtype, FLOAT_DTYPES)
    if y.ndim != 2:
        raise bad_argument(name, "y", "have 2 dimensions", f"shape {list(y.shape)}")
    check_lengths(name, "y", y.shape)
    check_dtype(name, "slot_rows", slot_rows.dtype, (torch.int32,))
    if slot_rows.ndim == 0:
        raise bad_argument(name, "slot_rows", "have at least 1 dimension", "a scalar")
    check_lengths(name, "slot_rows", (math.prod(slot_rows.shape[:-1]), slot_rows.shape[-1]))
    check_routing_weights(name, weights, "slot_rows", slot_rows)
    check_fp32(name, "scale", scale)
    shape = (*slot_rows.shape[:-1], y.shape[1])
    result = out or plan.allocate(shape, y.dtype)
    check_output(name, "out", result, shape)
    if y.numel and slot_rows.numel:
        slot_rows, weights = plan.flatten("slot_rows", slot_rows), plan.flatten("topk_weights", weights)
        with plan.as_matrix(result) as matrix:
            plan_sum_slots(plan, y, slot_rows, weights, matrix, float(scale))
    elif result.numel:
        plan.compute("write the sum of no rows", torch.Tensor.zero_, result)
    return (result,) if out is None else ()


_permute = Operation(
    "permute",
    ("x", "the scales of x", "topk_ids", "expert_map"),
    _plan_permute,
    optional=("the scales of x", "expert_map"),
    results=_permuted,
)
_unpermute = Operation(
    "unpermute",
    ("y", "slot_rows", "topk_weights", "out"),
    _plan_unpermute,
    optional=("out",),
    writes=("out",),
    results=lambda plan, y, slot_rows, *_: [plan.allocate((*slot_rows.shape[:-1], y.shape[1]), y.dtype)],
)
