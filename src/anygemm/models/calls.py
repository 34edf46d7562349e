"""The calls that serving a layer makes, on tensors that hold no memory.

A kernel is compiled for a tile and for dtypes, but not for a row count or a layout of scales, and DeepGEMM's names
share the native kernels. So each product is swept over the row counts that may change its tile, and what only
changes the small kernels around it is tried on a few.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import anygemm
from anygemm.compat.casts import per_token_cast_to_fp8
from anygemm.compat.einsums import fp8_einsum
from anygemm.compat.prenorm import tf32_hc_prenorm_gemm
from anygemm.core.device import Device
from anygemm.core.dtypes import FP4, FP8, INDEX_DTYPES, PACKED_UE8M0, SCALES_PER_WORD, UE8M0
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div, rising
from anygemm.formats.records import MX_BLOCK
from anygemm.formats.words import with_default_block
from anygemm.gemm.grouped import telling_buffer_rows
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Linear, Prenorm, SparseAttention, Weight

Call = Callable[[], object]

_TYPICAL_ROWS = 4096
_FEW_ROWS = (_TYPICAL_ROWS, 1, 2, 17)
_ROWS = (*_FEW_ROWS, *range(16, 512, 16), *sorted({align(int(rows), 64) for rows in rising(512, 1 << 18, 24)}))
_TOKENS = (_TYPICAL_ROWS, *sorted({int(tokens) for tokens in rising(1, 1 << 15, 12)}))
_EXPERT_ROWS = (0, *rising(1 / 64, 1 << 15, 12))
_PAGE_SIZES = (64, 32)
_QUERIES = range(1, 9)  # Of a request: its token and the speculated ones.
_CONTEXTS = (1 << 17, 1024, 3 << 11, 3 << 12, 3 << 13)  # Selection changes its kernels at powers of two.


def serving_calls(layer: Layer, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    """Enough calls to reach each kernel. The first is a typical one. `dtype` is that of the activations."""
    match layer:
        case Linear():
            return _linear(layer, dtype, device)
        case BatchedLinear():
            return _batched_linear(layer, dtype, device)
        case Experts():
            return itertools.chain(_moe(layer, dtype, device), _grouped(layer, dtype, device), _steps(layer, dtype))
        case Prenorm():
            return _prenorm(layer)
        case Indexer():
            return itertools.chain(_prefill(layer), _paged(layer), _key_cache(layer, dtype))
        case SparseAttention():
            return _attention(layer, dtype)


def _linear(layer: Linear, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    k, rounds = layer.weight.k, layer.weight.storage.power_of_two
    for n in dict.fromkeys((layer.weight.n, *layer.parts)):
        forms = _stored_forms(layer.weight._replace(n=n), device)
        for weight, bias in itertools.product(forms, [None] + [_empty(n, dtype=dtype)] * layer.bias):
            for rows in _FEW_ROWS:
                yield partial(anygemm.linear, _empty(rows, k, dtype=dtype), weight, bias)
            for rows in _FEW_ROWS if _is_widened(weight) else _ROWS:
                yield partial(anygemm.linear, _tokens(rows, k), weight, bias, out_dtype=dtype)
    for rows in _FEW_ROWS:
        x = _empty(rows, k, dtype=dtype)
        yield partial(anygemm.quantize, x, power_of_two=rounds)
        yield partial(per_token_cast_to_fp8, x, rounds)
        if layer.activation:
            yield partial(anygemm.activate, _empty(rows, layer.weight.n, dtype=dtype), activation=layer.activation)


def _batched_linear(layer: BatchedLinear, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    batches, (n, k, _) = layer.batches, layer.weight
    for weight, rows in itertools.product(_stored_forms(layer.weight, device, batches), _ROWS):
        x = Quantized(*(part.transpose(0, 1) for part in _tokens(batches, rows, k)))
        out = _empty(rows, batches, n, dtype=dtype)
        yield partial(fp8_einsum, "bhr,hdr->bhd", x, weight, out, recipe=None)


def _moe(layer: Experts, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    forms = [_stored_forms(weight, device, layer.local) for weight in (layer.w13, layer.w2)]
    for w13, w2 in zip(*forms, strict=False):  # A split can leave only one of them a block that engines pack.
        for tokens, expert_map in itertools.product(_TOKENS, _expert_maps(layer, (torch.int32,))):
            x, ids = _empty(tokens, layer.w13.k, dtype=dtype), _empty(tokens, layer.top_k, dtype=torch.int32)
            yield partial(anygemm.moe, x, w13, w2, ids, _empty(*ids.shape), expert_map, activation=layer.activation)
    # Only the small kernels read these.
    choices = _FEW_ROWS, INDEX_DTYPES, _expert_maps(layer, INDEX_DTYPES), (torch.float32, dtype)
    for tokens, id_dtype, expert_map, weight_dtype in itertools.product(*choices):
        routing = _empty(tokens, layer.top_k, dtype=id_dtype), _empty(tokens, layer.top_k, dtype=weight_dtype)
        out = _empty(tokens, layer.w13.k, dtype=dtype)
        for given in (_empty(*out.shape, dtype=dtype), _tokens(*out.shape)):
            yield partial(anygemm.moe, given, w13, w2, *routing, expert_map, activation=layer.activation, out=out)
            yield partial(anygemm.permute, given, routing[0], layer.local, expert_map=expert_map)


def _grouped(layer: Experts, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    experts = layer.local
    for part in (layer.w13, layer.w2):
        for weight in _stored_forms(part, device, experts):
            for mean in _FEW_ROWS if _is_widened(weight) else _EXPERT_ROWS:
                product = partial(anygemm.grouped_linear, expected_rows=mean, out_dtype=dtype)
                for shape, layout in _layouts(experts, align(int(mean) + 1, 128)):
                    yield partial(product, _tokens(*shape, part.k), weight, **layout)
            for rows in () if _is_widened(weight) else telling_buffer_rows(experts, 128):
                unhinted = partial(anygemm.grouped_linear, _tokens(rows, part.k), weight, out_dtype=dtype)
                yield partial(unhinted, row_experts=_empty(rows, dtype=torch.int32))
                yield partial(unhinted, ends=_empty(experts, dtype=torch.int32))


def _steps(layer: Experts, dtype: torch.dtype) -> Iterator[Call]:
    for rounds in {False, layer.w13.storage.power_of_two}:
        for shape, layout in _layouts(layer.local, 128):
            gate_up = _empty(*shape, layer.w13.n, dtype=dtype)
            yield partial(anygemm.activate, gate_up, activation=layer.activation, power_of_two=rounds, **layout)
    for tokens in _FEW_ROWS:
        y, slot_rows = _empty(128, layer.w2.n, dtype=dtype), _empty(tokens, layer.top_k, dtype=torch.int32)
        yield partial(anygemm.unpermute, y, slot_rows, _empty(*slot_rows.shape))


def _prenorm(layer: Prenorm) -> Iterator[Call]:
    for rows, splits in itertools.product(_TOKENS, (None, 1, 2, 16, 128)):
        leading = (splits, rows) if splits else (rows,)
        a, b = _empty(rows, layer.k, dtype=torch.bfloat16), _empty(layer.n, layer.k)
        yield partial(tf32_hc_prenorm_gemm, a, b, _empty(*leading, layer.n), _empty(*leading), splits)


def _prefill(layer: Indexer) -> Iterator[Call]:
    for rows, context in itertools.product((_TYPICAL_ROWS, 1, 16, 64), _CONTEXTS):
        q, bounds = _empty(rows, layer.heads, layer.head_size, dtype=FP8), _empty(rows, dtype=torch.int32)
        keys = _empty(context, layer.head_size, dtype=FP8), _empty(context)
        tensors = q, keys, _empty(rows, layer.heads), bounds, bounds
        for max_length, fill in itertools.product((None, context), (False, True)):
            yield partial(anygemm.indexer_logits, *tensors, max_length=max_length, fill=fill)
        yield partial(anygemm.indexer_topk, *tensors, layer.top_k)


def _paged(layer: Indexer) -> Iterator[Call]:
    for page_size, queries, requests, context in itertools.product(_PAGE_SIZES, _QUERIES, (1, 64, 1024), _CONTEXTS):
        q, weights = (
            _empty(requests, queries, layer.heads, layer.head_size, dtype=FP8),
            _empty(requests * queries, layer.heads),
        )
        lengths, table = (_empty(requests, width, dtype=torch.int32) for width in (queries, context // page_size))
        tensors = q, _cache(layer, page_size), weights, lengths, table
        for option in (False, True):
            yield partial(anygemm.paged_indexer_logits, *tensors, fill=option)
            yield partial(anygemm.paged_indexer_topk, *tensors, layer.top_k, as_slots=option)


def _key_cache(layer: Indexer, dtype: torch.dtype) -> Iterator[Call]:
    cache, table = _cache(layer, _PAGE_SIZES[0]), _empty(2, 64, dtype=torch.int32)
    for slot_dtype, rounds in itertools.product(INDEX_DTYPES, (False, True)):
        keys, slots = _empty(2, layer.head_size, dtype=dtype), _empty(2, dtype=slot_dtype)
        yield partial(anygemm.store_keys, keys, cache, slots, power_of_two=rounds)
    yield partial(anygemm.gather_keys, cache, table, _empty(3, dtype=torch.int32), total=_TYPICAL_ROWS)


def _attention(layer: SparseAttention, dtype: torch.dtype) -> Iterator[Call]:
    latent = _empty(_CONTEXTS[0], layer.width, dtype=dtype)
    for tokens in _TOKENS:
        q, indices = (
            _empty(tokens, layer.heads, layer.width, dtype=dtype),
            _empty(tokens, layer.top_k, dtype=torch.int32),
        )
        yield partial(anygemm.sparse_attention, q, latent, indices, 1.0, value_size=layer.value_size)


def _stored_forms(weight: Weight, device: Device, *leading: int) -> list[Quantized]:
    """With the scales of the checkpoint, and with those that engines make of them."""
    n, k, (_, block, power_of_two, is_fp4) = weight
    assert block is not None
    data, counts = _empty(*leading, n, k, dtype=FP8), (ceil_div(n, block[0]), ceil_div(k, block[1]))
    scales = [_empty(*leading, *counts)]
    words = _empty(*leading, n, ceil_div(counts[1], SCALES_PER_WORD), dtype=PACKED_UE8M0)
    if is_fp4:  # The checkpoint's form comes first, as the typical one.
        data = _empty(*leading, n, k // 2, dtype=FP4)
        has_words = block[1] == MX_BLOCK and words.shape[-1] > 1  # A single one is refused.
        forms = [_empty(*leading, *counts, dtype=UE8M0), *scales, *[words] * has_words]
        return [Quantized(data, form) for form in forms]
    if power_of_two:
        scales.append(_empty(*leading, *counts, dtype=UE8M0))
    if device.capability >= 100 and block[1] == 128:
        scales.append(with_default_block(words))
    return [Quantized(data, form) for form in scales]


def _is_widened(weight: Quantized) -> bool:
    """Whether the scales become FP32 first, so that only that step has a kernel of its own."""
    return weight.scales.dtype == UE8M0 and weight.data.dtype == FP8


def _layouts(experts: int, rows_each: int) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    """The leading axes of the tokens, and the argument that describes them."""
    rows = experts * rows_each
    yield (rows,), {"row_experts": _empty(rows, dtype=torch.int32)}
    yield (rows,), {"ends": _empty(experts, dtype=torch.int32)}
    yield (experts, rows_each), {"counts": _empty(experts, dtype=torch.int32)}


def _expert_maps(layer: Experts, dtypes: tuple[torch.dtype, ...]) -> list[torch.Tensor | None]:
    return [None, *(_empty(layer.total, dtype=dtype) for dtype in dtypes if layer.local < layer.total)]


def _cache(layer: Indexer, page_size: int) -> torch.Tensor:
    return _empty(1024, page_size, 1, layer.head_size + 4, dtype=torch.uint8)


def _tokens(*shape: int) -> Quantized:
    return Quantized(_empty(*shape, dtype=FP8), _empty(*shape[:-1], ceil_div(shape[-1], 128)))


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
