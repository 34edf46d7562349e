"""`linear`, and the checks and planning that every dense GEMM goes through."""

from typing import Any, Literal

import torch

from anygemm.core.checks import check_flag
from anygemm.core.errors import bad_argument
from anygemm.core.formats import (
    FLOAT_DTYPES,
    MX_BLOCK,
    Operand,
    Pair,
    check_dtype,
    check_lengths,
    check_output,
    describe_operand,
    shape_of,
    split_pair,
    value_shape,
)
from anygemm.core.integers import align
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm import reference
from anygemm.gemm.hopper import dense as hopper
from anygemm.gemm.portable import dense as portable
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH, Factor, Gaps, Problem, Unscaled, scale_depth
from anygemm.quant.functions import describe_tokens, plan_quantize
from anygemm.quant.operands import align_rows, flatten_operand
from anygemm.quant.scheme import Scheme
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

Order = Literal["either", "k_last", "k_first"]  # Which axis of BF16 matrices a kernel needs to be contiguous.

_PLANNERS = {"hopper": hopper.plan_gemm, "portable": portable.plan_gemm, "reference": reference.plan_gemm}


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

    Args:
        x: [..., K]. A pair `(data, scales)`, or a float tensor, which is quantised per row in the weight's
            blocks along K, or in blocks of 128 for an FP4 weight.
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
    a: Factor,
    b: Factor,
    out: View,
    addend: View | None = None,
    bias: View | None = None,
    alpha: float | None = None,
    gaps: Gaps | None = None,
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
    route_tokens(plan, names[0], a)
    if gaps and plan.backend == "hopper" and not hopper.stores_gaps(gaps, out):
        remedy = "Make the outer parts multiples of 64 and the gap one of 8, and align the result's rows to 16 bytes"
        use_portable(plan, f"the Hopper kernel cannot store heads split as {tuple(gaps)} in this result", remedy)
    with plan.as_matrix(out) as matrix:
        a, b = flatten_factor(plan, names[0], a), flatten_factor(plan, names[1], b)
        shape = a.shape[0], b.shape[0], b.shape[1]
        a, b = prepare_operands(plan, names, a, b)
        problem = Problem(shape, a, b, matrix, addend and plan.flatten("out", addend), bias, alpha, gaps)
        _PLANNERS[plan.backend](plan, problem)


def plan_summed(plan: Plan, names: tuple[str, str], a: View, b: View, out: View, addend: View | None) -> None:
    """Add the sum of a batch of BF16 products to a plan. The shapes [B, M, K], [B, N, K] and [M, N] are checked."""
    (batches, m, k), n = a.shape, b.shape[1]
    if out.numel == 0:
        return
    if batches * k == 0:
        plan_no_products(plan, out, addend)
        return
    check_lengths(plan.operation, f"the joined matrices of {names[0]}", (m, n, batches * align(k, K_BLOCK)))
    if plan.backend == "hopper":
        plan.backend, plan.reason = "portable", "a sum over batches has one kernel for all GPUs"
    left, right = prepare_operands(plan, names, Unscaled(a), Unscaled(b))
    _PLANNERS[plan.backend](plan, Problem((m, n, k), left, right, out, addend))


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


def use_portable(plan: Plan, reason: str, remedy: str) -> None:
    if plan.backend != "reference":
        plan.backend, plan.reason = "portable", reason
        plan.miss_tuned_path(reason, remedy)


def route_tokens(plan: Plan, name: str, tokens: Factor) -> None:
    if tokens.is_fp4 and plan.backend == "hopper":
        use_portable(plan, f"{name} is FP4, which the Hopper kernel takes only as weights", "Quantise it to FP8")


def flatten_factor(plan: Plan, name: str, factor: Factor, keep: int = 1) -> Factor:
    """BF16 operands come with no axes to merge."""
    return flatten_operand(plan, name, factor, keep, keeps_words=True) if isinstance(factor, Operand) else factor


