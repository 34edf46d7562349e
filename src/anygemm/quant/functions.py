"""`quantize` and `dequantize`: their checks and plans."""

import math

import torch

from anygemm.core.errors import bad_argument
from anygemm.core.formats import (
    BLOCKS,
    FLOAT_DTYPES,
    FP8,
    UE8M0,
    Operand,
    Pair,
    Quantized,
    check_dtype,
    check_lengths,
    describe_operand,
    split_pair,
)
from anygemm.core.integers import align, ceil_div
from anygemm.core.settings import check_flag, is_number
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.quant import portable, reference
from anygemm.quant.operands import flatten_operand
from anygemm.quant.scheme import Scheme
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def quantize(
    x: torch.Tensor,
    block: tuple[int, int] = (1, 128),
    *,
    scale_dtype: torch.dtype = torch.float32,
    power_of_two: bool = False,
) -> Quantized:
    """Quantise to FP8 (E4M3), with one scale for each block of the last two axes.

    Args:
        x: BF16, FP16 or FP32, with any shape and strides.
        block: Rows and columns that share a scale, each a power of two up to 128. Activations usually take
            (1, 128) and weights (128, 128). Blocks at the edges may be partial.
        scale_dtype: `torch.float32` or `torch.float8_e8m0fnu`.
        power_of_two: Round FP32 scales up to powers of two, as `float8_e8m0fnu` scales always are.

    Returns:
        Contiguous data and its scales. Per-row scales are column-major, which `linear` reads fastest.
    """
    block = tuple(block) if isinstance(block, list) else block
    return Quantized(*_quantize((x,), block, scale_dtype, power_of_two))


def dequantize(quantized: Pair, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Multiply each value of a pair `(data, scales)` by its block's scale in FP32, and round to `dtype`."""
    return _dequantize(split_pair("dequantize", "quantized", quantized), dtype)[0]


def plan_quantize(plan: Plan, x: View, scheme: Scheme) -> Operand:
    """Add the quantisation of `x`, whose dtype and scheme have been checked, to a plan."""
    result = allocate_quantized(plan, x.shape, scheme)
    if x.numel:
        quantize_into(plan, x, result, scheme)
    return result


def allocate_quantized(plan: Plan, shape: tuple[int, ...], scheme: Scheme) -> Operand:
    block_rows, block_columns = scheme.block
    counts = [*shape[:-1], ceil_div(shape[-1], block_columns * scheme.packing)]
    if len(shape) > 1:
        counts[-2] = ceil_div(counts[-2], block_rows)
    strides = row_major(counts)
    if block_rows == 1 and scheme.column_major:
        strides = (*row_major(counts[:-1]), align(torch.sym_max(math.prod(counts[:-1]), 1), 4))
    pitch = align(shape[-1], ALIGNMENT if scheme.aligned_rows else 1)
    data = plan.allocate(shape, FP8, row_major((*shape[:-1], pitch)))
    scales = plan.allocate(counts, scheme.scale_dtype, strides)
    return Operand(data, scales, ((1,) * len(shape) + scheme.block)[-len(shape) :])


def quantize_into(plan: Plan, x: View, out: Operand, scheme: Scheme) -> None:
    """`x` is not empty, and the leading axes of `out` merge."""
    keep = 1 if scheme.block[0] == 1 and x.flattened(1) else 2
    views = [plan.flatten("x", plan.flatten("x", view, keep), 2) for view in (x, out.data, out.scales)]
    check_lengths(plan.operation, "x", views[0].shape)
    if plan.backend == "reference":
        plan.compute("quantise in PyTorch", reference.quantize, *views, scheme)
    else:
        portable.quantize(plan, views[0], views[1], views[2], scheme)


def plan_dequantize(plan: Plan, name: str, operand: Operand, dtype: torch.dtype) -> View:
    out = plan.allocate(operand.data.shape, dtype)
    if out.numel:
        data, scales, block = flatten_operand(plan, name, operand, keep=2)
        check_lengths(plan.operation, name, data.shape)
        flat_out = plan.flatten("out", out, 2)
        if plan.backend == "reference":
            plan.compute("dequantise in PyTorch", reference.dequantize, data, scales, flat_out, block)
        else:
            portable.dequantize(plan, Operand(data, scales, block), flat_out)
    return out


def describe_tokens(operation: str, x: View, scales: View | None) -> Operand | None:
    """Check tokens of either form, and describe them if they are a pair."""
    if scales is not None:
        return describe_operand(operation, "x", x, scales)
    check_float_input(operation, "x, unless it is a pair (data, scales),", x)
    return None


def check_float_input(operation: str, name: str, x: View) -> None:
    check_dtype(operation, name, x.dtype, FLOAT_DTYPES)
    if x.ndim == 0:
        raise bad_argument(operation, name, "have at least 1 dimension", "a scalar")


def _plan_quantize(
    plan: Plan, x: View, block: tuple[int, int], scale_dtype: torch.dtype, power_of_two: bool
) -> tuple[View, View]:
    check_float_input(plan.operation, "x", x)
    if not (isinstance(block, tuple) and len(block) == 2 and all(is_number(n) and n in BLOCKS for n in block)):
        raise bad_argument(plan.operation, "block", "be (rows, columns), each a power of two up to 128", repr(block))
    check_dtype(plan.operation, "the scales (scale_dtype)", scale_dtype, (torch.float32, UE8M0))
    rounded = check_flag(plan.operation, "power_of_two", power_of_two) or scale_dtype == UE8M0
    return plan_quantize(plan, x, Scheme((int(block[0]), int(block[1])), scale_dtype, rounded))[:2]


def _plan_dequantize(plan: Plan, data: View, scales: View, dtype: torch.dtype) -> tuple[View]:
    check_dtype(plan.operation, "the result (dtype)", dtype, FLOAT_DTYPES)
    return (plan_dequantize(plan, "quantized", describe_operand(plan.operation, "quantized", data, scales), dtype),)


_quantize = Operation(
    "quantize",
    ("x",),
    _plan_quantize,
    results=lambda plan, x, block, scale_dtype, _: allocate_quantized(plan, x.shape, Scheme(block, scale_dtype))[:2],
)
_dequantize = Operation(
    "dequantize",
    ("the data of quantized", "the scales of quantized"),
    _plan_dequantize,
    results=lambda plan, data, _, dtype: [plan.allocate(data.shape, dtype)],
)
