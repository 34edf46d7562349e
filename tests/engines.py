"""The calls that a server makes for one batch, natively and as vLLM, SGLang and transformers do, on meta tensors."""

from functools import partial

import torch

import anygemm
from anygemm import compat
from anygemm.core.integers import align, ceil_div
from anygemm.models import layers
from oracle import FP8
from planning import empty

BF16, INT32 = torch.bfloat16, torch.int32


def batch_calls(layer, rows, random):
    """`random` draws what differs between engines and batches."""
    return _CALLS[type(layer)](layer, rows, random)


def _tokens(random, *shape):
    """With row-major scales, or column-major ones that are padded or not."""
    *leading, rows, k = shape
    blocks, pitch = ceil_div(k, 128), random.choice([0, rows, align(rows, 4)])
    strides = (*[blocks * pitch] * len(leading), 1, pitch)
    scales = empty(*leading, rows, blocks)
    return empty(*shape, dtype=FP8), torch.empty_strided(scales.shape, strides, device="meta") if pitch else scales


def _weight(weight, random, *leading):
    n, k, (_, block, power_of_two, _) = weight
    dtype = random.choice([torch.float32, torch.float8_e8m0fnu]) if power_of_two else torch.float32
    return empty(*leading, n, k, dtype=FP8), empty(*leading, ceil_div(n, block[0]), ceil_div(k, block[1]), dtype=dtype)


def _linear(layer, rows, random):
    shape = layer.weight._replace(n=random.choice([layer.weight.n, *layer.parts]))
    weight, (n, k, _) = _weight(shape, random), shape
    yield partial(anygemm.linear, empty(1, rows, k, dtype=BF16), weight, empty(n, dtype=BF16) if layer.bias else None)
    yield partial(compat.per_token_cast_to_fp8, empty(rows, k, dtype=BF16), shape.storage.power_of_two)
    yield partial(compat.fp8_gemm_nt, _tokens(random, rows, k), weight, empty(rows, n, dtype=BF16))


def _experts(layer, tokens, random):
    experts, slots, x = layer.local, tokens * layer.top_k, empty(tokens, layer.w13.k, dtype=BF16)
    weights = [_weight(part, random, experts) for part in (layer.w13, layer.w2)]
    ids = empty(tokens, layer.top_k, dtype=random.choice([INT32, torch.int64]))
    expert_map = random.choice([None, empty(layer.total, dtype=INT32)]) if experts < layer.total else None
    yield partial(anygemm.moe, x, *weights, ids, empty(*ids.shape), expert_map, activation=layer.activation)
    yield partial(anygemm.permute, x, ids, experts, expert_map=expert_map)

    rows, each, hint = slots + min(slots, experts) * 127, empty(experts, dtype=INT32), ceil_div(slots, layer.total)
    rows, capacity = random.choice([rows, align(rows, 128)]), random.choice([tokens, 128, 1024, 4096])
    for weight in weights:
        _, n, k = weight[0].shape
        contiguous = _tokens(random, rows, k), weight, empty(rows, n, dtype=BF16)
        product = partial(compat.m_grouped_fp8_gemm_nt_contiguous, *contiguous)
        yield partial(product, empty(rows, dtype=INT32))
        yield partial(product, each, use_psum_layout=True, expected_m_for_psum_layout=random.choice([None, hint]))
        masked = _tokens(random, experts, capacity, k), weight, empty(experts, capacity, n, dtype=BF16)
        yield partial(compat.fp8_m_grouped_gemm_nt_masked, *masked, each, hint)


def _indexer(layer, rows, random):
    _, heads, size, top_k = layer
    context, bounds = random.randint(1, 1 << random.randint(4, 20)), empty(rows, dtype=INT32)
    keys = empty(context, size, dtype=FP8), empty(context)
    prefill = empty(rows, heads, size, dtype=FP8), keys, empty(rows, heads), bounds, bounds
    yield partial(compat.fp8_mqa_logits, *prefill, random.choice([False, True]), random.choice([0, context]))
    yield partial(anygemm.indexer_topk, *prefill, top_k)

    requests, queries, page_size = min(rows, 512), random.randint(1, 8), random.choice([32, 64])
    q, cache = empty(requests, queries, heads, size, dtype=FP8), empty(99, page_size, 1, size + 4, dtype=torch.uint8)
    lengths, table = (empty(requests, width, dtype=INT32) for width in (queries, ceil_div(context, page_size)))
    paged = q, cache, empty(requests * queries, heads), lengths, table
    yield partial(compat.fp8_paged_mqa_logits, *paged, None, context, random.choice([False, True]))
    yield partial(anygemm.paged_indexer_topk, *paged, top_k, as_slots=random.choice([False, True]))
    yield partial(anygemm.store_keys, empty(rows, size, dtype=BF16), cache, empty(rows, dtype=torch.int64))
    yield partial(anygemm.gather_keys, cache, table, empty(requests + 1, dtype=INT32), total=context)


def _attention(layer, rows, random):
    q, latent = empty(rows, layer.heads, layer.width, dtype=BF16), empty(9999, 1, layer.width, dtype=BF16)
    indices = empty(rows, 1, layer.top_k, dtype=INT32)
    yield partial(anygemm.sparse_attention, q, latent, indices, 0.1, value_size=layer.value_size)


def _batched_linear(layer, rows, random):
    x = [part.transpose(0, 1) for part in _tokens(random, layer.batches, rows, layer.weight.k)]
    out = empty(rows, layer.batches, layer.weight.n, dtype=BF16)
    yield partial(compat.fp8_einsum, "bhr,hdr->bhd", x, _weight(layer.weight, random, layer.batches), out)


def _prenorm(layer, rows, random):
    splits, a = random.randint(1, 132), empty(rows, layer.k, dtype=BF16)
    results = empty(splits, rows, layer.n), empty(splits, rows)
    yield partial(compat.tf32_hc_prenorm_gemm, a, empty(layer.n, layer.k), *results, num_splits=splits)


_CALLS = {
    layers.Linear: _linear,
    layers.Experts: _experts,
    layers.Indexer: _indexer,
    layers.SparseAttention: _attention,
    layers.BatchedLinear: _batched_linear,
    layers.Prenorm: _prenorm,
}
