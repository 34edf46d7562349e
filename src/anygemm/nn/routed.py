"""The MoE layer with gradients. Experts that `fused_experts` does not take are two `grouped_linear`s."""

import torch
from torch.nn.functional import pad

from anygemm.core.activations import Activation, SwiGLU
from anygemm.core.formats import Pair
from anygemm.experts.formulas import activated
from anygemm.gemm.problem import K_BLOCK
from anygemm.nn.fused import fused_experts, has_whole_blocks
from anygemm.nn.grouped import grouped_linear


def routed_experts(
    x: torch.Tensor,
    w13: torch.Tensor | Pair,
    w2: torch.Tensor | Pair,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    activation: Activation,
    interleaved: bool,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
) -> torch.Tensor:
    """Like `anygemm.moe`, for `x` of shape [tokens, H]. The weights may be floats. No device data is read."""
    is_plain = not interleaved and w13_bias is None and w2_bias is None
    if is_plain and type(activation) is SwiGLU and has_whole_blocks(w13, w2):
        return fused_experts(x, w13, w2, topk_ids, topk_weights, activation)
    experts = (w2 if isinstance(w2, torch.Tensor) else w2[0]).shape[0]
    is_live = (topk_ids >= 0) & (topk_ids < experts)
    slot_rows, ends = _arrange_slots(torch.where(is_live, topk_ids, experts), experts)
    rows = x.new_zeros(topk_ids.numel() + experts * (K_BLOCK - 1), x.shape[-1])
    rows = rows.index_put((slot_rows,), x[:, None].expand(-1, topk_ids.shape[-1], -1))
    gate_up = grouped_linear(rows, w13, ends=ends)
    if w13_bias is not None:  # Biases are gathered in FP32, so that their gradients are summed in it.
        row_experts = torch.searchsorted(
            ends, torch.arange(rows.shape[0], device=x.device, dtype=ends.dtype), right=True
        )
        gate_up = (gate_up + w13_bias.float()[row_experts.clamp(max=experts - 1)]).to(gate_up.dtype)
    y = grouped_linear(activated(gate_up, activation, interleaved), w2, ends=ends)[slot_rows]
    if w2_bias is not None:
        y = y + w2_bias.float()[torch.where(is_live, topk_ids, 0)]
    weights = torch.where(is_live, topk_weights, 0).float()
    return (y * weights[..., None]).sum(1).to(x.dtype)


def _arrange_slots(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each slot's row, and where each expert's rows end. Slots with the id `experts` get dead rows."""
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    firsts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=ids.device))
    sizes = firsts.diff()
    gaps = pad((-sizes % K_BLOCK).cumsum(0), (1, 0))  # The dead rows before each expert.
    rows = torch.arange(order.shape[0], device=ids.device) + gaps[sorted_ids]
    return torch.empty_like(rows).scatter(0, order, rows).view(ids.shape), (firsts[1:] + gaps[:-1]).int()
