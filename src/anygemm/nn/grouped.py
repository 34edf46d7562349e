"""`grouped_linear` with an FP8 backward pass."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from anygemm.core.checks import check_dense
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized
from anygemm.core.integers import align
from anygemm.formats.functions import quantize
from anygemm.gemm import grouped as gemm
from anygemm.gemm.k_grouped import k_grouped_linear
from anygemm.gemm.problem import K_BLOCK
from anygemm.nn.autograd import is_trained, remember_settings, restore_settings, result_dtype
from anygemm.nn.operands import forward_operands, quantize_columns, quantize_rows, split_weight, transposed_weight
from anygemm.nn.recomputation import as_one_operation, unseen


def grouped_linear(
    x: torch.Tensor, weight: torch.Tensor | Pair, *, ends: torch.Tensor, alignment: int = 128
) -> torch.Tensor:
    """Multiply each expert's rows of `x` by that expert's `weight[g].T` in block-scaled FP8, with gradients.

    Dead rows may hold anything, in `x` and in the result's gradient. They are zero in the result and in x's gradient.

    Unlike the products, zeroing and quantising take time for dead rows too. An expert with no rows gets a zero
    gradient. An alignment that is not a multiple of 128 costs a gather of both operands of the weight's gradient.

    Args:
        x: [M, K], in BF16, FP16 or FP32.
        weight: [G, N, K]. A float tensor, which each call quantises in 128x128 blocks, or a frozen pair.
        ends: [G], int32. Expert g has the rows from `ends[g - 1]`, rounded up to `alignment`, to `ends[g]`.
        alignment: 1 for experts that follow each other with no gap. Multiples of 128 are fastest.

    Returns:
        [M, N], in autocast's dtype or else in that of `x`.
    """
    name = "nn.grouped_linear"
    data, scales = split_weight(name, x, weight, ("experts", "N", "K"))
    if x.ndim != 2:
        raise bad_argument(name, "x", "have 2 dimensions", f"shape {list(x.shape)}")
    check_dense(name, "ends", ends)
    multiply = _GroupedLinear.apply if is_trained(name, data, scales, x) else _forward
    y: torch.Tensor = multiply(x, data, scales, ends, alignment, result_dtype(x))
    return y


def _product(
    x: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    ends: torch.Tensor,
    alignment: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    x, weight = forward_operands(x, data, scales)
    return _multiply(quantize(x), weight, ends, alignment, dtype)


_forward = as_one_operation("grouped_linear", _product)


def _multiply(x: Quantized, weight: Pair, ends: torch.Tensor, alignment: int, dtype: torch.dtype) -> torch.Tensor:
    """The kernels skip dead blocks. Garbage left there would reach the gradients of the layers around this one."""
    out = x.data.new_zeros((x.data.shape[0], weight[0].shape[1]), dtype=dtype)
    return gemm.grouped_linear(x, weight, ends=ends, alignment=alignment, out=out)


def _arrange_rows(
    ends: torch.Tensor, alignment: int, rows: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Start each expert on a scale block along the tokens.

    Returns the new ends, which of the new rows are live, and each one's old row unless none has moved.
    """
    ends = ends.clamp(0, rows)
    old_starts = starts = _round_up(pad(ends, (1, 0)), alignment).clamp(max=rows)  # Past the last expert too.
    count, moves = rows, rows > 0 and alignment % K_BLOCK != 0
    if moves:
        sizes = (ends - old_starts[:-1]).clamp(min=0)
        starts = pad(_round_up(sizes, K_BLOCK).cumsum(0, dtype=torch.int32), (1, 0))
        ends, count = starts[:-1] + sizes, align(rows + len(ends) * (K_BLOCK - 1), K_BLOCK)
    row = torch.arange(count, dtype=torch.int32, device=ends.device)
    expert = torch.searchsorted(ends, row, right=True)
    place = row - starts[expert]
    is_live = (place >= 0) & (expert < len(ends))
    return ends, is_live, (old_starts[expert] + place).clamp(0, rows - 1) if moves else None


def _round_up(rows: torch.Tensor, multiple: int) -> torch.Tensor:
    return (rows + (multiple - 1)) // multiple * multiple


def _quantize_live_columns(x: torch.Tensor, is_live: torch.Tensor, sources: torch.Tensor | None) -> Quantized:
    """An expert's last scale block takes in dead rows, so they must be zero first."""
    return quantize_columns(torch.where(is_live[:, None], x if sources is None else x.index_select(0, sources), 0))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        ends: torch.Tensor,
        alignment: int,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        y = _forward(x, data, scales, ends, alignment, dtype)
        for_weight: tuple[torch.Tensor | None, ...] = ()
        if data.requires_grad:
            with unseen():
                new_ends, is_live, sources = _arrange_rows(ends, alignment, x.shape[0])
                for_weight = new_ends, is_live, sources, *_quantize_live_columns(x, is_live, sources)
        ctx.save_for_backward(data, scales, ends, *for_weight)
        ctx.settings, ctx.x_dtype, ctx.alignment = remember_settings(), x.dtype, alignment
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        data, scales, ends, *for_weight = ctx.saved_tensors
        x_grad = weight_grad = None
        with restore_settings(ctx.settings):
            if ctx.needs_input_grad[0]:
                weight = transposed_weight(data, scales)
                x_grad = _multiply(quantize_rows(grad), weight, ends, ctx.alignment, ctx.x_dtype)
            if ctx.needs_input_grad[1]:
                new_ends, is_live, sources, *x_columns = for_weight
                grad_columns = _quantize_live_columns(grad, is_live, sources)
                alignment = ctx.alignment if sources is None else K_BLOCK
                weight_grad = k_grouped_linear(
                    grad_columns, x_columns, ends=new_ends, alignment=alignment, out_dtype=data.dtype
                )
        return x_grad, weight_grad, None, None, None, None
