"""The calls that a layer makes for one batch, through DeepGEMM's names and through ours.

This is their only description. `anygemm warmup`, compiling ahead, the replay of engines and the tests differ only in
the batches and layouts that they give it. Each function returns calls that have not been made yet.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from anygemm.attention.functions import sparse_attention
from anygemm.compat.casts import per_token_cast_to_fp8
from anygemm.compat.einsums import fp8_einsum
from anygemm.compat.gemm import fp8_gemm_nt
from anygemm.compat.grouped import m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_gemm_nt_masked
from anygemm.compat.indexer import fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, fp8_mqa_logits, fp8_paged_mqa_logits
from anygemm.compat.prenorm import tf32_hc_prenorm_gemm
from anygemm.core.dtypes import FP8
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.experts.activation import activate
from anygemm.experts.layer import moe
from anygemm.experts.permutation import permute, unpermute
from anygemm.formats.functions import quantize
from anygemm.formats.records import values_per_item
from anygemm.gemm.functions import linear
from anygemm.gemm.grouped import grouped_linear
from anygemm.indexer.cache.functions import gather_keys, store_keys
from anygemm.indexer.logits import indexer_logits, paged_indexer_logits
from anygemm.indexer.selection.functions import indexer_topk, paged_indexer_topk
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Linear, Prenorm, SparseAttention, Weight
from anygemm.models.layouts import ExpertRows, Layouts, Logits, ScaleLayout
from anygemm.models.tensors import Tensors

Call = partial[Any]


class Batch(NamedTuple):
    requests: int = 0  # That are decoding.
    prompt_rows: int = 0
    context: int = 1  # Keys that a token attends to.
    queries: int = 1  # For each decoding request: its token and the speculated ones.
    max_context: int = 0  # That the page table and the decode's logits have room for, if more than `context`.

    @property
    def tokens(self) -> int:
        return self.requests * self.queries + self.prompt_rows


class Routing(NamedTuple):
    """The dtypes of a MoE layer's routing."""

    ids: torch.dtype = torch.int32
    weights: torch.dtype = torch.float32
    expert_map: torch.dtype | None = None  # None for no map.


def engine_calls(
    tensors: Tensors, layer: Layer, weights: Sequence[Quantized], batch: Batch, layouts: Layouts
) -> Iterator[Call]:
    """What an engine with these layouts gives DeepGEMM for one layer. `weights` are those of `weights_of(layer)`."""
    match layer:
        case Linear():
            yield dense_gemm(tensors, weights[0], batch.tokens, layouts.scales)
        case BatchedLinear():
            yield batched_gemm(tensors, weights[0], batch.tokens, layouts.scales)
        case Experts():
            rows = layouts.expert_rows(batch.tokens, layer.top_k, layer.local)
            for weight, scales in zip(weights, layouts.expert_scales, strict=True):
                yield grouped_gemm(tensors, weight, rows, scales, batch.tokens * layer.top_k)
        case Prenorm():
            yield prenorm_gemm(tensors, layer, batch.tokens)
        case Indexer() if layouts.logits:
            if batch.prompt_rows:
                yield mqa_logits(tensors, layer, batch, layouts.logits)
            if batch.requests:
                yield paged_mqa_logits(tensors, layer, batch, layouts.logits)


# DeepGEMM's names.


def dense_gemm(tensors: Tensors, weight: Quantized, rows: int, scales: ScaleLayout) -> Call:
    n, k = _n_and_k(weight)
    return partial(fp8_gemm_nt, tensors.quantised(rows, k, scales=scales), weight, tensors.activations(rows, n))


def batched_gemm(tensors: Tensors, weight: Quantized, rows: int, scales: ScaleLayout = "rows") -> Call:
    batches, (n, k) = len(weight.data), _n_and_k(weight)
    x = Quantized(*(part.transpose(0, 1) for part in tensors.quantised(batches, rows, k, scales=scales)))
    return partial(fp8_einsum, "bhr,hdr->bhd", x, weight, tensors.activations(rows, batches, n), recipe=None)


def grouped_gemm(tensors: Tensors, weight: Quantized, rows: ExpertRows, scales: ScaleLayout, slots: int) -> Call:
    n, k = _n_and_k(weight)
    x, out = tensors.quantised(*rows.shape, k, scales=scales), tensors.activations(*rows.shape, n)
    arguments = x, weight, out, tensors.expert_layout(rows, len(weight.data), slots)
    if rows.kind == "counts":
        return partial(m_grouped_fp8_gemm_nt_masked, *arguments, math.ceil(rows.hint or 0))
    options: dict[str, Any] = {"use_psum_layout": rows.kind == "ends", "expected_m_for_psum_layout": rows.hint}
    return partial(m_grouped_fp8_gemm_nt_contiguous, *arguments, **options)


