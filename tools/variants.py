"""The variants of each kernel that are compiled with no GPU."""

import itertools

import torch

import anygemm
from anygemm import compat
from anygemm.experts.layer import run_layer
from anygemm.gemm.problem import RowOrder
from anygemm.runtime import compiler
from anygemm.runtime.kernels import KernelCall
from fp4 import FP4
from groups import KINDS
from oracle import FP8
from planning import (
    empty,
    paged_tensors,
    pair,
    plan,
    plan_expert_parallel,
    plan_grouped,
    plan_linear,
    plan_paged_logits,
    plan_prefill_logits,
)

PORTABLE_TARGETS = ("sm80", "sm89", "sm90", "sm100", "sm120", "gfx942")
WEIGHTS = [(576, 7168), (2112, 7168), (7168, 2048), (4096, 7168), (32768, 512)]
VARIANTS = [
    {"block": (1, 128), "dtype": torch.float32, "add": True},
    {"block": (1, 128)},
    {"block": (1, 128), "bias": True},
    {"block": (1, 128), "add": True},
    {"block": (64, 64), "dtype": torch.float16, "bias": True},
    {"block": (32, 32)},
    {"block": (1, 32), "dtype": torch.float32, "bias": True},
    {"bias": True, "add": True},
]


def hopper_plans():
    for m, (n, k) in itertools.product(range(1, 8192, 15), WEIGHTS):
        yield plan_linear(m, n, k)
    for m, variant in itertools.product((1, 32, 64, 128, 512, 4096), VARIANTS):
        yield plan_linear(m, 4096, 7168, **variant)
    for m in (64, 4096):
        yield plan_linear(m, 4095, 7168, bias=True, add=True)  # An output that TMA cannot address.
    for kind, rows, (n, k) in itertools.product(KINDS, (2, 20, 64, 256, 4096), WEIGHTS):
        yield plan_grouped(kind, 8, rows, n, k)
    for rows, block in itertools.product((20, 4096), ((1, 128), (32, 32))):
        yield plan_grouped("ends", 8, rows, 4096, 7168, block, alignment=128 if rows > 20 else 1)
    for activation in (anygemm.SwiGLU(), anygemm.SwiGLU(clamp=7), anygemm.SiTU()):
        yield plan_layer(4096, (128, 128), activation)
    for tokens, block in itertools.product((1, 64, 4096), ((128, 128), (64, 64), (1, 128))):
        yield plan_layer(tokens, block, anygemm.SwiGLU())


def hopper_bf16_and_k_grouped_plans():
    def values(*shape):
        return empty(*shape, dtype=torch.bfloat16)

    for m, n in ((1, 4096), (128, 256), (4096, 2112), (4096, 4096)):
        yield plan(compat.bf16_gemm_nt, values(m, 7168), values(n, 7168), values(m, n))
    yield plan(compat.bf16_gemm_tn, values(7168, 4096), values(7168, 4096), *[empty(4096, 4096)] * 2, alpha=0.5)
    sizes, gradients = empty(8, dtype=torch.int32), empty(8, 4096, 4096)
    yield plan(compat.m_grouped_bf16_gemm_nt_masked, *[values(8, 4096, 4096)] * 2, values(8, 4096, 4096), sizes, 4096)
    operands = values(8192, 4096), values(8192, 4096), gradients
    yield plan(compat.k_grouped_bf16_gemm_tn_contiguous, *operands, [1024] * 8, sizes, gradients)
    for block, dtype in (((1, 128), torch.float32), ((128, 128), torch.float32), ((128, 128), torch.bfloat16)):
        operands = pair(4096, 8192, (1, 128)), pair(4096, 8192, block)
        yield plan(anygemm.k_grouped_linear, *operands, sizes=sizes, out=gradients.to(dtype), accumulate=True)
    operands = pair(4096, 512, (1, 128)), pair(4096, 512, (128, 128))
    yield plan(compat.fp8_gemm_nt_skip_head_mid, *operands, values(4096, 5120), (128, 64, 128))


