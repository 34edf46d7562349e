"""Calls that reach the variants of the Hopper GEMM that CI compiles."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.dtypes import FP8
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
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
    nvfp4,
    pair,
    routing,
)

_WEIGHTS = [(576, 7168), (2112, 7168), (7168, 2048), (4096, 7168), (32768, 512)]
_SCALES_AND_EPILOGUES: list[dict[str, Any]] = [
    {"block": (1, 128), "dtype": torch.float32, "add": True},
    {"block": (1, 128)},
    {"block": (1, 128), "bias": True},
    {"block": (1, 128), "add": True},
    {"block": (64, 64), "dtype": torch.float16, "bias": True},
    {"block": (32, 32)},
    {"block": (1, 32), "dtype": torch.float32, "bias": True},
    {"bias": True, "add": True},
]


def calls(device: Device) -> Iterator[Call]:
    return itertools.chain(_dense(), _grouped(), _layers(), _bf16(), _k_grouped(), _fp4(), _weight_only())


def _dense() -> Iterator[Call]:
    for m, (n, k) in itertools.product(range(1, 8192, 15), _WEIGHTS):
        yield dense(m, n, k)
    for m, options in itertools.product((1, 32, 64, 128, 512, 4096), _SCALES_AND_EPILOGUES):
        yield dense(m, 4096, 7168, **options)
    for m in (1, 4096):
        yield dense(m, 4096, 7168, (1, 7168))  # Channel scales.
    yield dense(512, 7168, 2048, (1, 2048))
    for m in (64, 4096):
        yield dense(m, 4095, 7168, bias=True, add=True)  # An output that TMA cannot address.
    for m, (n, k), block in ((1, (2112, 7168), 128), (4, (24576, 1536), 1), (8, (5120, 2048), 128)):
        yield partial(anygemm.linear, bf16(m, k), pair(n, k, (block, 128)), bf16(n))
    operands = pair(4096, 512, (1, 128)), pair(4096, 512, (128, 128))
    yield partial(compat.fp8_gemm_nt_skip_head_mid, *operands, bf16(4096, 5120), (128, 64, 128))


def _grouped() -> Iterator[Call]:
    for kind, rows, (n, k) in itertools.product(("row_experts", "ends", "counts"), (2, 20, 64, 256, 4096), _WEIGHTS):
        yield grouped(kind, 8, rows, n, k)
    for rows, block in itertools.product((20, 4096), ((1, 128), (32, 32))):
        yield grouped("ends", 8, rows, 4096, 7168, block, alignment=128 if rows > 20 else 1)


def _layers() -> Iterator[Call]:
    """They gather their tokens, and fuse the activation."""

    def layer(tokens: int, block: tuple[int, int], **options: Any) -> Call:
        w13, w2 = pair(1536, 2048, block, 64), pair(2048, 768, block, 64)
        return partial(anygemm.moe, bf16(tokens, 2048), w13, w2, *routing(tokens, 8), **options)

    for activation in (anygemm.SwiGLU(clamp=7), anygemm.SiTU()):
        yield layer(4096, (128, 128), activation=activation)
    for tokens, block in itertools.product((8, 64, 4096), ((128, 128), (64, 64), (1, 128))):
        yield layer(tokens, block)
    yield from interleaved_layers()


def _bf16() -> Iterator[Call]:
    for m, n in ((1, 4096), (128, 256), (4096, 2112), (4096, 4096)):
        yield partial(compat.bf16_gemm_nt, bf16(m, 7168), bf16(n, 7168), bf16(m, n))
    d, batch = empty(4096, 4096), bf16(8, 4096, 4096)
    yield partial(compat.bf16_gemm_tn, bf16(7168, 4096), bf16(7168, 4096), d, d, alpha=0.5)
    yield partial(compat.m_grouped_bf16_gemm_nt_masked, batch, batch, bf16(8, 4096, 4096), integers(8), 4096)


def _k_grouped() -> Iterator[Call]:
    sizes, d, values = integers(8), empty(8, 4096, 4096), bf16(8192, 4096)
    yield partial(compat.k_grouped_bf16_gemm_tn_contiguous, values, values, d, [1024] * 8, sizes, d)
    for block, dtype in (((1, 128), torch.float32), ((128, 128), torch.float32), ((128, 128), torch.bfloat16)):
        operands = pair(4096, 8192, (1, 128)), pair(4096, 8192, block)
        yield partial(anygemm.k_grouped_linear, *operands, sizes=sizes, out=d.to(dtype), accumulate=True)
    yield flat_k_grouped()


def _fp4() -> Iterator[Call]:
    for m in (1, 64, 4096):
        yield partial(anygemm.linear, pair(m, 4096, (1, 128)), mxfp4(4096, 4096))
    for m in (1, 64):
        yield partial(anygemm.linear, bf16(m, 2048), mxfp4(512, 2048, scales=torch.float32))
    w13, w2 = mxfp4(64, 768, 3584, scales=torch.uint8), mxfp4(64, 3584, 384, scales=torch.uint8)
    for tokens in (8, 4096):
        yield partial(anygemm.moe, bf16(tokens, 3584), w13, w2, *routing(tokens, 16))
    folding = partial(_under, {"tiling": HopperConfig(FOLDING_SPEC)})  # Only an H200 chooses it.
    masked = pair(128, 3584, (1, 128), 32), mxfp4(32, 6144, 3584)
    yield partial(folding, anygemm.grouped_linear, *masked, counts=integers(32))
    yield partial(folding, anygemm.moe, bf16(8, 3584), w13, w2, *routing(8, 16))


def _weight_only() -> Iterator[Call]:
    for m, bias in ((64, bf16(4096)), (512, None), (4096, None)):
        yield partial(anygemm.linear, bf16(m, 7168), nvfp4(4096, 7168), bias)
    for tokens in (512, 4096):
        yield partial(
            anygemm.moe, bf16(tokens, 2048), nvfp4(128, 1536, 2048), nvfp4(128, 2048, 768), *routing(tokens, 8)
        )
    keep_floats = partial(_under, {"weight_only": True})
    w13, w2 = mxfp4(32, 5888, 2944), mxfp4(32, 2944, 2944)
    yield partial(keep_floats, anygemm.moe, bf16(8192, 2944), w13, w2, *routing(8192, 4), interleaved=True)
    yield partial(keep_floats, anygemm.linear, bf16(4096, 7168), _mxfp8(4096, 7168))
    layer = bf16(1024, 2048), _mxfp8(128, 1536, 2048), _mxfp8(128, 2048, 768), *routing(1024, 8)
    yield partial(keep_floats, anygemm.moe, *layer)


def _mxfp8(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    return empty(*shape, dtype=FP8), integers(*shape[:-1], shape[-1] // 128)


def _under(changes: dict[str, Any], function: Callable[..., object], *arguments: Any, **options: Any) -> None:
    with settings.scoped(**changes):
        function(*arguments, **options)
