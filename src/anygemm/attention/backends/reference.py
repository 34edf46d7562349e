"""Sparse attention in PyTorch, a bounded number of tokens and keys at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.caches import Cache
from anygemm.attention.problem import Problem
from anygemm.core.dtypes import FP8, UE8M0
from anygemm.core.views import View
from anygemm.runtime.plan import Plan

_CHUNK_ELEMENTS = 1 << 24
_LIST_ARGUMENTS = 6  # A step's arguments cannot nest, so each list is passed as this many.


class Reference(AttentionBackend):
    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        q, lists, sinks, out, lse, scale, _ = problem
        flat: list[object] = []
        for cache, indices, lengths in lists:
            flat += (indices, lengths, *field_views(cache, q.dtype), cache.scale_block)
        plan.compute("gather and attend in PyTorch", _attend, q, sinks, out, lse, scale, *flat)


def field_views(cache: Cache, dtype: torch.dtype) -> tuple[View | None, View | None, View]:
    """The codes, the scales and the tail. One-byte floats are viewed as bytes, which PyTorch can index."""
    if not cache.is_quantized:
        return None, None, cache.view(cache.tail, dtype)
    scales = cache.view(cache.scales, torch.uint8 if cache.scale_dtype == UE8M0 else torch.float32)
    return cache.view(cache.codes, torch.uint8), scales, cache.view(cache.tail, dtype)


def read_slots(
    slots: torch.Tensor, codes: torch.Tensor | None, scales: torch.Tensor | None, tail: torch.Tensor, scale_block: int
) -> torch.Tensor:
    """The rows of `slots` in the tail's dtype, and zeros for what is no slot."""
    pages, page_size, _ = tail.shape
    skipped = (slots < 0) | (slots >= pages * page_size)
    slots = slots.masked_fill(skipped, 0)
    index = slots // page_size, slots % page_size
    rows = tail[index]
    if codes is not None and scales is not None:
        blocks, factors = codes[index].view(FP8).float().unflatten(-1, (-1, scale_block)), scales[index]
        factors = factors.view(UE8M0).float() if factors.dtype == torch.uint8 else factors
        values = (blocks * factors[..., : blocks.shape[-2], None]).flatten(-2).to(tail.dtype)
        rows = torch.cat([values, rows], -1)
    return rows.masked_fill_(skipped[..., None], 0)


def _attend(
    q: torch.Tensor, sinks: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor, scale: float, *flat: Any
) -> None:
    """In FP64, which neither autocast nor a lowered matmul precision touches."""
    _, heads, width = q.shape
    lists = [flat[first : first + _LIST_ARGUMENTS] for first in range(0, len(flat), _LIST_ARGUMENTS)]
    chunk_keys = min(max(_CHUNK_ELEMENTS // (heads + width), 1), max(indices.shape[1] for indices, *_ in lists))
    chunk_tokens = max(_CHUNK_ELEMENTS // (chunk_keys * (heads + width) + heads * width), 1)
    for first in range(0, len(q), chunk_tokens):
        tokens = slice(first, first + chunk_tokens)
        queries = q[tokens].double() * scale
        mean, log_sum = queries.new_zeros(out[tokens].shape), queries.new_full((*lse[tokens].shape, 1), -math.inf)
        for keys, skipped in _key_chunks(lists, tokens, chunk_keys):
            scores = (queries @ keys.mT).masked_fill_(skipped[:, None, :], -math.inf)
            old_log_sum, log_sum = log_sum, torch.logaddexp(log_sum, scores.logsumexp(2, keepdim=True))
            shift = log_sum.masked_fill(log_sum.isneginf(), 0)
            mean = mean * (old_log_sum - shift).exp() + (scores - shift).exp() @ keys[:, :, : out.shape[2]]
        if sinks is not None:
            mean = mean * (shift - sinks[:, None]).sigmoid()
        out[tokens], lse[tokens] = mean, log_sum.squeeze(2)


def _key_chunks(lists: list[Any], tokens: slice, chunk_keys: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The keys of `tokens` from every list, and which of them are skipped."""
    for indices, lengths, codes, scales, tail, scale_block in lists:
        for first in range(0, indices.shape[1], chunk_keys):
            slots = indices[tokens, first : first + chunk_keys].long()
            if lengths is not None:
                position = torch.arange(first, first + slots.shape[1], device=slots.device)
                slots = slots.masked_fill(position >= lengths[tokens, None], -1)
            keys = read_slots(slots, codes, scales, tail, scale_block).double()
            yield keys, (slots < 0) | (slots >= tail.shape[0] * tail.shape[1])
