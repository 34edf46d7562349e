"""Weights in the engines' Mega MoE layouts, built row by row from where an engine puts each one."""

import torch


def placed(matrices, places):
    """Row r moves to `places[r]`."""
    plain = matrices.view(torch.uint8) if matrices.itemsize == 1 else matrices
    moved = torch.empty_like(plain, memory_format=torch.contiguous_format)
    moved[..., torch.tensor(places, device=plain.device), :] = plain
    return moved.view(matrices.dtype)


def interleaved(matrices, run=8):
    rows = range(matrices.shape[-2] // 2)
    return placed(matrices, [r // run * 2 * run + is_up * run + r % run for is_up in (0, 1) for r in rows])


def shuffled(scales):
    blocks = range(scales.shape[-2] // 128)
    return placed(scales, [128 * b + 4 * i + j for b in blocks for j in range(4) for i in range(32)])


def in_columns(scales):
    """Each matrix in columns of a multiple of 4, and the matrices one after another."""
    *experts, rows, columns = scales.shape
    return scales.new_zeros(*experts, columns, -(-rows // 4) * 4)[..., :rows].mT.copy_(scales)


def words(scales):
    """FP32 powers of two, four exponents to a word."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8).contiguous().view(torch.int32)
