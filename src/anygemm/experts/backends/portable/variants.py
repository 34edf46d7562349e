"""Calls that reach the variants of the kernels around the experts' GEMMs that CI compiles."""

from collections.abc import Iterator
from functools import partial

import torch

import anygemm
from anygemm import compat
from anygemm.core.device import Device
from anygemm.models.sample_calls import (
    Call,
    bf16,
    empty,
    expert_parallel,
    integers,
    pair,
)


def calls(device: Device) -> Iterator[Call]:
    ids, layout, rows = empty(4096, 8, dtype=torch.int64), integers(256), bf16(4096, 4096)
    w13, w2 = pair(512, 256, (128, 128), 32), pair(256, 256, (128, 128), 32)
    yield partial(anygemm.moe, rows[:8, :256], w13, w2, ids[:8], empty(8, 8), layout)
    yield partial(anygemm.moe, rows[:1, :256], w13, w2, ids[:1], empty(1, 8))
    yield partial(anygemm.route, rows[:, :128], 8, renormalize=True, is_padding=empty(4096, dtype=torch.bool))
    yield partial(anygemm.route, rows[:, :256], 8, scoring="sigmoid", bias=empty(256), groups=8, top_groups=4)
    yield partial(anygemm.permute, rows, ids, 256)
    yield partial(anygemm.permute, pair(4096, 4096, (1, 128)), ids, 256)
    yield partial(anygemm.activate, rows, activation=anygemm.SiTU())
    yield partial(anygemm.activate, rows[:256], row_experts=layout, activation=anygemm.SwiGLU(clamp=7))
    yield partial(anygemm.activate, rows.view(256, 16, 4096), counts=layout, power_of_two=True)
    staged = *pair(4096, 4096, (1, 128)), ids, empty(4096, 8)
    yield partial(compat.mega_moe_pre_dispatch_sm90, rows, ids, empty(4096, 8), *staged, 0)
    if device.capability < 89:  # One NVIDIA target and one of AMD.
        yield partial(anygemm.activate, rows, activation=anygemm.Ungated("gelu"), bias=rows[0])
        yield partial(anygemm.activate, rows, ends=layout, interleaved=True, bias=rows[:256])
        yield expert_parallel(8, has_bias=True)
        yield expert_parallel(8)
