"""Grouped operands in each layout, with NaN in every dead row, and the check of their product."""

import itertools
from typing import NamedTuple

import torch

from oracle import assert_product, random_pair

KINDS = ("row_experts", "ends", "counts")


class Grouped(NamedTuple):
    x: tuple
    weight: tuple
    block: tuple
    kind: str
    layout: torch.Tensor
    alignment: int
    runs: list  # Each expert with its first row, the end of its live rows, and the end of its last block.

    @property
    def out_shape(self):
        return (*self.x[0].shape[:-1], self.weight[0].shape[1])

    @property
    def options(self):
        return {self.kind: self.layout, "alignment": self.alignment}


def grouped_operands(kind, counts, n, k, device, block=(128, 128), alignment=128, spare=0, seed=0):
    """`spare` dead rows follow the last live row, or the fullest expert's."""
    if kind == "counts":
        runs = [(expert, 0, count, count) for expert, count in enumerate(counts)]
        shape, layout = (len(counts), max(counts) + spare, k), list(counts)
    else:
        starts = [0, *itertools.accumulate(-(-count // alignment) * alignment for count in counts)]
        rows = starts[-2] + counts[-1] + spare
        runs = [(g, starts[g], starts[g] + count, min(starts[g + 1], rows)) for g, count in enumerate(counts)]
        shape, layout = (rows, k), [end for _, _, end, _ in runs]
    is_live = torch.zeros(shape[:-1], dtype=torch.bool)
    row_experts = torch.full(shape[-2:-1], -1)
    for expert, first, end, _ in runs:
        (is_live[expert] if kind == "counts" else is_live)[first:end] = True
        row_experts[first:end] = expert
    data, scales = random_pair(shape, (1, block[1]), device, seed + 1)
    data.view(torch.uint8)[~is_live] = 0xFF
    scales[~is_live] = torch.nan
    weight = random_pair((len(counts), n, k), block, device, seed + 2)
    layout = torch.as_tensor(row_experts if kind == "row_experts" else layout).to(device, torch.int32)
    return Grouped((data, scales), weight, block, kind, layout, alignment, runs)


def assert_grouped_product(out, case):
    """`out` was filled with NaN. Live rows are right, block tails are zero, and dead blocks are not written."""
    for expert, first, end, reach in case.runs:
        if first < end:
            x, rows = ([part[expert] for part in case.x], out[expert]) if case.kind == "counts" else (case.x, out)
            weight = [part[expert] for part in case.weight]
            assert_product(rows[first:end], [part[first:end] for part in x], weight, (1, case.block[1]), case.block)
            assert (rows[end:reach] == 0).all(), f"the rest of expert {expert}'s last block is not zero"
        if case.kind == "counts":
            assert out[expert, -(-end // 16) * 16 :].isnan().all(), f"dead rows of expert {expert} were written"
    if case.kind != "counts":
        assert out[case.runs[-1][3] :].isnan().all(), "dead blocks were written"
