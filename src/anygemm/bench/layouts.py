"""Where each expert's rows lie in the three grouped layouts, worked out on the host."""

import itertools
import math
from collections.abc import Sequence

import torch

from anygemm.bench.accuracy import ExpectedProduct, sample, take_rows
from anygemm.core.integers import align
from anygemm.gemm.problem import LayoutKind

ALIGNMENT = 128  # In the contiguous layouts, each expert starts at a multiple of this many rows.
_CHECKED_EXPERTS = 4
_CHECKED_ROWS = 256


class Layout:
    """The rows of each expert, in a buffer that is sized as engines size it.

    "row_experts" gets only the blocks that have live rows, "ends" the worst case for its number of tokens, and
    "counts" a fixed capacity for each expert.
    """

    def __init__(self, kind: LayoutKind, counts: Sequence[int], mean: float) -> None:
        self.kind, self.counts = kind, counts
        self.shape: tuple[int, ...]  # The axes before the columns.
        if kind == "counts":
            capacity = max(512 if mean <= 256 else 2048, align(max(counts), ALIGNMENT))
            self.shape = len(counts), capacity
            self.starts = [expert * capacity for expert in range(len(counts))]
        else:
            *self.starts, end = itertools.accumulate((align(count, ALIGNMENT) for count in counts), initial=0)
            live = sum(counts)
            worst_case = align(live + min(live, len(counts)) * (ALIGNMENT - 1), ALIGNMENT)
            self.shape = (worst_case if kind == "ends" else end,)

    @property
    def ends(self) -> list[int]:
        return [start + count for start, count in zip(self.starts, self.counts, strict=True)]

    def row_experts(self) -> torch.Tensor:
        """Each row's expert or -1, on the CPU, counted through all the axes of `shape`."""
        experts = torch.full((math.prod(self.shape),), -1, dtype=torch.int32)
        for expert, (start, end) in enumerate(zip(self.starts, self.ends, strict=True)):
            experts[start:end] = expert
        return experts

    def live_rows(self, device: torch.device) -> torch.Tensor:
        return (self.row_experts() >= 0).nonzero().flatten().to(device)

    def tensor(self, device: torch.device) -> torch.Tensor:
        """What a call is given to describe the layout."""
        if self.kind == "row_experts":
            return self.row_experts().to(device)
        return torch.tensor(self.ends if self.kind == "ends" else self.counts, dtype=torch.int32, device=device)


class ExpectedGroups:
    """A grouped product: some rows of a few experts are checked by value, and every live row must be written."""

    def __init__(self, layout: Layout, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> None:
        device = a[0].device
        self.live_rows = layout.live_rows(device)
        self.samples = []
        busy = [expert for expert, count in enumerate(layout.counts) if count]
        for expert in (busy[index] for index in sample(len(busy), _CHECKED_EXPERTS)):
            rows = layout.starts[expert] + torch.tensor(sample(layout.counts[expert], _CHECKED_ROWS), device=device)
            self.samples.append((rows, ExpectedProduct(take_rows(a, rows), [part[expert] for part in b])))

    def worst_error(self, outputs: Sequence[torch.Tensor]) -> float:
        if any(out.isnan().any(-1).flatten()[self.live_rows].any() for out in outputs):
            return math.inf
        return max(expected.worst_error(take_rows(outputs, rows)) for rows, expected in self.samples)
