"""`grouped_linear`, and the checks and planning that every GEMM with grouped rows goes through."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_lengths, check_output, is_number
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.integers import rising
from anygemm.core.views import View
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends import choose_backend
from anygemm.gemm.functions import plan_gemm, plan_no_products
from anygemm.gemm.operands import abutting, loadable, merge_leading_axes
from anygemm.gemm.problem import (
    CHECKPOINT_ORDER,
    GatedEpilogue,
    GemmOperand,
    GroupedProblem,
    Groups,
    LayoutKind,
    RowOrder,
    Unscaled,
)
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

MAX_ALIGNMENT = 1 << 15  # A row count that is rounded up to it must fit 32 bits.

_HINT_BITS = 3
_ORDER_GRAIN = 128  # Rows: the longest run of a `RowOrder`, and the reach of its shuffle.


def grouped_linear(
    x: Pair,
    weight: Pair,
    *,
    row_experts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    counts: torch.Tensor | None = None,
    alignment: int = 128,
    expected_rows: float | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Multiply each expert's rows of `x` by that expert's `weight[g].T`, in block-scaled FP8.

    One of `row_experts`, `ends` and `counts`, an int32 vector on the device, says which rows are whose. The other
    rows may hold anything. Their results are zero in the rest of a live block, and unspecified elsewhere.

    Without `expected_rows`, a buffer for `row_experts` is taken to have only live blocks, and one for `ends` to be
    sized for the worst case.

    Args:
        x: A pair `(data, scales)` of shape [M, K], or [G, M, K] with `counts`.
        weight: A pair of shape [G, N, K], in FP8 or FP4.
        row_experts: [M], each row's expert or -1. A block of `alignment` rows has one expert, and its -1s come last.
        ends: [G]. Expert g has the rows from `ends[g - 1]`, rounded up to `alignment`, to `ends[g]`.
        counts: [G]. Expert g has the first `counts[g]` rows of `x[g]`.
        alignment: The rows of a block, with `row_experts` or `ends`.
        expected_rows: An expert's live rows on average. It only picks the tiles.
        out: [M, N], or [G, M, N] with `counts`, in BF16, FP16 or FP32.
        out_dtype: The result's dtype. By default that of `out`, else BF16.

    Returns:
        `out`, or a new contiguous tensor. A backward pass through it raises.
    """
    name = "grouped_linear"
    tensors = (*split_pair(name, "x", x), *split_pair(name, "weight", weight), row_experts, ends, counts)
    return _grouped_linear.into(out, tensors, expected_rows, alignment, out_dtype)


def check_alignment(operation: str, alignment: int) -> int:
    if not is_number(alignment) or alignment not in range(1, MAX_ALIGNMENT + 1):
        raise bad_argument(operation, "alignment", f"be an integer from 1 to {MAX_ALIGNMENT}", repr(alignment))
    return int(alignment)


def with_coarse_hint(tensors: Sequence[Any], hint: float | None, *options: Hashable) -> tuple[Hashable, ...]:
    """Engines send new expected rows with nearly every batch, and each value would get a plan of its own."""
    if hint is None or not is_number(hint) or not math.isfinite(hint):
        return hint, *options  # The plan's checks judge it.
    fraction, exponent = math.frexp(hint)
    return round(math.ldexp(fraction, _HINT_BITS)) * 2.0 ** (exponent - _HINT_BITS), *options


def representative_buffer_rows(experts: int, alignment: int) -> list[int]:
    """Sample sizes of a contiguous buffer. With no hint, they lead to all but the rarest tiles."""
    first_blocks = rising(1, 1 << 10, 24)
    further_blocks = (experts + blocks for blocks in rising(1, max(experts, 1) << 6, 6))
    return sorted({round(blocks) * alignment for blocks in (*first_blocks, *further_blocks)})


def describe_groups(
    operation: str,
    names: tuple[str, str, str],
    a: View,
    b: View,
    kind: LayoutKind,
    layout: View,
    alignment: int,
    expected_rows: float | None,
) -> Groups:
    """Check the data of both operands and the layout against each other. `names` are theirs, in that order."""
    (a_name, b_name, layout_name), rank = names, 3 if kind == "counts" else 2
    if b.ndim != 3:
        raise bad_argument(operation, b_name, "have 3 dimensions, [experts, N, K]", f"shape {list(b.shape)}")
    if a.ndim != rank:
        raise bad_argument(operation, a_name, f"have {rank} dimensions", f"shape {list(a.shape)}")
    (experts, _, k), rows, like_b = value_shape(b), a.shape[-2], f"like {b_name} of {shape_of(b)}"
    if value_shape(a)[-1] != k:
        raise bad_argument(operation, a_name, f"have K = {k} {like_b}", shape_of(a))
    if rank == 3 and a.shape[0] != experts:
        raise bad_argument(operation, a_name, f"have {experts} groups {like_b}", f"shape {list(a.shape)}")
    check_dtype(operation, layout_name, layout.dtype, (torch.int32,))
    length, each = (rows, f"row of {a_name}") if kind == "row_experts" else (experts, f"group of {b_name}")
    if layout.shape != (length,):
        raise bad_argument(operation, layout_name, f"have shape [{length}], one for each {each}", list(layout.shape))
    is_capacity = expected_rows is None
    if expected_rows is None:
        expected_rows = rows if rank == 3 else rows / max(experts, 1)
    elif not is_number(expected_rows) or not math.isfinite(expected_rows):
        raise bad_argument(operation, "the expected rows", "be a finite number", repr(expected_rows))
    hint = min(max(float(expected_rows), 0.0), rows)
    alignment = 1 if rank == 3 else check_alignment(operation, alignment)
    return Groups(kind, layout, alignment, hint, is_capacity=is_capacity)


