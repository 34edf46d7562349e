"""The batches on which `anygemm warmup` plans a layer's calls, so as to meet every kernel that serving it needs.

A kernel is compiled for a tile and for dtypes, but not for a row count or a layout of scales, and DeepGEMM's names
share the native kernels. So each GEMM is planned at all the row counts that may change its tile, and the options
that change only the small kernels around it at a few. A new compile-time option of a kernel needs a case here.
"""

import itertools
from collections.abc import Iterator

import torch

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.dtypes import FP8, INDEX_DTYPES, NVFP4_WORDS, UE8M0
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, rising
from anygemm.models import calls
from anygemm.models.calls import Batch, Call, Routing
from anygemm.models.layers import (
    BatchedLinear,
    Experts,
    Indexer,
    Layer,
    Linear,
    Prenorm,
    SparseAttention,
    missing_from_moe,
)
from anygemm.models.layouts import EXPERT_ALIGNMENT, EXPERT_KINDS, hinted_expert_rows, unhinted_expert_rows
from anygemm.models.tensors import Tensors, stored_forms

_TYPICAL_ROWS = 4096
_FEW_ROWS = (_TYPICAL_ROWS, 1, 2, 17)
_FLOAT_ROWS = (*_FEW_ROWS, *range(3, 9))  # So few tokens are quantised inside the GEMM, by a kernel for their number.
_SLOTS = (384, 768, 1536)  # The sort changes its kernels at powers of two.
_ROWS = (*_FEW_ROWS, *range(16, 512, 16), *sorted({align(int(rows), 64) for rows in rising(512, 1 << 18, 24)}))
# The Ampere kernel chooses for each eight rows. The first of them, as Hopper may take the rest for its own kernel.
_WEIGHT_ONLY_ROWS = (*_FLOAT_ROWS, *range(9, 1024, 8), *_ROWS)
_TOKENS = (_TYPICAL_ROWS, *sorted({int(tokens) for tokens in rising(1, 1 << 15, 12)}))
_MEAN_EXPERT_ROWS = (128, 0, *rising(1 / 64, 1 << 15, 12))
_PRENORM_SPLITS = (None, 1, 2, 16, 128)
_PAGE_SIZES = (64, 32)
_QUERIES = range(1, 9)
_CONTEXTS = (1 << 17, 1024, 3 << 11, 3 << 12, 3 << 13)  # Top-k changes its kernels at powers of two.


def serving_calls(layer: Layer, dtype: torch.dtype, device: Device) -> Iterator[Call]:
    """Enough calls to reach each kernel. The first is a typical one. `dtype` is that of the activations."""
    tensors = Tensors(dtype)
    match layer:
        case Linear():
            yield from _linear(tensors, layer, device)
        case BatchedLinear():
            for weight, rows in itertools.product(stored_forms(layer.weight, device, layer.batches), _ROWS):
                yield calls.batched_gemm(tensors, weight, rows)
        case Experts():
            yield from () if missing_from_moe(layer) else _moe_in_one_call(tensors, layer, device)
            yield from _moe_by_steps(tensors, layer, device)
        case Prenorm():
            for rows, splits in itertools.product(_TOKENS, _PRENORM_SPLITS):
                yield calls.prenorm_gemm(tensors, layer, rows, splits)
        case Indexer():
            yield from _indexer(tensors, layer)
        case SparseAttention():
            for tokens in _TOKENS:
                yield calls.attention(tensors, layer, Batch(prompt_rows=tokens, context=_CONTEXTS[0]))


def _linear(tensors: Tensors, layer: Linear, device: Device) -> Iterator[Call]:
    for n in dict.fromkeys((layer.weight.n, *layer.parts)):
        forms = stored_forms(layer.weight._replace(n=n), device)
        for weight, bias in itertools.product(forms, (False, True) if layer.bias else (False,)):
            for rows in _WEIGHT_ONLY_ROWS if _may_keep_floats(weight, device) else _FLOAT_ROWS:
                yield calls.native_linear(tensors, weight, rows, bias, quantised=False)
            for rows in _FEW_ROWS if _has_widened_scales(weight) else _ROWS:
                yield calls.native_linear(tensors, weight, rows, bias, quantised=True)
    for rows in _FEW_ROWS:
        yield from calls.around_linear(tensors, layer, rows)


