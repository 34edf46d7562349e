"""`linear`, and the checks and planning that every dense FP8 GEMM goes through."""

import torch

from anygemm.core.errors import bad_argument
from anygemm.core.formats import (
    FLOAT_DTYPES,
    Operand,
    Pair,
    check_dtype,
    check_lengths,
    check_output,
    describe_operand,
    split_pair,
)
from anygemm.core.settings import check_flag
from anygemm.core.views import ALIGNMENT, View
from anygemm.gemm import reference
from anygemm.gemm.hopper import dense as hopper
from anygemm.gemm.portable import dense as portable
from anygemm.gemm.problem import K_BLOCK, MMA_DEPTH, Problem
from anygemm.quant.functions import describe_tokens, plan_quantize
from anygemm.quant.operands import align_rows, flatten_operand
from anygemm.quant.scheme import Scheme
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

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
            blocks along K.
        weight: A pair of shape [N, K].
        bias: [N], in BF16, FP16 or FP32.
        out: [..., N], in BF16, FP16 or FP32, with any strides. It must not overlap the inputs.
        out_dtype: The result's dtype. By default that of `out`, else that of a float `x`, else BF16.
        accumulate: Add the result to what `out` holds.

    Returns:
        `out`, or a new contiguous tensor. No gradient is recorded.
    """
    data, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair("linear", "x", x)
    return _linear.into(out, (data, scales, *split_pair("linear", "weight", weight), bias), out_dtype, accumulate)


def plan_gemm(
    plan: Plan,
    names: tuple[str, str],
    a: Operand,
    b: Operand,
    out: View,
    addend: View | None = None,
    bias: View | None = None,
) -> None:
    """Add `out = a @ b.T + addend + bias` to a plan. The shapes [..., K], [N, K] and [..., N] have been checked."""
    if out.numel == 0:
        return
    if b.data.shape[1] == 0:
        plan.compute("write the sum of no products", reference.store, out, None, addend, bias)
        return
    check_lengths(plan.operation, names[0], (out.numel // out.shape[-1], a.data.shape[-1]))
    check_lengths(plan.operation, names[1], b.data.shape)
    with plan.as_matrix(out) as matrix:
        a, b = flatten_operand(plan, names[0], a), flatten_operand(plan, names[1], b)
        shape = a.data.shape[0], b.data.shape[0], b.data.shape[1]
        a, b = prepare_operands(plan, names, a, b)
        _PLANNERS[plan.backend](plan, Problem(shape, a, b, matrix, addend and plan.flatten("out", addend), bias))


def prepare_operands(plan: Plan, names: tuple[str, str], a: Operand, b: Operand) -> tuple[Operand, Operand]:
    scale_depth = min(a.block[-1], b.block[-1])
    return loadable(plan, names[0], a, scale_depth), loadable(plan, names[1], b, scale_depth)


def loadable(plan: Plan, name: str, operand: Operand, scale_depth: int) -> Operand:
    """Kernels load 16 bytes at a time along K. Copying what they cannot is far cheaper than loading it bytewise.

    A copy is padded with zeros along K. `scale_depth` is the finer of both operands' scale blocks along K.
    """
    data, is_bytewise = operand.data, scale_depth < MMA_DEPTH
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
    elif plan.backend == "portable" and data.shape[-1] % ALIGNMENT:  # TMA fills a row's end with zeros by itself.
        fault, remedy = "has a K that is not a multiple of 16", "Pad K with zeros"
    elif not data.has_aligned_rows:
        fault, remedy = "has rows that are not 16-byte aligned, or that overlap", "Make it contiguous and aligned"
    else:
        return operand
    plan.miss_tuned_path(f"{name} {fault}, so each call copies it first", remedy)
    copy = align_rows(plan, f"copy {name} into aligned rows", data)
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
    n, k = weight_data.shape
    scheme = Scheme((1, min(max(weight.block[1], MMA_DEPTH), K_BLOCK)), aligned_rows=True)
    a = describe_tokens(name, x, x_scales) or plan_quantize(plan, x, scheme)
    if x.shape[-1] != k:
        raise bad_argument(name, "x", f"have {k} columns like weight {[n, k]}", f"shape {list(x.shape)}")
    if bias is not None:
        check_dtype(name, "bias", bias.dtype, FLOAT_DTYPES)
        if bias.shape != (n,):
            raise bad_argument(name, "bias", f"have shape {[n]}", list(bias.shape))
    if out_dtype is not None:
        check_dtype(name, "the result (out_dtype)", out_dtype, FLOAT_DTYPES)
    if check_flag(name, "accumulate", accumulate) and out is None:
        raise bad_argument(name, "out", "be given, as accumulate is True", None)

    shape = (*x.shape[:-1], n)
    result = out or plan.allocate(shape, out_dtype or (x.dtype if x_scales is None else torch.bfloat16))
    check_output(name, "out", result, shape)
    check_dtype(name, "out", result.dtype, (out_dtype or result.dtype,))
    plan_gemm(plan, ("x", "weight"), a, weight, result, out if accumulate else None, bias)
    return (result,) if out is None else ()


_linear = Operation(
    "linear",
    ("x", "the scales of x", "the data of weight", "the scales of weight", "bias", "out"),
    _plan_linear,
    optional=("the scales of x", "bias", "out"),
)
