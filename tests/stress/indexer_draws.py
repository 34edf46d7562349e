"""Random calls of the indexer, its cache and sparse attention, with garbage in bounds, lengths and page tables."""

import math

import torch

import anygemm
import indexing
from attention import test_attention
from indexer import test_cache, test_mx
from indexing import UNTOUCHED, Paged, Prefill, clamped, nan_cache, random_keys, random_queries, write_slots
from oracle import same_bits

_HEAD_SIZE, _PAGE_SIZE = 128, 64


def indexer_logits(draw):
    call, (max_length, fill) = _prefill(draw), draw.choice([(None, True), (draw.size(1500), False)])
    out = draw.output((len(call.q), max_length or len(call.keys[0])), torch.float32).fill_(UNTOUCHED)
    draw.run(anygemm.indexer_logits, *call, max_length=max_length, fill=fill, out=out)
    indexing.assert_prefill(out, call, -math.inf if fill else UNTOUCHED, max_length)


def mx_indexer_logits(draw):
    rows, count = draw.size(40), test_mx.KEYS
    q, keys = (test_mx.random_vectors(shape, _HEAD_SIZE, torch.int8, "cpu") for shape in ((rows, 64), (count,)))
    call = Prefill(q, keys, test_mx.random_weights(rows, 64, "cpu"), *_bounds(draw, rows, count))
    test_mx.assert_logits(draw.run(anygemm.indexer_logits, *call), *call[:3], indexing.prefill_ranges(call))


def paged_indexer_logits(draw):
    call, fill = _paged(draw, draw.choice((1, 2, 3))), draw.chance(0.5)
    max_length = draw.size(1500) if draw.chance(0.5) else call.page_table.shape[1] * _PAGE_SIZE
    out = draw.output((call.lengths.numel(), max_length), torch.float32).fill_(UNTOUCHED)
    draw.run(anygemm.paged_indexer_logits, *call, max_length=max_length, fill=fill, out=out)
    indexing.assert_paged(out, call, -math.inf if fill else UNTOUCHED, max_length)


def select_topk(draw):
    """From all logits equal to hardly any."""
    rows, columns, k = draw.size(12), draw.size(40000), draw.choice((draw.size(64), 2048))
    logits = draw.integers((rows, columns), 2 ** draw.randrange(24)).float() - 3
    logits[draw.integers(logits.shape, 100) < draw.choice((0, 10))] = draw.choice((math.nan, math.inf, -math.inf))
    starts, ends = _bounds(draw, rows, columns)
    ranges = [clamped(*bounds, columns) for bounds in zip(starts.tolist(), ends.tolist(), strict=True)]
    assert torch.equal(draw.run(anygemm.select_topk, logits, k, starts, ends), indexing.sorted_topk(logits, k, ranges))


def indexer_topk(draw):
    call, k, as_slots = _prefill(draw, rows=16), draw.size(64), draw.chance(0.5)
    indices = draw.run(anygemm.indexer_topk, *call, k, as_slots=as_slots)
    draw.run(indexing.assert_prefill_topk, indices, call, k, as_slots=as_slots)


def paged_indexer_topk(draw):
    call, k, as_slots = _paged(draw, 2, requests=4), draw.size(64), draw.chance(0.5)
    indices = draw.run(anygemm.paged_indexer_topk, *call, k, as_slots=as_slots)
    draw.run(indexing.assert_paged_topk, indices, call, k, as_slots=as_slots)


def store_keys(draw):
    pages = draw.size(12)
    slots = torch.tensor(draw.sample(range(pages * _PAGE_SIZE), draw.size(pages * _PAGE_SIZE)), dtype=torch.int64)
    slots, keys = draw.spoiled(slots, pages * _PAGE_SIZE), test_cache.random_values(len(slots), _HEAD_SIZE, "cpu")
    cache, expected = (nan_cache(pages, _PAGE_SIZE, _HEAD_SIZE, "cpu", gap=32) for _ in range(2))
    draw.run(anygemm.store_keys, keys, draw.writable(cache), slots)
    is_live = (slots >= 0) & (slots < pages * _PAGE_SIZE)
    write_slots(expected, slots[is_live], *test_cache.quantized(keys[is_live]))
    assert torch.equal(test_cache.memory_of(cache), test_cache.memory_of(expected))


def gather_keys(draw):
    call = _paged(draw, 1)
    lengths = [1, *indexing.paged_lengths(call)[1:]]
    bounds, total = test_cache.summed(lengths, call.lengths), sum(lengths)
    keys = draw.run(anygemm.gather_keys, call.cache, call.page_table, bounds, total=total)
    assert all(map(same_bits, keys, test_cache.packed(call, lengths)))
    draw.run(anygemm.gather_keys, call.cache, call.page_table, draw.spoiled(bounds, total), total=total)


def sparse_attention(draw):
    slots, k = 1 + draw.size(600), draw.size(512, 16)
    q, latent, indices = test_attention.operands(draw.size(6), 16, k, "cpu", slots, seed=draw.data_seed())
    indices = draw.spoiled(indices, slots)
    result = draw.run(anygemm.sparse_attention, q, latent, indices, test_attention.SCALE)
    test_attention.assert_attention(result, q, latent, indices)


def _bounds(draw, rows, count):
    """Mostly in order."""
    bounds = draw.integers((2, rows), count + 1).sort(0).values
    return draw.spoiled(bounds, count + 1).unbind()


def _prefill(draw, rows=64):
    rows, count = draw.size(rows), draw.size(1500)
    ranges = list(zip(*(side.tolist() for side in _bounds(draw, rows, count)), strict=True))
    return indexing.random_prefill(ranges, count, "cpu", seed=draw.data_seed())


def _paged(draw, queries, requests=10):
    """Every slot of the cache holds a key, as clamped garbage may lead to any of them."""
    requests, pages, columns = draw.size(requests), draw.size(30), draw.size(16)
    cache = nan_cache(pages, _PAGE_SIZE, _HEAD_SIZE, "cpu")
    write_slots(cache, torch.arange(pages * _PAGE_SIZE), *random_keys(pages * _PAGE_SIZE, _HEAD_SIZE, "cpu"))
    q, weights = random_queries((requests, queries, 64, _HEAD_SIZE), "cpu", draw.data_seed())
    lengths = draw.spoiled(draw.integers((requests, queries), columns * _PAGE_SIZE + 1), columns * _PAGE_SIZE + 1)
    return Paged(
        q, cache, weights.flatten(0, 1), lengths, draw.spoiled(draw.integers((requests, columns), pages), pages)
    )
