"""Calls that reach the variants of the portable GEMM that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm import compat
from anygemm.core.device import Device
from anygemm.core.dtypes import NVFP4_WORDS
from anygemm.models.sample_calls import (
    Call,
    bf16,
    dense,
    empty,
    flat_k_grouped,
    grouped,
    integers,
    interleaved_layers,
    mxfp4,
    pair,
)


def calls(device: Device) -> Iterator[Call]:
    for m in (1, 32, 64, 128, 4096):
        yield dense(m, 4096, 7168)
    yield dense(4096, 4096, 7168, (1, 128), torch.float32, add=True)
    for block in ((32, 32), (1, 8)):
        yield dense(4096, 4096, 7168, block)
    for kind, rows in (("row_experts", 1024), ("ends", 20), ("counts", 4)):
        yield grouped(kind, 32, rows, 4096, 7168)
    yield partial(anygemm.linear, bf16(300, 100), pair(300, 100, (128, 128)))
    yield partial(compat.bf16_gemm_tn, bf16(1000, 4096), bf16(1000, 4096), empty(4096, 4096), alpha=0.5)
    by_rows = pair(4096, 8192, (1, 128))
    yield partial(anygemm.k_grouped_linear, by_rows, by_rows, sizes=integers(8))
    experts = mxfp4(32, 6144, 3584, scales=torch.uint8)
    yield partial(anygemm.grouped_linear, pair(1024, 3584, (1, 128)), experts, ends=integers(32))
    if device.capability in (80, 89):  # A scale for each row, with and without FP8 tensor cores.
        yield dense(4096, 4096, 7168, (1, 7168))
    if device.capability < 89:  # FP4 tokens, on the targets that decode in software.
        matrix = mxfp4(6144, 3584, scales=torch.uint8)
        yield partial(anygemm.linear, matrix, matrix)
    if device.capability in (0, 100):  # NVFP4 has no other kernel there. AMD does not fold its scales.
        nvfp4 = empty(4096, 3584, dtype=torch.uint8), empty(113, 4096, dtype=NVFP4_WORDS).T
        yield partial(anygemm.linear, pair(8, 7168, (1, 128)), nvfp4)
    if device.capability == 90:  # These differ only in addressing, so one target will do.
        yield from (*interleaved_layers(), flat_k_grouped())
        yield partial(compat.einsum, "bmk,bnk->mn", bf16(4, 64, 512), bf16(4, 64, 512), empty(64, 64))
