"""The indexer's logits in PyTorch, a few rows at a time."""

import torch

from anygemm.core.dtypes import PACKED_UE8M0
from anygemm.formats.backends.reference import decode, decode_scales
from anygemm.formats.records import MX_BLOCK
from anygemm.indexer.problem import Bounds, Logits, Problem
from anygemm.runtime.plan import Plan

_SCORES = 1 << 24  # Of heads for keys, held at a time.


def plan_logits(plan: Plan, problem: Problem, logits: Logits) -> None:
    q, weights, keys, bounds, queries, q_scales = problem
    views = q, q_scales, weights, *keys, bounds.starts, bounds.ends, logits.view
    plan.compute("score the keys in PyTorch", _write_logits, *views, bounds, queries, logits)


def clamped_ranges(
    starts: torch.Tensor | None, ends: torch.Tensor | None, bounds: Bounds, rows: int
) -> list[tuple[int, int]]:
    """Each row's first key and the one after its last."""
    firsts = [0] * rows if starts is None else starts.flatten().tolist()
    lasts = [bounds.keys] * rows if ends is None else ends.flatten().tolist()
    if ends is not None and bounds.staggered:
        lasts = [last - (rows - 1 - row) % ends.shape[1] for row, last in enumerate(lasts)]
    firsts = [min(max(first, 0), bounds.keys) for first in firsts]
    return [
        (first, min(max(last, first), bounds.keys, first + bounds.longest))
        for first, last in zip(firsts, lasts, strict=True)
    ]


def locate_keys(
    positions: torch.Tensor, pages_of_request: torch.Tensor, pages: int, page_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The page of each of a request's positions, and its place there."""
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
    run = max(_SCORES // max(q.shape[1], q.shape[2], 1), 1)
    sharing = len(q) if page_table is None else queries  # Rows with the same keys.
    for top in range(0, len(q), sharing):
        live = [(row, *ranges[row]) for row in range(top, top + sharing) if ranges[row][0] < ranges[row][1]]
        reach = max((end for _, _, end in live), default=0)
        for first in range(min((start for _, start, _ in live), default=0), reach, run):
            positions = torch.arange(first, min(first + run, reach), device=q.device)
            place = (torch.zeros_like(positions), positions)
            if page_table is not None:
                place = locate_keys(positions, page_table[top // queries], data.shape[0], data.shape[1])
            codes, words = data.view(torch.uint8)[place].view(data.dtype), scales[place].contiguous()
            if q_scales is None:
                keys, key_scales = codes.double(), words.view(torch.float32)[:, 0].double()
            else:
                keys, key_scales = _mx_values(codes, words.view(PACKED_UE8M0)), torch.ones_like(positions)
            for row, start, end in live:
                low, high, shift = max(start, first), min(end, first + run), start if logits.compressed else 0
                if low < high:
                    heads = q[row].double() if q_scales is None else _mx_values(q[row], q_scales[row, :, None])
                    scores = (heads @ keys[low - first : high - first].T).relu()
                    totals = (weights[row].double()[:, None] * scores).sum(0)
                    out[row, low - shift : high - shift] = totals * key_scales[low - first : high - first]


def _mx_values(codes: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Vectors in FP64, with their scales applied."""
    values, scales = decode(codes).double(), decode_scales(words).double()
    return values * scales.repeat_interleave(MX_BLOCK, 1)[:, : values.shape[1]]
