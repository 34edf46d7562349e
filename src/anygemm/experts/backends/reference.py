"""The steps around the experts' GEMMs in plain PyTorch."""

import torch
from torch.nn.functional import pad

from anygemm.core.views import MAX_LENGTH, View
from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.formulas import activated
from anygemm.experts.records import ROW_SCHEME, Activator, Permutation, RecvTokens, Router, Routing, SlotBias
from anygemm.formats.backends.reference import quantize
from anygemm.formats.functions import plan_quantize
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backends.reference import segments
from anygemm.gemm.problem import Groups
from anygemm.runtime.plan import Plan, Refusal

_CHUNK_ROWS = 512  # Bounds the temporaries.


class Reference(ExpertsBackend):
    """It reads the routing on the host, so a CUDA graph cannot capture it."""

    def symmetric_memory_refusal(self) -> Refusal:
        return Refusal("a group with symmetric memory needs kernels", 'transport="all_to_all" serves any back end')

    def plan_route(
        self,
        plan: Plan,
        router: Router,
        logits: View,
        bias: View | None,
        is_padding: View | None,
        ids: View,
        weights: View,
    ) -> None:
        plan.compute("choose each token's experts in PyTorch", _route, logits, bias, is_padding, ids, weights, router)

    def plan_sort(self, plan: Plan, routing: Routing, permutation: Permutation, is_independent: bool = False) -> None:
        ends, slot_rows, alignment = permutation.ends, permutation.slot_rows, permutation.alignment
        views = routing.topk_ids, routing.expert_map, ends, slot_rows, permutation.row_tokens
        plan.compute("sort the slots in PyTorch", _sort, *views, alignment, permutation.first_token)
        if routing.statistics:
            plan.compute("count each expert's slots", _add_counts, routing.statistics, ends, alignment)
        if permutation.rows_per_expert:
            summary = "give each expert rows of its own"
            plan.compute(summary, _to_masked_layout, ends, slot_rows, permutation.rows_per_expert)

    def plan_permute(
        self,
        plan: Plan,
        x: View | Operand,
        permutation: Permutation,
        out: View | Operand,
        row_experts: View | None = None,
        recv: RecvTokens | None = None,
    ) -> None:
        if row_experts is not None:
            groups = Groups("ends", permutation.ends, permutation.alignment, 0.0)
            plan.compute("label the rows in PyTorch", _label_rows, permutation.ends, row_experts, groups)
        summary = "copy each token to its rows in PyTorch"
        if isinstance(out, View):
            plan.compute(summary, _permute, x, None, permutation.slot_rows, out, None, 1)
        elif out.data.numel:
            pair = x if isinstance(x, Operand) else plan_quantize(plan, x, ROW_SCHEME)
            views = pair.data, pair.scales, permutation.slot_rows, out.data, out.scales
            plan.compute(summary, _permute, *views, pair.block[0])

    def plan_activate(
        self,
        plan: Plan,
        gate_up: View,
        data: View,
        scales: View | None,
        groups: Groups | None,
        activator: Activator,
        scheme: Scheme,
        awaits_only_rows: bool = False,
    ) -> None:
        summary = "activate and quantise in PyTorch" if scales else "activate in PyTorch"
        views = gate_up, activator.bias, data, scales, groups and groups.layout
        plan.compute(summary, _activate, *views, groups, activator, scheme)

    def plan_weighted_sum(
        self,
        plan: Plan,
        y: View,
        slot_rows: View,
        weights: View | None,
        out: View,
        scale: float = 1.0,
        addend: View | None = None,
        bias: SlotBias | None = None,
        live_share: float = 1.0,
    ) -> None:
        summary = "weight and add each token's rows in PyTorch"
        biases = (bias.rows, bias.routing.topk_ids, bias.routing.expert_map) if bias else ()
        plan.compute(summary, _weighted_sum, y, slot_rows, weights, out, scale, addend, *biases)


def _route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    is_padding: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    router: Router,
) -> None:
    values = logits.double()
    scores = values.softmax(1) if router.scoring == "softmax" else values.sigmoid()
    ranked = values if bias is None else scores + bias
    members = ranked.unflatten(1, (router.groups, -1))
    size = members.shape[2]
    merits = members.topk(min(1 if bias is None else 2, size)).values.sum(2)
    groups = _best(merits, router.top_groups).sort().values
    candidates = (groups[:, :, None] * size + torch.arange(size, device=ids.device)).flatten(1)
    chosen = candidates.gather(1, _best(ranked.gather(1, candidates), router.top_k))
    scores = scores.gather(1, chosen)
    ids.copy_(chosen)
    weights.copy_(router.scale * (scores / (scores.sum(1, keepdim=True) + 1e-20) if router.renormalize else scores))
    if is_padding is not None:
        ids.masked_fill_(is_padding, -1)
        weights.masked_fill_(is_padding, 0)


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    """A radix sort may tell NaNs, or the two zeros, apart by their bits."""
    return (values + 0.0).where(values == values, torch.nan).argsort(dim=1, descending=True, stable=True)[:, :count]


