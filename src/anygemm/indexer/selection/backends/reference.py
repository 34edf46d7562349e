"""Top-k selection in PyTorch, by a stable sort of each row."""

import torch

from anygemm.indexer.backends.reference import clamped_ranges, locate_keys
from anygemm.indexer.selection.problem import Selection, Selector
from anygemm.runtime.plan import Plan


def refusal(plan: Plan, largest: Selection) -> None:
    return None


def selector(plan: Plan, largest: Selection) -> Selector:
    def select(selection: Selection) -> None:
        views = selection.logits.view, selection.bounds.starts, selection.bounds.ends, selection.page_table
        plan.compute("sort each row in PyTorch", _select, *views, selection.out, selection)

    return select


def _select(
    logits: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    page_table: torch.Tensor | None,
    out: torch.Tensor,
    selection: Selection,
) -> None:
    ranges = clamped_ranges(starts, ends, selection.bounds, len(logits))
    out.fill_(-1)
    for row, (start, end) in enumerate(ranges):
        values = logits[row, : end - start] if selection.logits.compressed else logits[row, start:end]
        values = values.float().nan_to_num(-torch.inf, torch.inf, -torch.inf) + 0.0  # Adding zero makes -0 into 0.
        chosen = values.argsort(descending=True, stable=True)[: out.shape[1]].sort().values
        if page_table is not None:
            pages, page_size = selection.cache_shape
            page, position = locate_keys(chosen, page_table[row // selection.queries_per_request], pages, page_size)
            chosen = page * page_size + position
        out[row, : len(chosen)] = chosen + (start if selection.as_slots else 0)
