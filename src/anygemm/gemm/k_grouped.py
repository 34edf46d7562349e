"""`k_grouped_linear`, and the checks and planning that every GEMM with groups along K goes through."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import ALIGNMENT, View
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.gemm.backend import Product
from anygemm.gemm.backends import choose_backend
from anygemm.gemm.functions import plan_no_products, plan_result
from anygemm.gemm.grouped import check_alignment
from anygemm.gemm.operands import Order, loadable
from anygemm.gemm.problem import GemmOperand, KGroupedProblem, KGroupKind, KGroups, Unscaled
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def k_grouped_linear(
    x: Pair,
    weight: Pair,
    *,
    ends: torch.Tensor | None = None,
    sizes: torch.Tensor | None = None,
    alignment: int = 128,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
) -> torch.Tensor:
    """Compute `x[:, run] @ weight[:, run].T` for each group's run of K, in block-scaled FP8.

    This is the gradient of the experts' weights, where K counts tokens. One of `ends` and `sizes`, an int32 vector on
    the device, says which columns are whose. The other columns may hold anything, and so may the scales of blocks
    that lie wholly among them.

    Args:
        x: A pair `(data, scales)` of shape [M, K].
        weight: A pair of shape [N, K].
        ends: [G]. Group g has the columns from `ends[g - 1]`, rounded up to `alignment`, to `ends[g]`.
        sizes: [G]. Group g has `sizes[g]` columns, from the end of the group before it, rounded up to `alignment`.
        alignment: Groups start on its multiples. Tensor cores need a multiple of 32.
        out: [G, M, N], in BF16, FP16 or FP32.
        out_dtype: The result's dtype. By default that of `out`, else FP32.
        accumulate: Add the result to what `out` holds. Otherwise an empty group's result is zero.

    Returns:
        `out`, or a new contiguous tensor. A backward pass through it raises.
    """
    name = "k_grouped_linear"
    tensors = (*split_pair(name, "x", x), *split_pair(name, "weight", weight), ends, sizes)
    return _k_grouped_linear.into(out, tensors, alignment, out_dtype, accumulate)


def check_k_group_layout(operation: str, name: str, layout: View) -> None:
    check_dtype(operation, name, layout.dtype, (torch.int32,))
    if layout.ndim != 1:
        raise bad_argument(operation, name, "have 1 dimension, with an entry for each group", list(layout.shape))


def plan_k_grouped(
    plan: Plan, names: tuple[str, str], a: GemmOperand, b: GemmOperand, out: View, depths: KGroups, addend: View | None
) -> None:
    """Add a `KGroupedProblem`, whose shapes have been checked, to a plan."""
    (m, k), n = a.shape, b.shape[0]
    if out.numel == 0:
        return
    if k == 0 or any(isinstance(x, Operand) and x.scales.numel == 0 for x in (a, b)):
        plan_no_products(plan, out, addend)
        return
    check_lengths(plan.operation, names[0], (m, k))
    check_lengths(plan.operation, names[1], (n, k))
    backend = choose_backend(plan, Product("k_grouped", names[0], a.format, b.format, depths=depths))
    a, b = _widened(plan, names[0], a), _widened(plan, names[1], b)
    if depths.is_flat:
        a, b = _whole_buffer(plan, names[0], a), _whole_buffer(plan, names[1], b)
    else:
        needs, order = backend.needs(a.format, b.format), _order(a, b, depths)
        a, b = loadable(plan, names[0], a, needs, order), loadable(plan, names[1], b, needs, order)
    backend.plan_k_grouped(plan, KGroupedProblem((m, n, k), a, b, out, depths, addend))


def _order(a: GemmOperand, b: GemmOperand, depths: KGroups) -> Order:
    """BF16 operands lie the same way, and across K where a group would start inside a vector."""
    starts_inside_vectors = depths.alignment * a.data.dtype.itemsize % ALIGNMENT != 0
    is_k_first = any(x.data.strides[1] != 1 for x in (a, b))
    return "k_first" if a.shape[1] > 1 and (is_k_first or starts_inside_vectors) else "k_last"


def _widened(plan: Plan, name: str, operand: GemmOperand) -> GemmOperand:
    """With FP32 scales. Their own shape says how many there are, as groups may each round theirs up."""
    if isinstance(operand, Unscaled):
        return operand
    data, scales, held = operand
    reach = scales.shape[1] * held.block[1] * held.scales_per_item
    covered = flatten_operand(plan, name, operand._replace(data=data._replace(shape=(data.shape[0], reach), dtype=FP8)))
    return Operand.of(data, covered.scales, covered.block)


def _whole_buffer(plan: Plan, name: str, operand: GemmOperand) -> GemmOperand:
    """A flat operand's rows are not those of its view, so it must be contiguous, and a copy cannot be padded."""
    data = operand.data
    if data.aligned and data.strides == (data.shape[1], 1):
        return operand
    plan.miss_tuned_path(f"{name} is strided or not 16-byte aligned, so each call copies it first", "Clone it")
    copy = plan.allocate(data.shape, data.dtype)
    plan.copy(f"copy {name} into aligned memory", copy.as_bytes(), data.as_bytes())
    return operand._replace(data=copy)


def _plan_k_grouped_linear(
    plan: Plan,
    x_data: View,
    x_scales: View,
    weight_data: View,
    weight_scales: View,
    ends: View | None,
    sizes: View | None,
    out: View | None,
    alignment: int,
    out_dtype: torch.dtype | None,
    accumulate: bool,
) -> tuple[View, ...]:
    name = plan.operation
    layout = ends or sizes
    if layout is None or (ends and sizes):
        raise bad_argument(name, "exactly one of ends and sizes", "be given", "both" if layout else "none")
    kind: KGroupKind = "ends" if ends else "sizes"
    check_k_group_layout(name, kind, layout)
    for operand, data in (("x", x_data), ("weight", weight_data)):
        if data.ndim != 2:
            raise bad_argument(name, operand, "have 2 dimensions", f"shape {list(data.shape)}")
    (m, _), (n, k) = x_data.shape, value_shape(weight_data)
    if value_shape(x_data)[1] != k:
        raise bad_argument(name, "x", f"have {k} columns like weight {[n, k]}", shape_of(x_data))
    a, b = describe_operand(name, "x", x_data, x_scales), describe_operand(name, "weight", weight_data, weight_scales)
    depths = KGroups(kind, layout, check_alignment(name, alignment))
    result = plan_result(plan, (layout.shape[0], m, n), torch.float32, out, out_dtype, accumulate)
    plan_k_grouped(plan, ("x", "weight"), a, b, result, depths, out if accumulate else None)
    return (result,) if out is None else ()


def _results(plan: Plan, x: View, *arguments: Any) -> list[View]:
    _, weight, _, ends, sizes, _, _, out_dtype, _ = arguments
    return [plan.allocate(((ends or sizes).shape[0], x.shape[0], weight.shape[0]), out_dtype or torch.float32)]


_OPTIONAL = ("ends", "sizes", "out")
_k_grouped_linear = Operation(
    "k_grouped_linear",
    ("the data of x", "the scales of x", "the data of weight", "the scales of weight", *_OPTIONAL),
    _plan_k_grouped_linear,
    optional=_OPTIONAL,
    writes=("out",),
    results=_results,
)
