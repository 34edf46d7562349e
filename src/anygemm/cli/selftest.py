"""A quick test of each operation on one device, against plain PyTorch on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct, same_bits
from anygemm.bench.attention import ExpectedAttention, SparseAttention, attend
from anygemm.bench.case import SoloCase
from anygemm.bench.grouped import Grouped
from anygemm.bench.indexer import Indexer, Paged, Prefill
from anygemm.bench.key_cache import GatherKeys, StoreKeys
from anygemm.bench.libraries import Library
from anygemm.bench.moe import Moe

_M, _N, _K = 520, 328, 640  # Partial tiles both ways, and several scale blocks.
_SMALL_M = 3
_GROUPED = Grouped("ends", 3, 130, _N, _K)
_LAYER = Moe(40, 6, 4, 2, 384, 256)
_CONTEXT, _TOP_K = 700, 64
_CPU = torch.device("cpu")


class Check(NamedTuple):
    name: str
    operation: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_right: Callable[[Any], bool]


def checks(device: torch.device) -> list[Check]:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, _K, generator=generator).bfloat16() for rows in (_M, _N))
    with anygemm.override(backend="reference"):
        many, few, b = anygemm.quantize(x), anygemm.quantize(x[:_SMALL_M]), anygemm.quantize(weight, (128, 128))
    values = many.data.float() * many.scales.repeat_interleave(128, dim=1)
    moved = functools.partial(_moved, device=device)

    # Quantising these tokens changes nothing, so a weight-only kernel has the same result as any other.
    exact = anygemm.Quantized(many.data, torch.full_like(many.scales, 1 / 256))

    def product(name: str, a: anygemm.Quantized, given: Any) -> Check:
        expected = ExpectedProduct(a, b)
        return Check(name, anygemm.linear, (given, moved(b)), lambda y: expected.worst_error([y.cpu()]) <= 1)

    return [
        Check("quantize", anygemm.quantize, (x.to(device),), lambda pair: same_bits([t.cpu() for t in pair], many)),
        Check("dequantize", anygemm.dequantize, (moved(many),), lambda y: torch.equal(y.cpu(), values)),
        *(product(f"linear, {len(a.data)} rows", a, moved(a)) for a in (few, many)),
        product("linear, BF16 rows", exact, (exact.data.bfloat16() / 256).to(device)),
        _grouped(device),
        _layer(device),
        _cache("store_keys", StoreKeys(3, _CONTEXT), device),
        _cache("gather_keys", GatherKeys(3, _CONTEXT), device),
        _topk("indexer_topk", Prefill(9, _CONTEXT, 64, top_k=_TOP_K), device),
        _topk("paged_indexer_topk", Paged(3, 2, _CONTEXT, top_k=_TOP_K), device),
        _attention(device),
    ]


def _grouped(device: torch.device) -> Check:
    operands = _GROUPED.operands(_CPU)
    *pairs, ends = _moved(operands, device)
    operation, expected = functools.partial(anygemm.grouped_linear, ends=ends), _GROUPED.expected(operands)
    return Check("grouped_linear", operation, (pairs[:2], pairs[2:]), lambda y: expected.worst_error([y.cpu()]) <= 1)


def _layer(device: torch.device) -> Check:
    operands = _LAYER.operands(_CPU)
    return Check(
        "moe", _LAYER.bind(_moved(operands, device)), (), lambda y: _LAYER.worst_error(operands, [y.cpu()]) <= 1
    )


def _cache(name: str, case: SoloCase, device: torch.device) -> Check:
    operands = case.operands(_CPU)
    return Check(name, case.call, _moved(operands, device), lambda y: case.worst_error(operands, _moved(y, _CPU)) <= 1)


def _topk(name: str, case: Indexer, device: torch.device) -> Check:
    operands = case.operands(_CPU)
    function, (arguments,) = case.bind(Library("anygemm"), [_moved(operands, device)])
    return Check(name, function, tuple(arguments), lambda y: case.checker(operands)(_moved(y, _CPU)) <= 1)


def _attention(device: torch.device) -> Check:
    (operands,) = SparseAttention(3, 16, _TOP_K, _CONTEXT).input_sets(_CPU)
    error = ExpectedAttention(*operands).worst_error
    return Check("sparse_attention", attend, _moved(operands, device), lambda y: error(_moved(y, _CPU)) <= 1)


def _moved(tensors: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device).copy_(t) for t in tensors)
