"""`linear`, and the checks and planning that every dense GEMM goes through."""

from typing import Any

import torch

from anygemm.core.checks import check_dtype, check_flag, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.formats.functions import describe_tokens, plan_quantize
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.formats.records import BF16, ELEMENTS
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backend import Product
from anygemm.gemm.backends import choose_backend, is_weight_only, reference
from anygemm.gemm.operands import float_tokens, loadable, merge_leading_axes
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH, GemmOperand, HeadSplits, Problem, Unscaled
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_NAMES = ("x", "weight")


def linear(
    x: torch.Tensor | Pair,
    weight: Pair,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
) -> torch.Tensor:
    """Compute `x @ weight.T + bias` in block-scaled FP8, summing the blocks in FP32.

    The sum of the blocks, the bias and the old `out` is rounded once. `out` must not overlap itself, or be a leaf that
    needs a gradient. A float `x` is never quantised in blocks under 32.

    An FP4 weight's exponents are read in place if they are packed in words, or are bytes that are contiguous along K,
    aligned, and a multiple of four in each row. `prepare` gives them the fastest layout.

    Args:
        x: [..., K]. A pair `(data, scales)`, or a float tensor, which is quantised per row in the weight's
            blocks along K, or in blocks of 128 for an FP4 weight. On SM80 and SM86 it stays in 16 bits, as it does
            on SM89 for few rows, and up to SM90 for NVFP4.
        weight: A pair of shape [N, K], in FP8 or FP4.
        bias: [N], in BF16, FP16 or FP32.
        out: [..., N], in BF16, FP16 or FP32, with any strides.
        out_dtype: The result's dtype. By default that of `out`, else that of a float `x`, else BF16.
        accumulate: Add the result to what `out` holds.

    Returns:
        `out`, or a new contiguous tensor. A backward pass through it raises.
    """
    data, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair("linear", "x", x)
    return _linear.into(out, (data, scales, *split_pair("linear", "weight", weight), bias), out_dtype, accumulate)


