"""The calls that sparse attention and its indexer make while serving, on meta tensors and for any number of tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from anygemm.attention.functions import sparse_attention
from anygemm.core.dtypes import FP8
from anygemm.core.integers import align, ceil_div
from anygemm.engines.vllm.sparse import LATENT_SIZE, ROPE_SIZE
from anygemm.indexer.keys import SCALE_BYTES
from anygemm.indexer.selection.functions import LOGITS_BYTES, indexer_topk, paged_indexer_topk
from anygemm.models.sample_calls import empty, integers

_PAGE_SIZE, _PAGES = 64, 64  # No kernel depends on the second.
_RECORD_BYTES, _V4_RECORD_BYTES = 656, 584
_V4_PAGE_TOKENS, _V4_PAGE_ALIGNMENT = 256, 576  # Of its compressed keys, and in bytes.
NATIVE_QUERIES = (1, 2, 4)  # With any other number for each request, vLLM gives the indexer one at a time.


@dataclass(frozen=True)
class Attention:
    max_tokens: int
    heads: tuple[int, ...]  # The rank's, and all of them where ranks may split a prompt by tokens instead.
    top_k: int
    dtype: torch.dtype
    has_fp8_cache: bool

    def run(self, tokens: int) -> None:
        width = LATENT_SIZE + ROPE_SIZE
        slot, dtype = (_RECORD_BYTES, torch.uint8) if self.has_fp8_cache else (width, self.dtype)
        cache = empty(_PAGES, _PAGE_SIZE, slot, dtype=dtype)
        for heads in self.heads:
            sparse_attention(empty(tokens, heads, width, dtype=self.dtype), cache, integers(tokens, self.top_k), 1.0)


@dataclass(frozen=True)
class WindowAttention:
    max_tokens: int
    heads: int
    window: int
    top_k: int  # 0 in a layer with only the window.
    has_prefill: bool = False
    compression: int = 4  # Tokens for each of the top_k keys.

    def run(self, tokens: int) -> None:
        cache, compressed = _v4_cache(_PAGE_SIZE), _v4_cache(_V4_PAGE_TOKENS // self.compression)
        lengths = integers(tokens)
        extra = {"extra_latent": compressed, "extra_indices": integers(tokens, self.top_k), "extra_lengths": lengths}
        q, indices = empty(tokens, self.heads, LATENT_SIZE, dtype=torch.bfloat16), integers(tokens, self.window)
        options: dict[str, Any] = extra if self.top_k else {}
        sparse_attention(q, cache, indices, 1.0, lengths=lengths, sinks=empty(self.heads), **options)
        if self.has_prefill:
            keys = empty(_PAGES * _PAGE_SIZE, 1, LATENT_SIZE, dtype=torch.bfloat16)
            indices = integers(tokens, self.window + self.top_k)
            sparse_attention(q, keys, indices, 1.0, lengths=lengths, sinks=empty(self.heads))


@dataclass(frozen=True)
class Indexer:
    """Whether it gives slots or positions is known only once every layer is built, so this does both."""

    max_tokens: int
    max_requests: int
    max_queries: int  # For each request in decode: its token and the speculated ones.
    max_length: int
    heads: int
    head_size: int
    top_k: int

    def run(self, tokens: int) -> None:
        for as_slots in (False, True):
            for length in {min(self.top_k, self.max_length), self.max_length}:
                self._prefill(min(tokens, ceil_div(LOGITS_BYTES, 4 * length)), length, as_slots)
            for queries in (each for each in NATIVE_QUERIES if each <= self.max_queries):
                requests = min(ceil_div(tokens, queries), self.max_requests * self.max_queries)
                self._decode(requests, queries, as_slots)

    def _prefill(self, tokens: int, length: int, as_slots: bool) -> None:
        q = empty(tokens, self.heads, self.head_size, dtype=FP8)
        keys = empty(length, self.head_size, dtype=FP8), empty(length)
        rows = empty(tokens, self.heads), integers(tokens), integers(tokens)
        indexer_topk(q, keys, *rows, self.top_k, page_table=self._table(tokens) if as_slots else None)

    def _decode(self, requests: int, queries: int, as_slots: bool) -> None:
        q = empty(requests, queries, self.heads, self.head_size, dtype=FP8)
        cache = empty(_PAGES, _PAGE_SIZE, self.head_size + SCALE_BYTES, dtype=torch.uint8)
        rows = empty(requests * queries, self.heads), integers(requests, queries), self._table(requests)
        paged_indexer_topk(q, cache, *rows, self.top_k, max_length=self.max_length, as_slots=as_slots)

    def _table(self, rows: int) -> torch.Tensor:
        return integers(rows, ceil_div(self.max_length, _PAGE_SIZE))


def _v4_cache(page_size: int) -> torch.Tensor:
    used = page_size * _V4_RECORD_BYTES
    return empty(_PAGES, align(used, _V4_PAGE_ALIGNMENT), dtype=torch.uint8)[:, :used].view(_PAGES, page_size, -1)
