"""Operands with groups along K, with NaN between the groups, and the check of their products."""

import itertools
from typing import NamedTuple

import torch

from oracle import FP8, assert_plain_product, exact_values, random_pair, random_values


def rounded(length, multiple):
    return -(-length // multiple) * multiple


class Runs(NamedTuple):
    sizes: list
    alignment: int = 128

    @property
    def starts(self):
        """Each group's, and then the K of all."""
        return [0, *itertools.accumulate(rounded(size, self.alignment) for size in self.sizes)]

    @property
    def slices(self):
        return [slice(start, start + size) for start, size in zip(self.starts, self.sizes, strict=False)]

    def layout(self, kind, device):
        entries = self.sizes if kind == "sizes" else [run.stop for run in self.slices]
        return torch.tensor(entries, dtype=torch.int32, device=device)

    def dead(self, device):
        is_dead = torch.ones(self.starts[-1], dtype=torch.bool)
        for run in self.slices:
            is_dead[run] = False
        return is_dead.to(device)


def values_in_runs(runs, rows, device, seed):
    return random_values((rows, runs.starts[-1]), device, seed).masked_fill(runs.dead(device), torch.nan)


def pair_in_runs(runs, rows, block, device, seed):
    """A pair whose scales are those of the operand as a whole, and its exact values."""
    data, scales = random_pair((rows, runs.starts[-1]), block, device, seed)
    values, is_dead = exact_values((data, scales), block), runs.dead(device)
    data.view(torch.uint8)[:, is_dead] = 0xFF
    scales[:, torch.nn.functional.pad(is_dead, (0, -len(is_dead) % block[1])).view(-1, block[1]).all(1)] = torch.nan
    return (data, scales), values


def pair_by_group(runs, rows, depth, device, seed, is_flat=False, is_padded=False, is_packed=False, power_of_two=False):
    """A pair as DeepGEMM lays it out, each group with scale blocks of its own, and its exact values."""
    blocks, scale_blocks, values = [], [], []
    for group, size in enumerate(runs.sizes):
        length = rounded(size, runs.alignment)
        data, scales = random_pair((rows, length), (1, depth), device, seed + 2 * group, power_of_two)
        values.append(exact_values((data, scales), (1, depth)))
        data.view(torch.uint8)[:, size:] = 0xFF
        scales[:, -(-size // depth) :] = torch.nan
        scales = scales if is_padded else scales[:, : -(-size // depth)]
        if is_packed:
            scales = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[1] % 4), value=0xFF)
        blocks.append(data.view(torch.uint8))
        scale_blocks.append(scales)
    scales = torch.cat(scale_blocks, 1)
    scales = scales.to(torch.uint8).view(torch.int32) if is_packed else scales
    if is_flat:
        return (torch.cat([block.flatten() for block in blocks]).view(FP8), scales), torch.cat(values, 1)
    return (torch.cat(blocks, 1).T.contiguous().view(FP8), scales.T.contiguous()), torch.cat(values, 1)


def assert_products_of_runs(out, runs, a, b, addend=None):
    assert len(out) == len(runs.sizes)
    for group, run in enumerate(runs.slices):
        assert_plain_product(out[group], a[:, run], b[:, run], None if addend is None else addend[group])
