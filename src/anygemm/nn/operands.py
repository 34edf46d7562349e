"""The operands of a layer's three products, each contiguous along its sum and padded with zeros to whole vectors."""

import torch
from torch.nn.functional import pad

from anygemm.core.checks import check_dense, check_dtype
from anygemm.core.dtypes import FLOAT_DTYPES, FP4_DTYPES, FP8, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.integers import align, ceil_div
from anygemm.core.views import ALIGNMENT, View
from anygemm.formats.backends import BACKENDS
from anygemm.formats.functions import dequantize, quantize
from anygemm.formats.operands import full_scale_shape
from anygemm.gemm.problem import MMA_DEPTH
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

TOKEN_BLOCK = (1, 128)
WEIGHT_BLOCK = (128, 128)


def split_weight(
    operation: str, x: torch.Tensor, weight: torch.Tensor | Pair, axes: tuple[str, ...]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Check `x` against the weight before padding can hide a difference. A master weight has no scales."""
    if isinstance(weight, torch.Tensor):
        data, scales = weight, None
        check_dtype(operation, "weight, unless it is a pair (data, scales),", data.dtype, FLOAT_DTYPES)
    else:
        data, scales = split_pair(operation, "weight", weight)
        check_dense(operation, "the data of weight", data)
        check_dense(operation, "the scales of weight", scales)
        if scales.ndim != data.ndim:
            scales = scales.reshape(full_scale_shape(operation, "the scales of weight", data.shape, scales.shape))
    if data.ndim != len(axes):
        raise bad_argument(operation, "weight", f"have shape [{', '.join(axes)}]", list(data.shape))
    check_dense(operation, "x", x)
    check_dtype(operation, "x", x.dtype, FLOAT_DTYPES)
    columns = data.shape[-1] * (2 if data.dtype in FP4_DTYPES else 1)
    if x.ndim == 0 or x.shape[-1] != columns:
        expected = f"have {columns} columns like weight {list(data.shape)}"
        raise bad_argument(operation, "x", expected, f"shape {list(x.shape)}")
    return data, scales


def pad_to_vectors(x: torch.Tensor, axis: int = -1) -> torch.Tensor:
    """The zeros join the last scale block and add nothing to a sum."""
    missing = -x.shape[axis] % ALIGNMENT
    is_traced = torch.compiler.is_dynamo_compiling() or isinstance(missing, torch.SymInt)
    if is_traced or missing:  # To branch on a symbolic length would cost a second graph.
        return pad(x, (0, 0) * (-1 - axis) + (0, missing))
    return x


def quantize_rows(x: torch.Tensor, block: tuple[int, int] = TOKEN_BLOCK) -> Quantized:
    """Quantise in blocks of 1x128, for a product that sums along the last axis."""
    return quantize(pad_to_vectors(x), block)


def quantize_columns(x: torch.Tensor, block: tuple[int, int] = TOKEN_BLOCK) -> Quantized:
    """Quantise for a product that sums along the rows. The kernel transposes as it reads."""
    padded = pad_to_vectors(x, -2)
    if torch.compiler.is_dynamo_compiling():  # Strides depend on whether there are rows, which may depend on data.
        padded = pad(x, (0, 0, 0, max(padded.shape[-2], ALIGNMENT) - x.shape[-2]))
        torch._check(ceil_div(padded.shape[-2], block[1]) >= 1)
    return quantize(padded.mT, block)


def quantized_weight(data: torch.Tensor, scales: torch.Tensor | None) -> Pair:
    return quantize_rows(data, WEIGHT_BLOCK) if scales is None else (data, scales)


def forward_operands(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor | None) -> tuple[torch.Tensor, Pair]:
    return pad_to_vectors(x) if scales is None else x, quantized_weight(data, scales)


def transposed_weight(data: torch.Tensor, scales: torch.Tensor | None) -> Pair:
    """The values that the forward pass used, unless they are FP4 or their scales change too often along N."""
    if scales is None:
        return quantize_columns(data, WEIGHT_BLOCK)
    if data.dtype != FP8 or scales.dtype == PACKED_UE8M0 or scales.shape[-2] > ceil_div(data.shape[-2], MMA_DEPTH):
        return quantize_columns(dequantize((data, scales)), WEIGHT_BLOCK)
    return _transpose((data,))[0], scales.mT.contiguous()


def _allocate_transposed(plan: Plan, data: View) -> tuple[View]:
    return (plan.allocate((*data.shape[:-2], data.shape[-1], align(data.shape[-2], ALIGNMENT)), FP8),)


def _plan_transpose(plan: Plan, data: View) -> tuple[View]:
    (out,) = _allocate_transposed(plan, data)
    if out.numel:
        plan.choose(BACKENDS).plan_copy(plan, "transpose the weight", data.transposed(), out)
    return (out,)


_transpose = Operation("transpose_weight", ("the data of weight",), _plan_transpose, results=_allocate_transposed)