def prepare_operands(
    plan: Plan, names: tuple[str, str], a: Factor, b: Factor, orders: tuple[Order, Order] = ("either", "either")
) -> tuple[Factor, Factor]:
    depth, has_fp4 = scale_depth(a, b), a.is_fp4 or b.is_fp4
    a, b = (
        loadable(plan, name, x, depth, has_fp4) if isinstance(x, Operand) else _loadable_values(plan, name, x, order)
        for name, x, order in zip(names, (a, b), orders, strict=True)
    )
    return a, b


def _loadable_values(plan: Plan, name: str, values: Unscaled, order: Order) -> Unscaled:
    data = values.data
    has_aligned_columns = values.is_transposed and data.transposed().has_aligned_rows
    fits = (order != "k_first" and data.has_aligned_rows) or (order != "k_last" and has_aligned_columns)
    if fits or plan.backend == "reference":
        return values
    along = {"either": "either axis", "k_last": "K", "k_first": "the axis other than K"}[order]
    plan.miss_tuned_path(
        f"{name} has no contiguous, 16-byte aligned runs along {along}, so each call copies it first",
        "Make it contiguous and aligned",
    )
    source = data.transposed() if order == "k_first" else data
    copy = align_rows(plan, f"copy {name} into aligned rows", source)._replace(shape=source.shape)
    return Unscaled(copy.transposed() if order == "k_first" else copy)


def loadable(plan: Plan, name: str, operand: Operand, scale_depth: int, has_fp4: bool) -> Operand:
    """Kernels load 16 bytes at a time along K. Copying what they cannot is far cheaper than loading it bytewise.

    A copy is padded with zeros along K. `scale_depth` is the finer of both operands' scale blocks along K, and
    `has_fp4` says that either is FP4.
    """
    data, is_bytewise = operand.data, scale_depth < MMA_DEPTH
    grain = MX_BLOCK if has_fp4 and plan.backend == "portable" else ALIGNMENT  # The values in 16 bytes.
    if plan.backend == "reference":
        return operand
    if is_bytewise:
        plan.backend, plan.reason = "portable", f"scale blocks of {scale_depth} along K"
        plan.miss_tuned_path(
            f"scale blocks of {scale_depth} along K are too fine for tensor cores, so the product is in FP32",
            "Quantise in blocks of 32, 64 or 128 along K",
        )
    if data.strides[-1] != 1 and data.shape[-1] > 1:
        fault, remedy = "is not contiguous along K", "Store it with unit stride along K"
    elif is_bytewise:
        return operand
    elif plan.backend == "portable" and operand.shape[-1] % grain:  # TMA fills a row's end with zeros by itself.
        fault, remedy = f"has a K that is not a multiple of {grain}", "Pad K with zeros"
    elif not data.has_aligned_rows:
        fault, remedy = "has rows that are not 16-byte aligned, or that overlap", "Make it contiguous and aligned"
    else:
        return operand
    plan.miss_tuned_path(f"{name} {fault}, so each call copies it first", remedy)
    copy = align_rows(plan, f"copy {name} into aligned rows", data, ALIGNMENT if operand.is_fp4 else grain)
    return operand._replace(data=copy._replace(shape=data.shape) if is_bytewise else copy)  # Padding has no scale.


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
    depth = K_BLOCK if weight.is_fp4 else min(max(weight.block[1], MMA_DEPTH), K_BLOCK)
    a = describe_tokens(name, x, x_scales) or plan_quantize(plan, x, Scheme((1, depth), aligned_rows=True))
    if value_shape(x)[-1] != k:
        like = f"FP4 weight {[n, k]}" if weight.is_fp4 else f"weight {[n, k]}"
        raise bad_argument(name, "x", f"have {k} columns like {like}", shape_of(x))
    if bias is not None:
        check_dtype(name, "bias", bias.dtype, FLOAT_DTYPES)
        if bias.shape != (n,):
            raise bad_argument(name, "bias", f"have shape {[n]}", list(bias.shape))
    default = x.dtype if x_scales is None else torch.bfloat16
    result = plan_result(plan, (*x.shape[:-1], n), default, out, out_dtype, accumulate)
    plan_gemm(plan, ("x", "weight"), a, weight, result, out if accumulate else None, bias)
    return (result,) if out is None else ()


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