def hopper_fp4_plans():
    def weight(*shape, scales=torch.int32):
        *rows, k = shape
        return empty(*rows, k // 2, dtype=torch.uint8), empty(*rows, k // (32 * scales.itemsize), dtype=scales)

    for m in (1, 64, 4096):
        yield plan(anygemm.linear, pair(m, 4096, (1, 128)), weight(4096, 4096))
    for tokens in (8, 4096):
        experts = weight(64, 768, 3584, scales=torch.uint8), weight(64, 3584, 384, scales=torch.uint8)
        routing = empty(tokens, 16, dtype=torch.int32), empty(tokens, 16)
        yield plan(anygemm.moe, empty(tokens, 3584, dtype=torch.bfloat16), *experts, *routing)


def rare_plans():
    """Paths that no other variant takes, on both back ends of SM90."""
    x, routing = empty(64, 2048, dtype=torch.bfloat16), (empty(64, 8, dtype=torch.int32), empty(64, 8))
    fp8 = [[part.repeat(8, 1, 1) for part in pair(*shape, (128, 128))] for shape in ((1536, 2048), (2048, 768))]
    fp4 = [
        (empty(8, n, k // 2, dtype=FP4), empty(8, n, k // 128, dtype=torch.int32))
        for n, k in ((1536, 2048), (2048, 768))
    ]
    flat, sizes = (empty(512 * 1024, dtype=FP8), empty(512, 8)), empty(4, dtype=torch.int32)
    for backend in ("hopper", "portable"):
        options = {"changes": {"backend": backend}}
        yield plan(run_layer, x, *fp8, *routing, orders=(RowOrder(8, 128), RowOrder()), **options)
        yield plan(run_layer, x, *fp4, *routing, orders=(RowOrder(8, 8, True), RowOrder(0, 0, True)), **options)
        yield plan(compat.k_grouped_fp8_gemm_nt_contiguous, flat, flat, empty(4, 512, 512), None, sizes, **options)
    for m in (1, 64):
        yield plan(anygemm.linear, x[:m], (empty(512, 1024, dtype=FP4), empty(512, 64)))
    yield plan(compat.einsum, "bmk,bnk->mn", *[x.view(4, 64, 512)] * 2, empty(64, 64))


def plan_layer(tokens, block, activation):
    w13, w2 = ([part.repeat(64, 1, 1) for part in pair(*shape, block)] for shape in ((1536, 2048), (2048, 768)))
    routing = empty(tokens, 8, dtype=torch.int32), empty(tokens, 8)
    return plan(anygemm.moe, empty(tokens, 2048, dtype=torch.bfloat16), w13, w2, *routing, activation=activation)


def portable_plans(target):
    options = {"target": target, "changes": {"backend": "portable"}}
    for m in (1, 32, 64, 128, 4096):
        yield plan_linear(m, 4096, 7168, target=target, backend="portable")
    for variant in (VARIANTS[0], {"block": (32, 32)}, {"block": (1, 8)}):
        yield plan_linear(4096, 4096, 7168, target=target, backend="portable", **variant)
    for kind, rows in zip(KINDS, (1024, 20, 4), strict=True):
        yield plan_grouped(kind, 32, rows, 4096, 7168, target=target, backend="portable")
    yield plan(anygemm.linear, empty(300, 100, dtype=torch.bfloat16), pair(300, 100, (128, 128)), **options)
    values, sizes = empty(1000, 4096, dtype=torch.bfloat16), empty(8, dtype=torch.int32)
    yield plan(compat.bf16_gemm_tn, values, values, empty(4096, 4096), alpha=0.5, **options)
    yield plan(anygemm.k_grouped_linear, *[pair(4096, 8192, (1, 128))] * 2, sizes=sizes, **options)
    yield plan(anygemm.quantize, empty(256, 256), (128, 128), scale_dtype=torch.float8_e8m0fnu, **options)
    yield plan(anygemm.dequantize, (empty(8, 512, dtype=FP8), empty(8, 4, dtype=torch.int32)), **options)


def fp4_plans(target):
    options = {"target": target, "changes": {"backend": "portable"}}
    x, weight = pair(1024, 3584, (1, 128)), (empty(32, 6144, 1792, dtype=FP4), empty(32, 6144, 112, dtype=torch.uint8))
    yield plan(anygemm.grouped_linear, x, weight, ends=empty(32, dtype=torch.int32), **options)
    if target in ("sm80", "gfx942"):
        yield plan(anygemm.dequantize, weight, **options)
        yield plan(anygemm.quantize, empty(256, 256), dtype=FP4, **options)
        yield plan(anygemm.linear, *[(weight[0][0], weight[1][0])] * 2, **options)


def expert_plans(target):
    options = {"target": target, "changes": {"backend": "portable"}}
    ids, layout = empty(4096, 8, dtype=torch.int64), empty(256, dtype=torch.int32)
    rows, weights = empty(4096, 4096, dtype=torch.bfloat16), (empty(32, 512, 256, dtype=FP8), empty(32, 4, 2))
    down = empty(32, 256, 256, dtype=FP8), empty(32, 2, 2)
    yield plan(anygemm.moe, rows[:8, :256], weights, down, ids[:8], empty(8, 8), layout, **options)
    yield plan(anygemm.permute, rows, ids, 256, **options)
    if target in ("sm80", "gfx942"):
        shared = plan_expert_parallel(8, target=target)
        shared.steps = [step for step in shared.steps if isinstance(step, KernelCall) and ".experts." in step.kernel]
        yield shared
    yield plan(anygemm.permute, pair(4096, 4096, (1, 128)), ids, 256, **options)
    yield plan(anygemm.activate, rows, activation=anygemm.SiTU(), **options)
    yield plan(anygemm.activate, rows[:256], row_experts=layout, activation=anygemm.SwiGLU(clamp=7), **options)
    yield plan(anygemm.activate, rows.view(256, 16, 4096), counts=layout, power_of_two=True, **options)
    staged = *pair(4096, 4096, (1, 128)), ids, empty(4096, 8)
    yield plan(compat.mega_moe_pre_dispatch_sm90, rows, ids, empty(4096, 8), *staged, 0, **options)


def hopper_indexer_plans():
    for heads in (16, 32, 64):
        yield plan_prefill_logits(4096, heads)
    yield plan_prefill_logits(1, 64, max_length=4096, fill=False, out_dtype=torch.bfloat16)
    for queries, heads in ((1, 64), (2, 64), (3, 64), (4, 64), (6, 64), (1, 32), (8, 32), (1, 16)):
        yield plan_paged_logits(queries, heads, fill=queries == 2)
    yield plan_paged_logits(5, 24, 64, 4, fill=True)


def indexer_plans(target):
    options = {"target": target, "changes": {"backend": "portable"}}
    _, cache, _, _, table = tensors = paged_tensors(2, 64)
    slots, latent = empty(33, dtype=torch.int32), empty(65536, 576, dtype=torch.bfloat16)
    yield plan_prefill_logits(4096, 32, **options)
    yield plan_paged_logits(3, 200, 150, 3, **options)  # In steps, from an unaligned cache.
    fp4_q = empty(32, 1, 64, 64, dtype=torch.uint8), empty(32, 1, 64, dtype=torch.int32)
    yield plan(anygemm.paged_indexer_logits, fp4_q, *paged_tensors(1, 64, 64)[1:], **options)
    yield plan(anygemm.paged_indexer_topk, *tensors, 2048, as_slots=True, max_length=16384, **options)
    yield plan(anygemm.select_topk, empty(4, 1 << 20, dtype=torch.bfloat16), 8192, **options)  # In slices.
    yield plan(anygemm.store_keys, latent[:33, :128], cache, slots, **options)
    yield plan(anygemm.gather_keys, cache, table, slots, total=4096, **options)
    q, indices = empty(8, 128, 576, dtype=torch.bfloat16), empty(8, 2048, dtype=torch.int32)
    yield plan(anygemm.sparse_attention, q, latent, indices, 0.1, **options)


def prenorm_plans(target):
    for m, splits in ((1, 64), (4096, 2), (16384, 1)) if target == "sm90" else ((16384, 1),):
        operands = empty(m, 16384, dtype=torch.bfloat16), empty(24, 16384)
        outputs = empty(splits, m, 24), empty(splits, m)
        yield plan(compat.tf32_hc_prenorm_gemm, *operands, *outputs, splits, target=target)


def kernels(targets):
    """Each distinct kernel call with its device: Hopper's, and the portable ones for these targets."""
    families = itertools.product((portable_plans, fp4_plans, prenorm_plans, expert_plans, indexer_plans), targets)
    on_hopper = hopper_plans(), hopper_bf16_and_k_grouped_plans(), hopper_fp4_plans(), hopper_indexer_plans()
    plans = itertools.chain(*on_hopper, rare_plans(), *(family(target) for family, target in families))
    calls = [(step, planned.device) for planned in plans for step in planned.steps if isinstance(step, KernelCall)]
    return list({compiler.variant(*call): call for call in calls}.values())
