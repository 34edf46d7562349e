"""The indexer's logits in PyTorch, a few rows at a time. It reads the ranges on the host, so a CUDA graph cannot
capture it."""

import torch

from anygemm.core.dtypes import PACKED_UE8M0
from anygemm.core.views import View
from anygemm.formats.backends.reference import decode, decode_scales
from anygemm.formats.records import MX_BLOCK
from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.problem import Bounds, Logits, Problem
from anygemm.runtime.plan import Plan

_MAX_SCORES = 1 << 24  # Heads times keys that are held at a time.


class Reference(LogitsBackend):
    def can_load(self, data: View) -> bool:
        return True

    def plan_logits(self, plan: Plan, problem: Problem, logits: Logits) -> None:
        q, weights, keys, bounds, queries = problem
        views = q.data, q.scales, weights, keys.data, keys.scales, keys.page_table, bounds.starts, bounds.ends
        plan.compute("score the keys in PyTorch", _write_logits, *views, logits.view, bounds, queries, logits)


def clamped_ranges(
    starts: torch.Tensor | None, ends: torch.Tensor | None, bounds: Bounds, rows: int
) -> list[tuple[int, int]]:
    """Each row's first key and the one after its last."""
    firsts = [0] * rows if starts is None else starts.flatten().tolist()
    lasts = [bounds.max_end] * rows if ends is None else ends.flatten().tolist()
    if ends is not None and bounds.causal:
        lasts = [last - (rows - 1 - row) % ends.shape[1] for row, last in enumerate(lasts)]
    firsts = [min(max(first, 0), bounds.max_end) for first in firsts]
    return [
        (first, min(max(last, first), bounds.max_end, first + bounds.max_length))
        for first, last in zip(firsts, lasts, strict=True)
    ]


def locate_keys(
    positions: torch.Tensor, pages_of_request: torch.Tensor, pages: int, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For positions in a request: the page of each, and its position in that page."""
    return pages_of_request[positions // page_size].long().clamp(0, pages - 1), positions % page_size


def _write_logits(
    q: torch.Tensor,
    q_scales: torch.Tensor | None,
    weights: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    page_table: torch.Tensor | None,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    out: torch.Tensor,
    bounds: Bounds,
    queries: int,
    logits: Logits,
) -> None:
    """In FP64, so that a row's bits depend on no choice of the BLAS library."""
    if logits.fill:
        out.fill_(-torch.inf)
    ranges = clamped_ranges(starts, ends, bounds, len(q))
    step = max(_MAX_SCORES // max(q.shape[1], q.shape[2], 1), 1)
    group_rows = len(q) if page_table is None else queries  # These rows score the same keys.
    for first_row in range(0, len(q), group_rows):
        group = enumerate(ranges[first_row : first_row + group_rows], first_row)
        live = [(row, start, end) for row, (start, end) in group if start < end]
        span_end = max((end for _, _, end in live), default=0)
        for first in range(min((start for _, start, _ in live), default=0), span_end, step):
            positions = torch.arange(first, min(first + step, span_end), device=q.device)
            index = (torch.zeros_like(positions), positions)
            if page_table is not None:
                index = locate_keys(positions, page_table[first_row // queries], data.shape[0], data.shape[1])
            codes, words = data.view(torch.uint8)[index].view(data.dtype), scales[index].contiguous()
            if q_scales is None:
                keys, key_scales = codes.double(), words.view(torch.float32)[:, 0].double()
            else:
                keys, key_scales = _mx_values(codes, words.view(PACKED_UE8M0)), torch.ones_like(positions)
            for row, start, end in live:
                low, high, shift = max(start, first), min(end, first + step), start if logits.compressed else 0
                if low < high:
                    heads = q[row].double() if q_scales is None else _mx_values(q[row], q_scales[row, :, None])
                    scores = (heads @ keys[low - first : high - first].T).relu()
                    totals = (weights[row].double()[:, None] * scores).sum(0)
                    out[row, low - shift : high - shift] = totals * key_scales[low - first : high - first]


def _mx_values(codes: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Vectors in FP64, with their scales applied."""
    values, scales = decode(codes).double(), decode_scales(words).double()
    return values * scales.repeat_interleave(MX_BLOCK, 1)[:, : values.shape[1]]