def prenorm_gemm(tensors: Tensors, layer: Prenorm, rows: int, splits: int | None = None) -> Call:
    leading = (splits, rows) if splits else (rows,)
    a, b = tensors.empty(rows, layer.k, dtype=torch.bfloat16), tensors.empty(layer.n, layer.k)
    return partial(tf32_hc_prenorm_gemm, a, b, tensors.empty(*leading, layer.n), tensors.empty(*leading), splits)


def mqa_logits(tensors: Tensors, layer: Indexer, batch: Batch, logits: Logits) -> Call:
    q, *rest = _prefill_arguments(tensors, layer, batch, logits.weights_dtype)
    options: dict[str, Any] = {"clean_logits": logits.fill, "max_seqlen_k": batch.context * logits.compressed}
    if logits.fp8_fp4_names:
        return partial(fp8_fp4_mqa_logits, (q, None), *rest, **options, logits_dtype=logits.dtype)
    return partial(fp8_mqa_logits, q, *rest, **options)


def paged_mqa_logits(tensors: Tensors, layer: Indexer, batch: Batch, logits: Logits) -> Call:
    q, cache, weights, lengths, table = _decode_arguments(tensors, layer, batch, logits.page_size, logits.weights_dtype)
    schedule = tensors.decode_schedule(lengths, logits.page_size)
    rest = cache, weights, lengths, table, schedule, max(batch.context, batch.max_context)
    if logits.fp8_fp4_names:
        return partial(fp8_fp4_paged_mqa_logits, (q, None), *rest, clean_logits=logits.fill, logits_dtype=logits.dtype)
    return partial(fp8_paged_mqa_logits, q, *rest, logits.fill)


# Our own names.


def native_linear(tensors: Tensors, weight: Quantized, rows: int, bias: bool, quantised: bool) -> Call:
    """`quantised` says whether the input arrives in FP8."""
    n, k = _n_and_k(weight)
    x = tensors.quantised(rows, k) if quantised else tensors.activations(rows, k)
    return partial(linear, x, weight, tensors.activations(n) if bias else None, out_dtype=tensors.dtype)


def around_linear(tensors: Tensors, layer: Linear, rows: int) -> Iterator[Call]:
    """Quantising the input, under both names, and the activation function."""
    x, power_of_two = tensors.activations(rows, layer.weight.k), layer.weight.storage.power_of_two
    yield partial(quantize, x, power_of_two=power_of_two)
    yield partial(per_token_cast_to_fp8, x, power_of_two)
    if layer.activation:
        yield partial(activate, tensors.activations(rows, layer.weight.n), activation=layer.activation)


def whole_moe(
    tensors: Tensors, layer: Experts, weights: Sequence[Quantized], tokens: int, routing: Routing, quantised: bool
) -> Call:
    assert layer.activation
    x, ids, slot_weights, expert_map = _routed_arguments(tensors, layer, tokens, routing, quantised)
    (w13, w2), out = weights, tensors.activations(tokens, layer.w2.n) if quantised else None
    biases = {"w13_bias": _bias(tensors, layer, layer.w13), "w2_bias": _bias(tensors, layer, layer.w2)}
    options: dict[str, Any] = {"activation": layer.activation, "interleaved": layer.is_interleaved, **biases}
    return partial(moe, x, w13, w2, ids, slot_weights, expert_map, **options, out=out)


def permute_tokens(tensors: Tensors, layer: Experts, tokens: int, routing: Routing, quantised: bool) -> Call:
    x, ids, _, expert_map = _routed_arguments(tensors, layer, tokens, routing, quantised)
    return partial(permute, x, ids, layer.local, expert_map=expert_map)


def native_grouped_linear(tensors: Tensors, weight: Quantized, rows: ExpertRows) -> Call:
    x, layout = tensors.quantised(*rows.shape, _n_and_k(weight)[1]), _layout_argument(tensors, rows, len(weight.data))
    return partial(grouped_linear, x, weight, expected_rows=rows.hint, out_dtype=tensors.dtype, **layout)


def activate_experts(tensors: Tensors, layer: Experts, rows: ExpertRows, power_of_two: bool) -> Call:
    assert layer.activation
    gate_up, options = tensors.activations(*rows.shape, layer.w13.n), _layout_argument(tensors, rows, layer.local)
    options |= {"interleaved": layer.is_interleaved, "bias": _bias(tensors, layer, layer.w13)}
    return partial(activate, gate_up, activation=layer.activation, power_of_two=power_of_two, **options)


def unpermute_tokens(tensors: Tensors, layer: Experts, tokens: int, rows: int) -> Call:
    slot_rows, slot_weights = tensors.empty(tokens, layer.top_k, dtype=torch.int32), tensors.empty(tokens, layer.top_k)
    return partial(unpermute, tensors.activations(rows, layer.w2.n), slot_rows, slot_weights)


