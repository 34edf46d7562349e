"""The steps around the experts' GEMMs in plain PyTorch."""

import torch
from torch.nn.functional import pad

from anygemm.core.activations import Activation, SiTU, StepSwiGLU
from anygemm.core.views import MAX_LENGTH
from anygemm.formats.backends.reference import quantize
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backends.reference import segments
from anygemm.gemm.problem import Groups

_CHUNK_ROWS = 512  # Bounds the temporaries.


def route(
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    ends: torch.Tensor,
    slot_rows: torch.Tensor,
    sources: torch.Tensor | None,
    alignment: int,
    first_token: int,
) -> None:
    experts = ids.flatten().long()
    if expert_map is not None:
        is_mapped = (experts >= 0) & (experts < len(expert_map))
        experts = pad(expert_map.long(), (0, 1), value=-1)[experts.where(is_mapped, -1)]
    live_slots = ((experts >= 0) & (experts < len(ends))).nonzero()[:, 0]
    experts, order = experts[live_slots].sort(stable=True)
    slots, counts = live_slots[order], experts.bincount(minlength=len(ends))
    gaps = -counts % alignment
    skipped = gaps.cumsum(0) - gaps
    rows = torch.arange(len(slots), device=ids.device) + skipped[experts]
    ends.copy_(counts.cumsum(0) + skipped)
    slot_rows.fill_(-1).view(-1)[slots] = rows.int()
    if sources is not None:
        sources[rows] = (first_token + slots // ids.shape[1]).int()


def spread(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    slot_rows: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    token_block: int,
) -> None:
    for rows in slot_rows.T:
        tokens = (rows >= 0).nonzero()[:, 0]
        data.view(torch.uint8)[rows[tokens]] = x.view(torch.uint8)[tokens]
        scales[rows[tokens]] = x_scales[tokens // token_block]


def label_rows(ends: torch.Tensor, row_experts: torch.Tensor, groups: Groups) -> None:
    row_experts.fill_(-1)
    for expert, first, end, _ in segments(groups, ends.tolist(), len(row_experts), len(ends)):
        row_experts[first:end] = expert


def activate(
    gate_up: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    layout: torch.Tensor | None,
    groups: Groups | None,
    activation: Activation,
    scheme: Scheme,
) -> None:
    """The tensors are batches of matrices."""
    batches, height, _ = data.shape
    runs = [(batch, 0, height) for batch in range(batches)]
    if groups is not None and layout is not None:
        found = segments(groups, layout.tolist(), height, MAX_LENGTH)
        runs = [(expert if groups.kind == "counts" else 0, first, end) for expert, first, end, _ in found]
    for batch, first, end in runs:
        for top in range(first, end, _CHUNK_ROWS):
            rows = slice(batch, batch + 1), slice(top, min(top + _CHUNK_ROWS, end))
            # In FP32, the last bit of a sigmoid depends on the element's place in a vector, and so on the batch.
            gate, up = gate_up[rows].double().chunk(2, dim=-1)
            values = pad(_gated(gate, up, activation), (0, data.shape[2] - gate.shape[2]))
            if scales is None:
                data[rows] = values
            else:
                quantize(values, data[rows], scales[rows], scheme)


def sum_slots(y: torch.Tensor, slot_rows: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, scale: float) -> None:
    for tokens in (slice(first, first + _CHUNK_ROWS) for first in range(0, len(out), _CHUNK_ROWS)):
        total = torch.zeros_like(out[tokens], dtype=torch.float32)
        for rows, factors in zip(slot_rows[tokens].T, weights[tokens].T, strict=True):
            live = ((rows >= 0) & (rows < len(y))).nonzero()[:, 0]
            total[live] += y[rows[live]].float() * factors[live, None].float()
        out[tokens] = total * scale


def _gated(gate: torch.Tensor, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    alpha, beta = float(activation.alpha), float(activation.beta)
    if isinstance(activation, SiTU):
        return alpha * (gate / alpha).tanh() * gate.sigmoid() * (beta * (up / beta).tanh() if beta else up)
    limit = float(activation.clamp or torch.inf)
    up = up.clamp(-limit, limit) + beta
    if isinstance(activation, StepSwiGLU):
        return (gate * (alpha * gate).sigmoid()).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * up