def check_grouped_output(operation: str, names: tuple[str, str, str], a: View, b: View, out: View) -> None:
    shape = (*a.shape[:-1], b.shape[1])
    if out.shape != shape:
        operands = f"{names[0]} of shape {list(a.shape)} and {names[1]} of shape {list(b.shape)}"
        groups = f", with {b.shape[0]} groups like" if a.ndim == 3 else " for"
        raise bad_argument(operation, names[2], f"have shape {list(shape)}{groups} {operands}", list(out.shape))
    check_output(operation, names[2], out, shape)


def plan_grouped(
    plan: Plan,
    names: tuple[str, str],
    a: GemmOperand,
    b: GemmOperand,
    out: View,
    groups: Groups,
    sources: View | None = None,
    gating: GatedEpilogue | None = None,
    addend: View | None = None,
    order: RowOrder = CHECKPOINT_ORDER,
    backend: GemmBackend | None = None,
    awaits_only_a: bool = False,
) -> None:
    """Add a `GroupedProblem`, whose shapes have been checked, to a plan. A layer chooses one `backend` for all."""
    if out.numel == 0 or b.data.shape[0] == 0:
        return
    if b.data.shape[2] == 0:
        plan_no_products(plan, out, addend)
        return
    check_lengths(plan.operation, names[0], a.shape + out.shape)
    check_lengths(plan.operation, names[1], b.shape)
    check_order(plan.operation, names[1], b, order)
    backend = backend or choose_backend(plan, Product("grouped", names[0], a.format, b.format))
    shape, needs, steps = (out.shape[-2], *b.shape[1:]), backend.needs(a.format, b.format), len(plan.steps)
    a, b = (
        merge_leading_axes(plan, names[0], a, needs, a.data.ndim - 1),
        merge_leading_axes(plan, names[1], b, needs, 2),
    )
    a = loadable(plan, names[0], a, needs, "either" if groups.kind == "counts" else "k_last")
    b = loadable(plan, names[1], b, needs, "k_last" if order.data_run else "either")
    if order.data_run and needs.abutting_experts:
        b = abutting(plan, names[1], b)
    awaits_only_a &= len(plan.steps) == steps  # Else the previous kernel is a copy.
    backend.plan_grouped(plan, GroupedProblem(shape, a, b, out, groups, sources, gating, addend, order, awaits_only_a))


def check_order(operation: str, name: str, weight: GemmOperand, order: RowOrder) -> None:
    multiple = 2 * _ORDER_GRAIN if order.data_run or order.scale_run else _ORDER_GRAIN if order.shuffles_scales else 1
    if weight.shape[-2] % multiple:
        expected = f"have a multiple of {multiple} rows, as they are stored out of order"
        raise bad_argument(operation, name, expected, shape_of(weight.data))


def plan_batched(
    plan: Plan, names: tuple[str, str], a: GemmOperand, b: GemmOperand, out: View, addend: View | None
) -> None:
    """Add `out[g] = a[g] @ b[g].T + addend[g]`, whose shapes have been checked, to a plan."""
    if out.shape[0] != 1:
        plan_grouped(plan, names, a, b, out, Groups("counts", None, 1, out.shape[1]), addend=addend)
        return
    a, b = (
        Operand.of(_only(x.data), _only(x.scales), x.block[1:]) if isinstance(x, Operand) else Unscaled(_only(x.data))
        for x in (a, b)
    )
    plan_gemm(plan, names, a, b, _only(out), addend and _only(addend))  # This one can split K.


def _only(batch: View) -> View:
    return batch._replace(shape=batch.shape[1:], strides=batch.strides[1:])


def _plan_grouped_linear(
    plan: Plan,
    x_data: View,
    x_scales: View,
    weight_data: View,
    weight_scales: View,
    row_experts: View | None,
    ends: View | None,
    counts: View | None,
    out: View | None,
    expected_rows: float | None,
    alignment: int,
    out_dtype: torch.dtype | None,
) -> tuple[View, ...]:
    name = plan.operation
    layouts: dict[LayoutKind, View | None] = {"row_experts": row_experts, "ends": ends, "counts": counts}
    given = {kind: layout for kind, layout in layouts.items() if layout is not None}
    if len(given) != 1:
        raise bad_argument(name, "exactly one of row_experts, ends and counts", "be given", list(given) or "none")
    ((kind, layout),) = given.items()
    groups = describe_groups(name, ("x", "weight", kind), x_data, weight_data, kind, layout, alignment, expected_rows)
    a, b = describe_operand(name, "x", x_data, x_scales), describe_operand(name, "weight", weight_data, weight_scales)
    if out_dtype is not None:
        check_dtype(name, "the result (out_dtype)", out_dtype, FLOAT_DTYPES)
    result = out or plan.allocate((*x_data.shape[:-1], weight_data.shape[1]), out_dtype or torch.bfloat16)
    check_grouped_output(name, ("x", "weight", "out"), x_data, weight_data, result)
    check_dtype(name, "out", result.dtype, (out_dtype or result.dtype,))
    plan_grouped(plan, ("x", "weight"), a, b, result, groups)
    return (result,) if out is None else ()


def _results(plan: Plan, x: View, *arguments: Any) -> list[View]:
    _, weight, *_, out_dtype = arguments
    return [plan.allocate((*x.shape[:-1], weight.shape[1]), out_dtype or torch.bfloat16)]


_OPTIONAL = ("row_experts", "ends", "counts", "out")
_grouped_linear = Operation(
    "grouped_linear",
    ("the data of x", "the scales of x", "the data of weight", "the scales of weight", *_OPTIONAL),
    _plan_grouped_linear,
    optional=_OPTIONAL,
    writes=("out",),
    results=_results,
    adapt=with_coarse_hint,
)
