"""The backward pass's own steps in plain PyTorch. It reads the routing on the host."""

import torch

from anygemm.core.activations import SwiGLU, kernel_form
from anygemm.core.views import View
from anygemm.experts.backward.records import BLOCK, GatingGradients
from anygemm.experts.records import ROW_SCHEME
from anygemm.formats.backends.reference import quantize
from anygemm.formats.operands import Operand
from anygemm.runtime.plan import Plan


def plan_gather_columns(plan: Plan, x: View, row_tokens: View, out: Operand) -> None:
    plan.compute("gather, transpose and quantise in PyTorch", _gather_columns, x, row_tokens, *out[:2])


def plan_gating_gradients(plan: Plan, problem: GatingGradients) -> None:
    activation, grad, gate_up, h, row_tokens, row_weights, dots, *pairs = problem
    inputs = activation, grad, *gate_up[:2], *h[:2], row_tokens, row_weights
    outputs = [view for pair in pairs if isinstance(pair, Operand) for view in pair[:2]]
    plan.compute("differentiate the activation in PyTorch", _gating_gradients, *inputs, dots, *outputs)


def _live_blocks(is_live: torch.Tensor) -> list[tuple[int, slice]]:
    return [(block, slice(block * BLOCK, (block + 1) * BLOCK)) for block in is_live[::BLOCK].nonzero()[:, 0].tolist()]


def _values(data: torch.Tensor, scales: torch.Tensor, is_live: torch.Tensor) -> torch.Tensor:
    return (data.double() * scales.repeat_interleave(BLOCK, 1)).where(is_live, 0)


def _quantize_columns(values: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, block: int) -> None:
    quantize(values.T[None], data[None, :, block * BLOCK :][..., :BLOCK], scales[None, :, block, None], ROW_SCHEME)


def _gather_columns(x: torch.Tensor, row_tokens: torch.Tensor, data: torch.Tensor, scales: torch.Tensor) -> None:
    is_live = (row_tokens >= 0) & (row_tokens < len(x))
    for block, rows in _live_blocks(is_live):
        values = x[row_tokens[rows].where(is_live[rows], 0)]
        _quantize_columns(values.where(is_live[rows, None], 0), data, scales, block)


def _gating_gradients(
    activation: SwiGLU,
    grad: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    h_data: torch.Tensor,
    h_scales: torch.Tensor,
    row_tokens: torch.Tensor,
    row_weights: torch.Tensor,
    dots: torch.Tensor,
    row_data: torch.Tensor,
    row_scales: torch.Tensor,
    *columns: torch.Tensor,
) -> None:
    _, alpha, beta, clamp = kernel_form(activation)
    for block, rows in _live_blocks(row_tokens >= 0):
        is_live = row_tokens[rows, None] >= 0
        gate, up = _values(data[rows], scales[rows], is_live).chunk(2, 1)
        h, h_grad = _values(h_data[rows], h_scales[rows], is_live), grad[rows].double().where(is_live, 0)
        capped, factor = gate.clamp(max=clamp), up.clamp(-clamp, clamp) + beta
        sigmoid = (alpha * capped).sigmoid()
        swish = capped * sigmoid
        gate_slope = (factor * (sigmoid + alpha * swish * (1 - sigmoid))).masked_fill(gate > clamp, 0)
        gate_up_grad = torch.cat([h_grad * gate_slope, h_grad * swish.masked_fill(up.abs() > clamp, 0)], 1)
        dots[:, rows] = (h_grad * h).unflatten(1, (-1, BLOCK)).sum(2).T
        quantize(gate_up_grad[None], row_data[None, rows], row_scales[None, rows], ROW_SCHEME)
        if columns:
            weights = row_weights[rows, None].where(is_live, 0)
            _quantize_columns(gate_up_grad * weights, columns[0], columns[1], block)
            _quantize_columns(h * weights, columns[2], columns[3], block)
