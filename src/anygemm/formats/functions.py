"""`quantize` and `dequantize`: their checks and plans."""

import math

import torch

from anygemm.core.checks import check_dtype, check_flag, check_lengths
from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP8, NVFP4_WORDS, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View, row_major
from anygemm.formats.backends import BACKENDS, wide_scales
from anygemm.formats.conversions import flatten_operand
from anygemm.formats.operands import Operand, describe_operand, value_shape
from anygemm.formats.records import (
    E4M3,
    ELEMENTS,
    QUANTIZED_DTYPES,
    WHOLE_AXIS,
    Block,
    check_scale_dtype,
    check_wide_block,
    usual_block,
)
from anygemm.formats.scheme import Scheme
from anygemm.formats.words import is_single_word, single_word_strides
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def quantize(
    x: torch.Tensor,
    block: Block | None = None,
    *,
    dtype: torch.dtype = FP8,
    scale_dtype: torch.dtype | None = None,
    power_of_two: bool = False,
) -> Quantized:
    """Quantise to FP8 (E4M3) or FP4 (E2M1), with one scale for each block of the last two axes.

    A block's scale is `max(largest magnitude, 1e-30) / 448`, with 6 in place of 448 for FP4. Ties round to even. A NaN
    or infinity makes its whole block non-finite. FP4 needs an even last axis, and its scales are row-major.

    NVFP4 also has a global scale for each matrix: its largest finite magnitude over 6 x 448. A block's E4M3 scale is
    relative to that, and at least 2^-9.

    Args:
        x: BF16, FP16 or FP32, with any shape and strides.
        block: Rows and columns that share a scale, each a power of two up to 128. By default (1, 128), and
            (1, 32) for FP4. FP8 weights usually take (128, 128). Blocks at the edges may be partial.
            (1, None) gives FP8 one scale for each row, and (None, None) one for each matrix.
        dtype: `torch.float8_e4m3fn`, or `torch.float4_e2m1fn_x2`, which has two columns in each byte.
        scale_dtype: `torch.float32` or `torch.float8_e8m0fnu`. By default the first for FP8 and the second for FP4.
            FP4 with `torch.float8_e4m3fn` is NVFP4, in blocks of (1, 16) and with scales as `prepare` holds them.
        power_of_two: Round FP32 scales up to powers of two, as `float8_e8m0fnu` scales always are. In NVFP4, that
            is the global scale.

    Returns:
        Contiguous data and its scales. Per-row scales of FP8 are column-major, which `linear` reads fastest.
    """
    element = ELEMENTS.get(dtype, E4M3) if isinstance(dtype, torch.dtype) else E4M3  # The plan refuses other types.
    block = usual_block(element.dtype, scale_dtype) if block is None else block
    scale_dtype = element.usual_scale if scale_dtype is None else scale_dtype
    block = tuple(block) if isinstance(block, list) else block
    return Quantized(*_quantize((x,), block, dtype, scale_dtype, power_of_two))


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
    counts = [*shape[:-1], ceil_div(shape[-1], block_columns * scheme.format.scales_per_item)]
    if len(shape) > 1:
        counts[-2] = ceil_div(counts[-2], block_rows)
    counts[-1] += int(scheme.format.is_nvfp4)  # Its global scale. Torch 2.11 adds no bool to a symbolic size.
    strides = row_major(counts)
    if block_rows == 1 and scheme.column_major:
        strides = (*row_major(counts[:-1]), align(torch.sym_max(math.prod(counts[:-1]), 1), 4))
    if block_columns == 128 and is_single_word(scheme.scale_dtype, counts):
        strides = single_word_strides(counts)
    columns = shape[-1] // scheme.format.values_per_item
    pitch = align(columns, ALIGNMENT if scheme.aligned_rows else 1)
    data = plan.allocate((*shape[:-1], columns), scheme.dtype, row_major((*shape[:-1], pitch)))
    scales = plan.allocate(counts, scheme.scale_dtype, strides)
    return Operand.of(data, scales, ((1,) * len(shape) + scheme.block)[-len(shape) :])


def quantize_into(plan: Plan, x: View, out: Operand, scheme: Scheme) -> None:
    """`x` is not empty, and the leading axes of `out` merge."""
    keep = 1 if scheme.block[0] == 1 and not scheme.format.is_nvfp4 and x.flattened(1) else 2
    views = [plan.flatten("x", plan.flatten("x", view, keep), 2) for view in (x, out.data, out.scales)]
    check_lengths(plan.operation, "x", views[0].shape)
    if scheme.format.is_nvfp4:
        plan.compute("quantise to NVFP4 in PyTorch", wide_scales.quantize_nvfp4, *views, scheme)
    elif scheme.block[1] == WHOLE_AXIS:
        plan.compute("quantise whole rows in PyTorch", wide_scales.quantize_fp8, *views, scheme)
    else:
        plan.choose(BACKENDS).plan_quantize(plan, views[0], views[1], views[2], scheme)


def plan_dequantize(plan: Plan, name: str, operand: Operand, dtype: torch.dtype) -> View:
    out = plan.allocate(operand.shape, dtype)
    if out.numel:
        flat, flat_out = flatten_operand(plan, name, operand, keep=2), plan.flatten("out", out, 2)
        check_lengths(plan.operation, name, flat_out.shape)
        plan.choose(BACKENDS).plan_dequantize(plan, flat, flat_out)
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


def _scheme(block: Block, dtype: torch.dtype, scale_dtype: torch.dtype, power_of_two: bool) -> Scheme:
    """FP4's exponents are row-major, as in checkpoints, so that kernels can read four as a word."""
    sides = block[0] or WHOLE_AXIS, block[1] or WHOLE_AXIS
    if scale_dtype == FP8:
        return Scheme(sides, NVFP4_WORDS, power_of_two, dtype=dtype)
    return Scheme(sides, scale_dtype, power_of_two, column_major=dtype != FP4, dtype=dtype)


def _plan_quantize(
    plan: Plan, x: View, block: Block, dtype: torch.dtype, scale_dtype: torch.dtype, power_of_two: bool
) -> tuple[View, View]:
    check_float_input(plan.operation, "x", x)
    check_dtype(plan.operation, "the data (dtype)", dtype, QUANTIZED_DTYPES)
    block = check_wide_block(plan.operation, block, dtype)
    if x.shape[-1] % ELEMENTS[dtype].values_per_item:
        expected = f"have an even number of columns for {ELEMENTS[dtype].name}"
        raise bad_argument(plan.operation, "x", expected, f"shape {list(x.shape)}")
    check_scale_dtype(plan.operation, scale_dtype, dtype, block)
    rounded = check_flag(plan.operation, "power_of_two", power_of_two) or scale_dtype == UE8M0
    return plan_quantize(plan, x, _scheme(block, dtype, scale_dtype, rounded))[:2]


def _plan_dequantize(plan: Plan, data: View, scales: View, dtype: torch.dtype) -> tuple[View]:
    check_dtype(plan.operation, "the result (dtype)", dtype, FLOAT_DTYPES)
    return (plan_dequantize(plan, "quantized", describe_operand(plan.operation, "quantized", data, scales), dtype),)


_quantize = Operation(
    "quantize",
    ("x",),
    _plan_quantize,
    results=lambda plan, x, *options: allocate_quantized(plan, x.shape, _scheme(*options))[:2],
)
_dequantize = Operation(
    "dequantize",
    ("the data of quantized", "the scales of quantized"),
    _plan_dequantize,
    results=lambda plan, data, _, dtype: [plan.allocate(value_shape(data), dtype)],
)
