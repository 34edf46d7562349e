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
from anygemm.experts.backends import BACKENDS
from anygemm.experts.records import ROW_SCHEME, Permutation
from anygemm.experts.routing import MAX_EXPERTS, check_topk_weights, describe_routing, max_permuted_rows
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.functions import describe_tokens
from anygemm.formats.operands import Operand
from anygemm.gemm.grouped import check_alignment
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


class Permuted(NamedTuple):
    """Tokens sorted by expert, with both of the layouts that describe them to `grouped_linear` and `activate`."""

    x: Quantized  # [M, H]. Dead rows are uninitialised.
    ends: torch.Tensor  # [experts]: where each one's rows end.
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
        The rows, with FP32 row-major scales, and their int32 layouts. Any routing fits: for Z slots there are
        `Z + min(Z, num_experts) * (alignment - 1)` rows, rounded up to `alignment`.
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


def _allocate_permuted(
    plan: Plan, x: View, x_scales: View | None, ids: View, _map: View | None, experts: int, alignment: int
) -> tuple[View, ...]:
    rows, columns = max_permuted_rows(ids.numel, experts, alignment), x.shape[-1]
    block = (describe_tokens(plan.operation, x, x_scales) or ROW_SCHEME).block[-1]
    data = plan.allocate((rows, columns), FP8)
    scales = plan.allocate((rows, ceil_div(columns, block)), torch.float32)  # Row-major, as rows are scattered.
    return data, scales, *(plan.allocate(shape, torch.int32) for shape in ([experts], [rows], ids.shape))


def _plan_permute(
    plan: Plan, x: View, x_scales: View | None, ids: View, expert_map: View | None, experts: int, alignment: int
) -> tuple[View, ...]:
    name, backend = plan.operation, plan.choose(BACKENDS)
    pair = describe_tokens(name, x, x_scales)
    if pair:
        check_dtype(name, "the data of x", x.dtype, (FP8,))
    if not is_number(experts) or experts not in range(1, MAX_EXPERTS + 1):
        raise bad_argument(name, "num_experts", f"be an integer from 1 to {MAX_EXPERTS}", repr(experts))
    routing, alignment = describe_routing(plan, x, ids, expert_map, int(experts)), check_alignment(name, alignment)
    data, scales, ends, row_experts, slot_rows = _allocate_permuted(
        plan, x, x_scales, ids, None, routing.local_experts, alignment
    )
    check_lengths(name, "the permuted x", data.shape)
    if ids.numel == 0:
        plan.compute("write the ends of no rows", torch.Tensor.zero_, ends)
    else:
        permutation = Permutation(alignment, ends, plan.flatten("slot_rows", slot_rows))
        backend.plan_sort(plan, routing, permutation)
        tokens = flatten_operand(plan, "x", pair) if pair and x.shape[-1] else plan.flatten("x", x)
        out = Operand.of(data, scales, (1, (pair or ROW_SCHEME).block[-1]))
        backend.plan_permute(plan, tokens, permutation, out, row_experts)
    return data, scales, ends, row_experts, slot_rows


def _plan_unpermute(
    plan: Plan, y: View, slot_rows: View, weights: View, out: View | None, scale: float
) -> tuple[View, ...]:
    name, backend = plan.operation, plan.choose(BACKENDS)
    check_dtype(name, "y", y.dtype, FLOAT_DTYPES)
    if y.ndim != 2:
        raise bad_argument(name, "y", "have 2 dimensions", f"shape {list(y.shape)}")
    check_lengths(name, "y", y.shape)
    check_dtype(name, "slot_rows", slot_rows.dtype, (torch.int32,))
    if slot_rows.ndim == 0:
        raise bad_argument(name, "slot_rows", "have at least 1 dimension", "a scalar")
    check_lengths(name, "slot_rows", (math.prod(slot_rows.shape[:-1]), slot_rows.shape[-1]))
    check_topk_weights(name, weights, "slot_rows", slot_rows)
    check_fp32(name, "scale", scale)
    shape = (*slot_rows.shape[:-1], y.shape[1])
    result = out or plan.allocate(shape, y.dtype)
    check_output(name, "out", result, shape)
    if y.numel and slot_rows.numel:
        slot_rows, weights = plan.flatten("slot_rows", slot_rows), plan.flatten("topk_weights", weights)
        with plan.as_matrix(result) as matrix:
            backend.plan_weighted_sum(plan, y, slot_rows, weights, matrix, float(scale))
    elif result.numel:
        plan.compute("write the sum of no rows", torch.Tensor.zero_, result)
    return (result,) if out is None else ()


_permute = Operation(
    "permute",
    ("x", "the scales of x", "topk_ids", "expert_map"),
    _plan_permute,
    optional=("the scales of x", "expert_map"),
    results=_allocate_permuted,
)
_unpermute = Operation(
    "unpermute",
    ("y", "slot_rows", "topk_weights", "out"),
    _plan_unpermute,
    optional=("out",),
    writes=("out",),
    results=lambda plan, y, slot_rows, *_: [plan.allocate((*slot_rows.shape[:-1], y.shape[1]), y.dtype)],
)
