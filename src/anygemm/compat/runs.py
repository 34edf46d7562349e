"""Laying out runs of rows whose lengths are known only on the device."""

from typing import NamedTuple

import torch


class Layout(NamedTuple):
    rows: torch.Tensor  # For each output row, its source row. That is in range even for padding.
    is_live: torch.Tensor  # For each output row, whether it has a source or is padding.
    ends: torch.Tensor  # For each run, the output row after its last one.


def lay_out_runs(firsts: torch.Tensor, lengths: torch.Tensor, alignment: int, places: int, rows: int) -> Layout:
    """Put one or more runs out of `rows` rows one after another, each starting on a multiple of `alignment`."""
    padded = (lengths + alignment - 1) // alignment * alignment
    limits = padded.cumsum(0)
    starts = limits - padded
    place = torch.arange(places, device=lengths.device)
    run = torch.searchsorted(limits, place, right=True).clamp(max=lengths.shape[0] - 1)
    offset = place - starts[run]
    row = firsts[run] + offset
    is_live = (offset < lengths[run]) & (row >= 0) & (row < rows)
    return Layout(row.where(is_live, 0), is_live, starts + lengths)
