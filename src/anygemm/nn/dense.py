"""`linear` with an FP8 backward pass."""

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from anygemm.core.checks import check_dense
from anygemm.core.formats import Pair
from anygemm.gemm import functions as gemm
from anygemm.nn.autograd import is_trained, remember_settings, restore_settings, result_dtype
from anygemm.nn.operands import forward_operands, pad_to_vectors, quantize_columns, split_weight, transposed_weight
from anygemm.nn.recomputation import as_one_operation, is_selective, unseen


def linear(x: torch.Tensor, weight: torch.Tensor | Pair, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `x @ weight.T + bias` in block-scaled FP8, and its gradients too.

    Where `anygemm.linear` leaves float tokens in 16 bits, so do the result and the gradient of `x`.

    `x` is kept for the backward pass in FP8, and only if the weight needs a gradient. With a float weight, a length
    that is not a multiple of 16 costs a padded copy but no warning. A frozen weight is transposed in each backward
    pass, and requantised in 128x128 blocks if its scales are packed in int32 or cover fewer than 32 rows.

    Args:
        x: [..., K], in BF16, FP16 or FP32.
        weight: [N, K]. A float tensor, which each call quantises in 128x128 blocks, or a frozen pair `(data, scales)`.
        bias: [N], in BF16, FP16 or FP32.

    Returns:
        [..., N], in autocast's dtype or else in that of `x`.
    """
    name = "nn.linear"
    data, scales = split_weight(name, x, weight, ("N", "K"))
    if bias is not None:
        check_dense(name, "bias", bias)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    multiply = _Linear.apply if is_trained(name, data, scales, x, bias) else _forward
    y: torch.Tensor = multiply(rows, data, scales, bias, result_dtype(x))
    shape = [*x.shape[:-1], data.shape[0]]
    if y.requires_grad and not is_selective():  # A policy that keeps `y` has to notice a write to it.
        # As torch's matmul does. A write to a view would drop the hooks by which FSDP gathers and reduces.
        return torch.ops.aten._unsafe_view.default(y, shape)  # type: ignore[no-any-return]
    return y.view(shape)


def is_inference(x: torch.Tensor) -> bool:
    """Whether `anygemm.linear` alone serves a frozen weight. The rest of `linear` takes twice its host time."""
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return type(x) is torch.Tensor and x.layout is torch.strided and x.is_contiguous()


def _product(
    x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor | None, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return gemm.linear(*forward_operands(x, data, scales), bias, out_dtype=dtype)


_forward = as_one_operation("linear", _product)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        data: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        y = _forward(x, data, scales, bias, dtype)
        with unseen():
            ctx.save_for_backward(data, scales, *(quantize_columns(x) if data.requires_grad else ()))
        ctx.settings, ctx.x_dtype, ctx.bias_dtype = remember_settings(), x.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        data, scales, *x_columns = ctx.saved_tensors
        x_grad = weight_grad = bias_grad = None
        with restore_settings(ctx.settings):
            if ctx.needs_input_grad[0]:
                x_grad = gemm.linear(pad_to_vectors(grad), transposed_weight(data, scales), out_dtype=ctx.x_dtype)
            if ctx.needs_input_grad[1]:
                weight_grad = gemm.linear(quantize_columns(grad), x_columns, out_dtype=data.dtype)
        if ctx.needs_input_grad[3]:
            bias_grad = grad.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
        return x_grad, weight_grad, None, bias_grad, None