def _mapped(ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    ids = ids.long()
    if expert_map is None:
        return ids
    return pad(expert_map.long(), (0, 1), value=-1)[ids.where((ids >= 0) & (ids < len(expert_map)), -1)]


def _sort(
    ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    ends: torch.Tensor,
    slot_rows: torch.Tensor,
    row_tokens: torch.Tensor | None,
    alignment: int,
    first_token: int,
) -> None:
    experts = _mapped(ids, expert_map).flatten()
    live_slots = ((experts >= 0) & (experts < len(ends))).nonzero()[:, 0]
    experts, order = experts[live_slots].sort(stable=True)
    slots, counts = live_slots[order], experts.bincount(minlength=len(ends))
    gaps = -counts % alignment
    skipped = gaps.cumsum(0) - gaps
    rows = torch.arange(len(slots), device=ids.device) + skipped[experts]
    ends.copy_(counts.cumsum(0) + skipped)
    slot_rows.fill_(-1).view(-1)[slots] = rows.int()
    if row_tokens is not None:
        row_tokens[rows] = (first_token + slots // ids.shape[1]).int()


def _add_counts(statistics: torch.Tensor, ends: torch.Tensor, alignment: int) -> None:
    statistics += ends - pad(ends[:-1] + -ends[:-1] % alignment, (1, 0))


def _to_masked_layout(ends: torch.Tensor, slot_rows: torch.Tensor, rows_per_expert: int) -> None:
    """The rows were sorted with an alignment of 1. Slots that overflow an expert's matrix become dead."""
    starts, experts = pad(ends, (1, 0)), torch.searchsorted(ends, slot_rows, right=True)
    within = slot_rows - starts[experts]
    slot_rows.copy_(torch.where((slot_rows >= 0) & (within < rows_per_expert), experts * rows_per_expert + within, -1))
    ends.copy_(starts.diff().clamp(max=rows_per_expert))


def _permute(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    slot_rows: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    tokens_per_scale: int,
) -> None:
    for rows in slot_rows.T:
        tokens = (rows >= 0).nonzero()[:, 0]
        if x_scales is None or scales is None:
            data[rows[tokens]] = x[tokens]
        else:
            data.view(torch.uint8)[rows[tokens]] = x.view(torch.uint8)[tokens]
            scales[rows[tokens]] = x_scales[tokens // tokens_per_scale]


def _label_rows(ends: torch.Tensor, row_experts: torch.Tensor, groups: Groups) -> None:
    row_experts.fill_(-1)
    for expert, first, end, _ in segments(groups, ends.tolist(), len(row_experts), len(ends)):
        row_experts[first:end] = expert


def _activate(
    gate_up: torch.Tensor,
    bias: torch.Tensor | None,
    data: torch.Tensor,
    scales: torch.Tensor | None,
    layout: torch.Tensor | None,
    groups: Groups | None,
    activator: Activator,
    scheme: Scheme,
) -> None:
    """The tensors are batches of matrices."""
    batches, height, _ = data.shape
    runs = [(batch, 0, 0, height) for batch in range(batches)]
    if groups is not None and layout is not None:
        found = segments(groups, layout.tolist(), height, MAX_LENGTH if bias is None else len(bias))
        runs = [(expert if groups.kind == "counts" else 0, expert, first, end) for expert, first, end, _ in found]
    for batch, expert, first, end in runs:
        for top in range(first, end, _CHUNK_ROWS):
            rows = slice(batch, batch + 1), slice(top, min(top + _CHUNK_ROWS, end))
            # In FP32, the last bit of a sigmoid depends on the element's place in a vector, and so on the batch.
            values = gate_up[rows].double() if bias is None else gate_up[rows].double() + bias[expert]
            values = activated(values, activator.activation, activator.interleaved)
            values = pad(values, (0, data.shape[2] - values.shape[2]))
            if scales is None:
                data[rows] = values
            else:
                quantize(values, data[rows], scales[rows], scheme)


def _weighted_sum(
    y: torch.Tensor,
    slot_rows: torch.Tensor,
    weights: torch.Tensor | None,
    out: torch.Tensor,
    scale: float,
    addend: torch.Tensor | None,
    bias: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> None:
    weights = torch.ones_like(slot_rows) if weights is None else weights
    for tokens in (slice(first, first + _CHUNK_ROWS) for first in range(0, len(out), _CHUNK_ROWS)):
        total = torch.zeros_like(out[tokens], dtype=torch.float32)
        _add_rows(total, y, slot_rows[tokens], weights[tokens])
        if bias is not None and ids is not None:
            _add_rows(total, bias, _mapped(ids[tokens], expert_map), weights[tokens])
        out[tokens] = total * scale if addend is None else total * scale + addend[tokens]


def _add_rows(total: torch.Tensor, source: torch.Tensor, slot_rows: torch.Tensor, weights: torch.Tensor) -> None:
    for rows, factors in zip(slot_rows.T, weights.T, strict=True):
        live = ((rows >= 0) & (rows < len(source))).nonzero()[:, 0]
        total[live] += source[rows[live]].float() * factors[live, None].float()