def _moe_in_one_call(tensors: Tensors, layer: Experts, device: Device) -> Iterator[Call]:
    # A split can leave only one of the weights with a block that engines pack, so the lists may differ in length.
    forms = list(zip(*(stored_forms(weight, device, layer.local) for weight in (layer.w13, layer.w2)), strict=False))
    for weights, tokens, expert_map in itertools.product(forms, _TOKENS, _expert_maps(layer, (torch.int32,))):
        yield calls.whole_moe(tensors, layer, weights, tokens, Routing(expert_map=expert_map), quantised=False)
    # The routing's dtypes change only the small kernels.
    routings = itertools.product(INDEX_DTYPES, (torch.float32, tensors.dtype), _expert_maps(layer, INDEX_DTYPES))
    counts = (*_FEW_ROWS, *(max(slots // layer.top_k, 1) for slots in _SLOTS))
    for routing, tokens, quantised in itertools.product(itertools.starmap(Routing, routings), counts, (False, True)):
        yield calls.whole_moe(tensors, layer, forms[-1], tokens, routing, quantised)
        yield calls.permute_tokens(tensors, layer, tokens, routing, quantised)


def _moe_by_steps(tensors: Tensors, layer: Experts, device: Device) -> Iterator[Call]:
    experts = layer.local
    for part, kind in itertools.product((layer.w13, layer.w2), EXPERT_KINDS):
        for weight in stored_forms(part, device, experts):
            is_widened = _has_widened_scales(weight)
            for mean in _FEW_ROWS if is_widened else _MEAN_EXPERT_ROWS:
                yield calls.native_grouped_linear(tensors, weight, hinted_expert_rows(kind, experts, mean))
            for rows in () if is_widened else unhinted_expert_rows(kind, experts):
                yield calls.native_grouped_linear(tensors, weight, rows)
    for power_of_two, kind in itertools.product({False, layer.w13.storage.power_of_two}, EXPERT_KINDS):
        if not missing_from_moe(layer):
            yield calls.activate_experts(tensors, layer, hinted_expert_rows(kind, experts, 1), power_of_two)
    for tokens in _FEW_ROWS:
        yield calls.unpermute_tokens(tensors, layer, tokens, EXPERT_ALIGNMENT)


def _indexer(tensors: Tensors, layer: Indexer) -> Iterator[Call]:
    for rows, context in itertools.product((_TYPICAL_ROWS, 1, 16, 64), _CONTEXTS):
        yield from calls.indexer_prefill(tensors, layer, Batch(prompt_rows=rows, context=context))
    for page_size, queries, requests, context in itertools.product(_PAGE_SIZES, _QUERIES, (1, 64, 1024), _CONTEXTS):
        yield from calls.indexer_decode(tensors, layer, Batch(requests, context=context, queries=queries), page_size)
    for slot_dtype in INDEX_DTYPES:
        yield from calls.indexer_cache(tensors, layer, Batch(2, context=_TYPICAL_ROWS), _PAGE_SIZES[0], slot_dtype)


def _may_keep_floats(weight: Quantized, device: Device) -> bool:
    """Whether float tokens may have a GEMM of their own at all row counts."""
    return device.capability < 90 or weight.scales.dtype == NVFP4_WORDS or bool(settings.current().weight_only)


def _has_widened_scales(weight: Quantized) -> bool:
    """Whether a call first converts the scales to FP32, and then runs the GEMM kernels of the FP32 form."""
    return weight.scales.dtype == UE8M0 and weight.data.dtype == FP8


def _expert_maps(layer: Experts, dtypes: tuple[torch.dtype, ...]) -> tuple[torch.dtype | None, ...]:
    return (None, *dtypes) if layer.local < layer.total else (None,)