def indexer_prefill(tensors: Tensors, layer: Indexer, batch: Batch) -> Iterator[Call]:
    """The top-k, and the logits in each form."""
    arguments = _prefill_arguments(tensors, layer, batch)
    for max_length in (None, batch.context):
        for fill in (False, True):
            yield partial(indexer_logits, *arguments, max_length=max_length, fill=fill)
    yield partial(indexer_topk, *arguments, layer.top_k)


def indexer_decode(tensors: Tensors, layer: Indexer, batch: Batch, page_size: int) -> Iterator[Call]:
    """The top-k and the logits, each in both its forms."""
    arguments = _decode_arguments(tensors, layer, batch, page_size)
    for option in (False, True):
        yield partial(paged_indexer_logits, *arguments, fill=option)
        yield partial(paged_indexer_topk, *arguments, layer.top_k, as_slots=option)


def indexer_cache(
    tensors: Tensors, layer: Indexer, batch: Batch, page_size: int, slot_dtype: torch.dtype
) -> Iterator[Call]:
    """Storing the batch's keys, with both kinds of scale, and gathering its requests' keys."""
    cache, keys = tensors.key_cache(layer, page_size), tensors.activations(batch.tokens, layer.head_size)
    slots = tensors.empty(batch.tokens, dtype=slot_dtype)
    for power_of_two in (False, True):
        yield partial(store_keys, keys, cache, slots, power_of_two=power_of_two)
    table = tensors.page_table(batch.requests, ceil_div(batch.context, page_size))
    offsets = tensors.empty(batch.requests + 1, dtype=torch.int32)
    yield partial(gather_keys, cache, table, offsets, total=batch.context)


def attention(tensors: Tensors, layer: SparseAttention, batch: Batch, head_axis: bool = False) -> Call:
    """With `head_axis`, the cache and the indices have FlashMLA's axis for their one key head."""
    head = (1,) if head_axis else ()
    q = tensors.activations(batch.tokens, layer.heads, layer.width)
    latent = tensors.activations(batch.context, *head, layer.width)
    indices = tensors.empty(batch.tokens, *head, layer.top_k, dtype=torch.int32)
    return partial(sparse_attention, q, latent, indices, 1.0, value_size=layer.value_size)


def _n_and_k(weight: Quantized) -> tuple[int, int]:
    return weight.data.shape[-2], weight.data.shape[-1] * values_per_item(weight.data.dtype)


def _bias(tensors: Tensors, layer: Experts, weight: Weight) -> torch.Tensor | None:
    return tensors.activations(layer.local, weight.n) if layer.bias else None


def _layout_argument(tensors: Tensors, rows: ExpertRows, experts: int) -> dict[str, Any]:
    """Our functions have a keyword for each kind of layout."""
    return {rows.kind: tensors.expert_layout(rows, experts, slots=0)}


def _routed_arguments(
    tensors: Tensors, layer: Experts, tokens: int, routing: Routing, quantised: bool
) -> tuple[Any, ...]:
    """The tokens, their experts' ids and weights, and the expert map."""
    x = (tensors.quantised if quantised else tensors.activations)(tokens, layer.w13.k)
    ids, weights = (tensors.empty(tokens, layer.top_k, dtype=dtype) for dtype in (routing.ids, routing.weights))
    return x, ids, weights, routing.expert_map and tensors.empty(layer.total, dtype=routing.expert_map)


def _prefill_arguments(
    tensors: Tensors, layer: Indexer, batch: Batch, weights_dtype: torch.dtype = torch.float32
) -> tuple[Any, Any, Any, Any, Any]:
    """The queries, the keys, the heads' weights, and each row's first and last key."""
    rows, context = batch.prompt_rows, batch.context
    q = tensors.empty(rows, layer.heads, layer.head_size, dtype=FP8)
    keys = Quantized(tensors.empty(context, layer.head_size, dtype=FP8), tensors.empty(context))
    return q, keys, tensors.empty(rows, layer.heads, dtype=weights_dtype), *tensors.key_ranges(rows, context)


def _decode_arguments(
    tensors: Tensors, layer: Indexer, batch: Batch, page_size: int, weights_dtype: torch.dtype = torch.float32
) -> tuple[Any, Any, Any, Any, Any]:
    """The queries, the key cache, the heads' weights, the context lengths and the page table."""
    requests, queries = batch.requests, batch.queries
    return (
        tensors.empty(requests, queries, layer.heads, layer.head_size, dtype=FP8),
        tensors.key_cache(layer, page_size),
        tensors.empty(requests * queries, layer.heads, dtype=weights_dtype),
        tensors.context_lengths(requests, queries, batch.context),
        tensors.page_table(requests, ceil_div(max(batch.context, batch.max_context), page_size)),
    )
