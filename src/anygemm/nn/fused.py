"""SwiGLU experts as one autograd function, whose every step between two products is a kernel.

It keeps its own inputs, and the activation's input and result in FP8. The backward pass sorts the slots again. It also
quantises float weights again, to the same values: a copy that each layer kept would outgrow the activations, and FSDP
could not shard it.
"""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from anygemm.core.activations import SwiGLU
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair
from anygemm.core.views import ALIGNMENT
from anygemm.experts.activation import activate
from anygemm.experts.backward.functions import gather_columns, gating_gradients
from anygemm.experts.backward.records import BLOCK
from anygemm.experts.permutation import permute, unpermute
from anygemm.formats.functions import quantize
from anygemm.gemm.grouped import grouped_linear
from anygemm.gemm.k_grouped import k_grouped_linear
from anygemm.nn.autograd import is_trained, remember_settings, restore_settings
from anygemm.nn.operands import quantized_weight, split_weight, transposed_weight
from anygemm.nn.recomputation import as_one_operation

_NAME = "nn.Experts"


def has_whole_blocks(w13: torch.Tensor | Pair, w2: torch.Tensor | Pair) -> bool:
    """Whether no scale block holds both gates and ups, and the tokens need no padding."""
    width, hidden = ((each if isinstance(each, torch.Tensor) else each[0]).shape[-2] for each in (w13, w2))
    return width > 0 and hidden > 0 and width % (2 * BLOCK) == 0 and hidden % ALIGNMENT == 0


def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor | Pair,
    w2: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    activation: SwiGLU,
) -> torch.Tensor:
    """`routed_experts`, for weights that pass `has_whole_blocks`."""
    first = split_weight(_NAME, x, w13, ("experts", "2I", "H"))
    second = (w2, None) if isinstance(w2, torch.Tensor) else w2
    if x.ndim != 2:
        raise bad_argument(_NAME, "x", "have 2 dimensions", f"shape {list(x.shape)}")
    arguments = x, topk_ids, topk_weights, *first, *second
    if any([is_trained(_NAME, data, scales, x, topk_weights) for data, scales in (first, second)]):  # noqa: C419
        return _Experts.apply(*arguments, activation)  # type: ignore[no-untyped-call, no-any-return]
    return _forward(*arguments, activation.clamp, activation.alpha, activation.beta, False)[0]


def _layer(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    w13: torch.Tensor,
    w13_scales: torch.Tensor | None,
    w2: torch.Tensor,
    w2_scales: torch.Tensor | None,
    clamp: float | None,
    alpha: float,
    beta: float,
    is_kept: bool,
) -> list[torch.Tensor]:
    rows, ends, _, slot_rows = permute(x, ids, w13.shape[0])
    gate_up = grouped_linear(rows, quantized_weight(w13, w13_scales), ends=ends)
    rows = activate(gate_up, ends=ends, activation=SwiGLU(clamp, alpha, beta))
    kept = (*quantize(gate_up), *rows) if is_kept else ()
    del gate_up  # Here and below, to lower the peak of memory.
    y = grouped_linear(rows, quantized_weight(w2, w2_scales), ends=ends)
    return [unpermute(y, slot_rows, weights, out=x.new_empty(x.shape)), *kept]


_forward = as_one_operation("experts", _layer)


def _invert(slot_rows: torch.Tensor, weights: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, or -1 if it is dead, and its weight."""
    targets = slot_rows.flatten().long() % (rows + 1)  # Dead slots go to a spare row.
    tokens = torch.arange(slot_rows.shape[0], dtype=torch.int32, device=slot_rows.device)
    row_tokens = tokens.new_full((rows + 1,), -1).scatter_(0, targets, tokens[:, None].expand_as(slot_rows).flatten())
    return row_tokens[:rows], weights.new_zeros(rows + 1).scatter_(0, targets, weights.flatten())[:rows]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        w13: torch.Tensor,
        w13_scales: torch.Tensor | None,
        w2: torch.Tensor,
        w2_scales: torch.Tensor | None,
        activation: SwiGLU,
    ) -> torch.Tensor:
        others = ids, weights, w13, w13_scales, w2, w2_scales
        y, *kept = _forward(x, *others, activation.clamp, activation.alpha, activation.beta, True)
        ctx.save_for_backward(x if w13.requires_grad else None, *others, *kept)
        ctx.settings, ctx.activation = remember_settings(), activation
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, ids, weights, w13, w13_scales, w2, w2_scales, *kept = ctx.saved_tensors
        for_x, _, for_weights, for_w13, _, for_w2, *_ = ctx.needs_input_grad
        x_grad = weights_grad = w13_grad = w2_grad = None
        with restore_settings(ctx.settings):
            rows, ends, _, slot_rows = permute(grad, ids, w2.shape[0])
            h_grad = grouped_linear(rows, transposed_weight(w2, w2_scales), ends=ends)
            row_tokens, row_weights = _invert(slot_rows, weights.float(), h_grad.shape[0])
            dots, rows, columns, h_columns = gating_gradients(
                h_grad, kept[:2], kept[2:], row_tokens, row_weights, ctx.activation, for_w13 or for_w2
            )
            del h_grad
            if for_weights:
                weights_grad = pad(dots.sum(0), (1, 0))[slot_rows + 1].to(weights.dtype)
            if for_x:
                x_grad = grad.new_empty(grad.shape)
                unpermute(
                    grouped_linear(rows, transposed_weight(w13, w13_scales), ends=ends), slot_rows, weights, out=x_grad
                )
            del rows
            if for_w2 and h_columns is not None:
                w2_grad = k_grouped_linear(gather_columns(grad, row_tokens), h_columns, ends=ends, out_dtype=w2.dtype)
            del h_columns
            if for_w13 and columns is not None:
                w13_grad = k_grouped_linear(columns, gather_columns(x, row_tokens), ends=ends, out_dtype=w13.dtype)
        return x_grad, None, weights_grad, w13_grad, None, w2_grad, None, None