def plan_gemm(
    plan: Plan,
    names: tuple[str, str],
    a: GemmOperand,
    b: GemmOperand,
    out: View,
    addend: View | None = None,
    bias: View | None = None,
    alpha: float | None = None,
    gaps: HeadSplits | None = None,
) -> None:
    """Add a `Problem` to a plan. The shapes [..., K], [N, K] and [..., N] have been checked."""
    if out.numel == 0:
        return
    if b.data.shape[1] == 0:
        for part in gaps.parts(out) if gaps else (out,):
            plan_no_products(plan, part, addend, bias)
        return
    check_lengths(plan.operation, names[0], (out.numel // out.shape[-1], a.shape[-1]))
    check_lengths(plan.operation, names[1], (*b.shape, out.shape[-1], b.shape[0] + (gaps.right if gaps else 0)))
    backend = choose_backend(plan, Product("dense", names[0], a.format, b.format, out, gaps))
    with plan.as_matrix(out) as matrix:
        needs = backend.needs(a.format, b.format)
        a, b = merge_leading_axes(plan, names[0], a, needs), merge_leading_axes(plan, names[1], b, needs)
        shape = a.shape[0], b.shape[0], b.shape[1]
        a, b = loadable(plan, names[0], a, needs), loadable(plan, names[1], b, needs)
        addend = addend and plan.flatten("out", addend)
        backend.plan_dense(plan, Problem(shape, a, b, matrix, addend, bias, alpha, gaps))


def plan_summed(plan: Plan, names: tuple[str, str], a: View, b: View, out: View, addend: View | None) -> None:
    """Add the sum of a batch of BF16 products to a plan. The shapes [B, M, K], [B, N, K] and [M, N] are checked."""
    (batches, m, k), n = a.shape, b.shape[1]
    if out.numel == 0:
        return
    if batches * k == 0:
        plan_no_products(plan, out, addend)
        return
    check_lengths(plan.operation, f"the joined matrices of {names[0]}", (m, n, batches * align(k, K_BLOCK)))
    backend = choose_backend(plan, Product("summed", names[0], BF16, BF16))
    needs = backend.needs(BF16, BF16)
    left, right = loadable(plan, names[0], Unscaled(a), needs), loadable(plan, names[1], Unscaled(b), needs)
    backend.plan_dense(plan, Problem((m, n, k), left, right, out, addend))


def plan_no_products(plan: Plan, out: View, addend: View | None = None, bias: View | None = None) -> None:
    plan.compute("write the sum of no products", reference.store, out, addend, bias)


def plan_result(
    plan: Plan, shape: tuple[int, ...], default: torch.dtype, out: View | None, dtype: torch.dtype | None, adds: bool
) -> View:
    """Check a native function's `out`, `out_dtype` and `accumulate`, and give the tensor to write."""
    name = plan.operation
    if dtype is not None:
        check_dtype(name, "the result (out_dtype)", dtype, FLOAT_DTYPES)
    if check_flag(name, "accumulate", adds) and out is None:
        raise bad_argument(name, "out", "be given, as accumulate is True", None)
    result = out or plan.allocate(shape, dtype or default)
    check_output(name, "out", result, shape)
    check_dtype(name, "out", result.dtype, (dtype or result.dtype,))
    return result


def _plan_linear(
    plan: Plan,
    x: View,
    x_scales: View | None,
    weight_data: View,
    weight_scales: View,
    bias: View | None,
    out: View | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
) -> tuple[View, ...]:
    name = plan.operation
    if weight_data.ndim != 2:
        raise bad_argument(name, "weight", "have 2 dimensions", f"shape {list(weight_data.shape)}")
    weight = describe_operand(name, "weight", weight_data, weight_scales)
    n, k = weight.shape
    is_packed = weight.format.values_per_item > 1
    pair = describe_tokens(name, x, x_scales)
    if value_shape(x)[-1] != k:
        like = f"{ELEMENTS[weight_data.dtype].name} weight {[n, k]}" if is_packed else f"weight {[n, k]}"
        raise bad_argument(name, "x", f"have {k} columns like {like}", shape_of(x))
    if bias is not None:
        check_dtype(name, "bias", bias.dtype, FLOAT_DTYPES)
        if bias.shape != (n,):
            raise bad_argument(name, "bias", f"have shape {[n]}", list(bias.shape))
    default = x.dtype if x_scales is None else torch.bfloat16
    result = plan_result(plan, (*x.shape[:-1], n), default, out, out_dtype, accumulate)
    addend = out if accumulate else None
    if pair:
        plan_gemm(plan, _NAMES, pair, weight, result, addend, bias)
    elif x.numel and result.numel and is_weight_only(plan, x.numel // k, weight):
        _plan_weight_only(plan, x, weight, result, addend, bias)
    else:
        _plan_float_gemm(plan, x, weight, result, addend, bias)
    return (result,) if out is None else ()


def _plan_weight_only(plan: Plan, x: View, weight: Operand, out: View, addend: View | None, bias: View | None) -> None:
    check_lengths(plan.operation, "x", (x.numel // x.shape[-1], x.shape[-1]))
    check_lengths(plan.operation, "weight", weight.shape)
    backend = choose_backend(plan, Product("dense", "x", BF16, weight.format))
    needs = backend.needs(BF16, weight.format)
    b = loadable(plan, "weight", merge_leading_axes(plan, "weight", weight, needs), needs)
    a = float_tokens(plan, "x", x, b)
    with plan.as_matrix(out) as matrix:
        addend = addend and plan.flatten("out", addend)
        backend.plan_dense(plan, Problem((a.shape[0], b.shape[0], b.shape[1]), a, b, matrix, addend, bias))


def _plan_float_gemm(plan: Plan, x: View, weight: Operand, out: View, addend: View | None, bias: View | None) -> None:
    """Quantise the tokens inside the GEMM where the back end gains by that, and else in a kernel before it."""
    is_packed = weight.format.values_per_item > 1  # Its scales are folded in, so they leave the tokens' blocks free.
    scheme = Scheme((1, K_BLOCK if is_packed else min(max(weight.block[1], MMA_DEPTH), K_BLOCK)), aligned_rows=True)
    rows, results = x.flattened(1), out.flattened(1)
    if rows and results and x.numel and out.numel:
        backend = choose_backend(plan, Product("dense", "x", scheme.format, weight.format, out))
        if backend.quantises_tokens(plan, Unscaled(rows), weight):
            check_lengths(plan.operation, "weight", weight.shape)
            shape = rows.shape[0], weight.shape[0], weight.shape[1]
            backend.plan_dense(plan, Problem(shape, Unscaled(rows), weight, results, addend and results, bias))
            return
    plan_gemm(plan, _NAMES, plan_quantize(plan, x, scheme), weight, out, addend, bias)


def _results(plan: Plan, x: View, *arguments: Any) -> list[View]:
    x_scales, weight, *_, out_dtype, _ = arguments
    default = x.dtype if x_scales is None else torch.bfloat16
    return [plan.allocate((*x.shape[:-1], weight.shape[0]), out_dtype or default)]


_linear = Operation(
    "linear",
    ("x", "the scales of x", "the data of weight", "the scales of weight", "bias", "out"),
    _plan_linear,
    optional=("the scales of x", "bias", "out"),
    writes=("out",),
    results=_results,
)
