"""Plans for GPUs that are not at hand, made on tensors that hold no memory."""

import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.parallel.config import GroupConfig
from anygemm.experts.parallel.launch import SymmetricBuffers
from anygemm.experts.parallel.symmetric import SymmetricMemory
from anygemm.runtime.operation import record_plans
from oracle import FP8


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def pair(rows, k, block):
    return empty(rows, k, dtype=FP8), empty(-(-rows // block[0]), -(-k // block[1]))


def plan(function, *args, target="sm90", changes=None, **kwargs):
    device = TARGETS.get(target, target)
    with (
        settings.scoped(**{"target": device, "backend": None, "arch": None, **(changes or {})}),
        record_plans() as plans,
    ):
        function(*args, **kwargs)
    return plans[0]


def plan_grouped(kind, experts, rows, n, k, block=(128, 128), target="sm90", alignment=128, **changes):
    """For experts of `rows` rows each."""
    x, weight = pair(experts * rows, k, (1, block[1])), [part.expand(experts, -1, -1) for part in pair(n, k, block)]
    x = [part.unflatten(0, (experts, rows)) if kind == "counts" else part for part in x]
    weight = [part.contiguous() for part in weight]
    options = {
        kind: empty(experts * rows if kind == "row_experts" else experts, dtype=torch.int32),
        "alignment": alignment,
    }
    return plan(anygemm.grouped_linear, x, weight, **options, target=target, changes=changes)


def plan_linear(m, n, k, block=(128, 128), target="sm90", dtype=torch.bfloat16, bias=False, add=False, **changes):
    operands = pair(m, k, (1, block[1])), pair(n, k, block), empty(n, dtype=dtype) if bias else None
    return plan(anygemm.linear, *operands, out=empty(m, n, dtype=dtype), accumulate=add, target=target, changes=changes)


def plan_expert_parallel(tokens, ranks=8, target="sm90", **changes):
    """For `moe` on rank 1 of a group over symmetric memory, with DeepSeek-V3's sizes."""
    config = GroupConfig(ranks, global_experts=32 * ranks, top_k=8, hidden=7168, capacity=8192)
    memory = empty(SymmetricBuffers.of(0, config).size, dtype=torch.uint8)
    transport = SymmetricMemory(config, 1 % ranks, memory, [0] * ranks, barrier=None)
    weights = [part.repeat(32, 1, 1) for shape in ((4096, 7168), (7168, 2048)) for part in pair(*shape, (128, 128))]
    routing = empty(tokens, 8, dtype=torch.int64), empty(tokens, 8)
    tensors = LayerTensors(empty(tokens, 7168, dtype=torch.bfloat16), None, *weights, *routing)
    return plan(transport.moe, tensors, LayerOptions(anygemm.SwiGLU()), target=target, changes=changes)


def prefill_tensors(rows, heads, head_size=128):
    keys, bounds = (empty(65536, head_size, dtype=FP8), empty(65536)), empty(rows, dtype=torch.int32)
    return empty(rows, heads, head_size, dtype=FP8), keys, empty(rows, heads), bounds, bounds


def paged_tensors(queries, heads, head_size=128, page_size=64):
    """For 32 requests."""
    q, cache = (
        empty(32, queries, heads, head_size, dtype=FP8),
        empty(999, page_size, 1, head_size + 4, dtype=torch.uint8),
    )
    lengths, table = empty(32, queries, dtype=torch.int32), empty(32, 65536 // page_size, dtype=torch.int32)
    return q, cache, empty(32 * queries, heads), lengths, table


def plan_prefill_logits(*shape, **options):
    return plan(anygemm.indexer_logits, *prefill_tensors(*shape), **options)


def plan_paged_logits(*shape, **options):
    return plan(anygemm.paged_indexer_logits, *paged_tensors(*shape), **options)
