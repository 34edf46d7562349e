"""The MoE layer with gradients, from two `grouped_linear`s."""

import torch
from torch.nn.functional import pad

from anygemm.core.activations import SwiGLU
from anygemm.core.formats import Pair
from anygemm.gemm.problem import K_BLOCK
from anygemm.nn.grouped import grouped_linear


def routed_experts(
    x: torch.Tensor,
    w13: torch.Tensor | Pair,
    w2: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    activation: SwiGLU,
) -> torch.Tensor:
    """Like `anygemm.moe`, for `x` of shape [tokens, H]. The weights may be floats. No device data is read."""
    experts = (w2 if isinstance(w2, torch.Tensor) else w2[0]).shape[0]
    is_live = (topk_ids >= 0) & (topk_ids < experts)
    slot_rows, ends = _arrange_slots(torch.where(is_live, topk_ids, experts), experts)
    rows = x.new_zeros(topk_ids.numel() + experts * (K_BLOCK - 1), x.shape[-1])
    rows = rows.index_put((slot_rows,), x[:, None].expand(-1, topk_ids.shape[-1], -1))
    gate_up = grouped_linear(rows, w13, ends=ends)
    y = grouped_linear(swiglu(gate_up, activation), w2, ends=ends)
    weights = torch.where(is_live, topk_weights, 0).float()
    return (y[slot_rows] * weights[..., None]).sum(1).to(x.dtype)


def swiglu(gate_up: torch.Tensor, activation: SwiGLU) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    if activation.clamp is not None:
        gate, up = gate.clamp(max=activation.clamp), up.clamp(-activation.clamp, activation.clamp)
    gated = torch.nn.functional.silu(gate) if activation.alpha == 1 else gate * torch.sigmoid(activation.alpha * gate)
    return gated * (up + activation.beta if activation.beta else up)


def _arrange_slots(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each slot's row, and where each expert's rows end. Slots with the id `experts` get dead rows."""
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    firsts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))
    sizes = firsts.diff()
    gaps = pad((-sizes % K_BLOCK).cumsum(0), (1, 0))  # The dead rows before each expert.
    rows = torch.arange(order.shape[0], device=ids.device) + gaps[sorted_ids]
    return torch.empty_like(rows).scatter(0, order, rows).view(ids.shape), (firsts[1:] + gaps[:-1]).int()
