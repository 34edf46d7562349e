"""Sparse attention in PyTorch, a bounded number of tokens and keys at a time."""

import math

import torch

from anygemm.attention.backend import AttentionBackend
from anygemm.attention.problem import Problem
from anygemm.runtime.plan import Plan

_CHUNK_ELEMENTS = 1 << 24


class Reference(AttentionBackend):
    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        plan.compute("gather and attend in PyTorch", _attend, *problem)


def _attend(
    q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, scale: float
) -> None:
    """In FP64, which neither autocast nor a lowered matmul precision touches."""
    _, heads, width = q.shape
    chunk_keys = min(max(_CHUNK_ELEMENTS // (heads + width), 1), indices.shape[1])
    chunk_tokens = max(_CHUNK_ELEMENTS // (chunk_keys * (heads + width) + heads * width), 1)
    for first in range(0, len(q), chunk_tokens):
        tokens = slice(first, first + chunk_tokens)
        queries = q[tokens].double() * scale
        mean, log_sum = queries.new_zeros(out[tokens].shape), queries.new_full((*lse[tokens].shape, 1), -math.inf)
        for slots in indices[tokens].long().split(chunk_keys, dim=1):
            skipped = (slots < 0) | (slots >= len(latent))
            keys = latent[slots.masked_fill(skipped, 0)].double().masked_fill_(skipped[:, :, None], 0)
            scores = (queries @ keys.mT).masked_fill_(skipped[:, None, :], -math.inf)
            old_log_sum, log_sum = log_sum, torch.logaddexp(log_sum, scores.logsumexp(2, keepdim=True))
            shift = log_sum.masked_fill(log_sum.isneginf(), 0)
            mean = mean * (old_log_sum - shift).exp() + (scores - shift).exp() @ keys[:, :, : out.shape[2]]
        out[tokens], lse[tokens] = mean, log_sum.squeeze(2)
