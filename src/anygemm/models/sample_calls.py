"""Single calls on meta tensors, from which each back end's `variants.py` lists what CI compiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anygemm import compat
from anygemm.core.activations import SwiGLU
from anygemm.core.dtypes import FP8, NVFP4_WORDS
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.layer import run_layer
from anygemm.experts.parallel.config import GroupConfig
from anygemm.experts.parallel.launch import SymmetricBuffers
from anygemm.experts.parallel.symmetric import SymmetricMemory
from anygemm.formats.nvfp4 import word_count
from anygemm.gemm.functions import linear
from anygemm.gemm.grouped import grouped_linear
from anygemm.gemm.problem import RowOrder
from anygemm.models.tensors import Tensors

Call = Callable[[], object]

empty, bf16 = Tensors().empty, Tensors().activations


def integers(*shape: int) -> torch.Tensor:
    return empty(*shape, dtype=torch.int32)


def pair(rows: int, k: int, block: tuple[int, int], *leading: int) -> Quantized:
    return Quantized(
        empty(*leading, rows, k, dtype=FP8), empty(*leading, ceil_div(rows, block[0]), ceil_div(k, block[1]))
    )


def mxfp4(*shape: int, scales: torch.dtype = torch.int32) -> Quantized:
    *rows, k = shape
    count = k // 32 // (4 if scales == torch.int32 else 1)
    return Quantized(empty(*rows, k // 2, dtype=torch.uint8), empty(*rows, count, dtype=scales))


def nvfp4(*shape: int) -> Quantized:
    *experts, n, k = shape
    return Quantized(mxfp4(*shape).data, empty(*experts, word_count(k), n, dtype=NVFP4_WORDS).mT)


def dense(
    m: int,
    n: int,
    k: int,
    block: tuple[int, int] = (128, 128),
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    add: bool = False,
) -> Call:
    operands = pair(m, k, (1, block[1])), pair(n, k, block), empty(n, dtype=dtype) if bias else None
    return partial(linear, *operands, out=empty(m, n, dtype=dtype), accumulate=add)


def grouped(
    kind: str, experts: int, rows: int, n: int, k: int, block: tuple[int, int] = (128, 128), alignment: int = 128
) -> Call:
    """For experts of `rows` rows each."""
    x = pair(rows, k, (1, block[1]), experts) if kind == "counts" else pair(experts * rows, k, (1, block[1]))
    layout: dict[str, Any] = {kind: integers(experts * rows if kind == "row_experts" else experts)}
    return partial(grouped_linear, x, pair(n, k, block, experts), **layout, alignment=alignment)


def routing(tokens: int, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return integers(tokens, top_k), empty(tokens, top_k)


def expert_parallel(tokens: int, ranks: int = 8, has_bias: bool = False) -> Call:
    """`moe` on rank 1 of a group over symmetric memory, with DeepSeek-V3's sizes."""
    config = GroupConfig(ranks, global_experts=32 * ranks, top_k=8, hidden=7168, capacity=8192)
    memory = empty(SymmetricBuffers.of(0, config).size, dtype=torch.uint8)
    transport = SymmetricMemory(config, 1 % ranks, memory, [0] * ranks, barrier=lambda: None)
    w13, w2 = pair(4096, 7168, (128, 128), 32), pair(7168, 2048, (128, 128), 32)
    tensors = LayerTensors(bf16(tokens, 7168), None, *w13, *w2, empty(tokens, 8, dtype=torch.int64), empty(tokens, 8))
    return partial(
        transport.moe, tensors._replace(w2_bias=bf16(32, 7168) if has_bias else None), LayerOptions(SwiGLU())
    )


def prefill_tensors(rows: int, heads: int, head_size: int = 128) -> tuple[Any, ...]:
    keys, bounds = (empty(65536, head_size, dtype=FP8), empty(65536)), integers(rows)
    return empty(rows, heads, head_size, dtype=FP8), keys, empty(rows, heads), bounds, bounds


def paged_tensors(
    queries: int, heads: int, head_size: int = 128, page_size: int = 64
) -> tuple[Any, Any, Any, Any, Any]:
    """For 32 requests."""
    q, cache = (
        empty(32, queries, heads, head_size, dtype=FP8),
        empty(999, page_size, 1, head_size + 4, dtype=torch.uint8),
    )
    return q, cache, empty(32 * queries, heads), integers(32, queries), integers(32, 65536 // page_size)


def interleaved_layers() -> list[Call]:
    """Layers whose FP8 and MXFP4 weights have Mega MoE's row orders."""
    x, shapes = bf16(64, 2048), ((1536, 2048), (2048, 768))
    fp8_w13, fp8_w2 = (pair(n, k, (128, 128), 8) for n, k in shapes)
    fp4_w13, fp4_w2 = (mxfp4(8, n, k) for n, k in shapes)
    return [
        partial(run_layer, x, fp8_w13, fp8_w2, *routing(64, 8), orders=(RowOrder(8, 128), RowOrder())),
        partial(run_layer, x, fp4_w13, fp4_w2, *routing(64, 8), orders=(RowOrder(8, 8, True), RowOrder(0, 0, True))),
    ]


def flat_k_grouped() -> Call:
    flat = empty(512 * 1024, dtype=FP8), empty(512, 8)
    return partial(compat.k_grouped_fp8_gemm_nt_contiguous, flat, flat, empty(4, 512, 512), None, integers(4))
