"""Sparse attention in PyTorch, a bounded number of tokens and keys at a time."""

import math

import torch

_CHUNK_ELEMENTS = 1 << 24


def attend(
    q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, scale: float
) -> None:
    """In FP64, which neither autocast nor a lowered matmul precision touches."""
    _, heads, width = q.shape
    run = min(max(_CHUNK_ELEMENTS // (heads + width), 1), indices.shape[1])
    step = max(_CHUNK_ELEMENTS // (run * (heads + width) + heads * width), 1)
    for first in range(0, len(q), step):
        tokens = slice(first, first + step)
        queries = q[tokens].double() * scale
        mean, log_sum = queries.new_zeros(out[tokens].shape), queries.new_full((*lse[tokens].shape, 1), -math.inf)
        for slots in indices[tokens].long().split(run, dim=1):
            skipped = (slots < 0) | (slots >= len(latent))
            keys = latent[slots.masked_fill(skipped, 0)].double().masked_fill_(skipped[:, :, None], 0)
            scores = (queries @ keys.mT).masked_fill_(skipped[:, None, :], -math.inf)
            earlier, log_sum = log_sum, torch.logaddexp(log_sum, scores.logsumexp(2, keepdim=True))
            shift = log_sum.masked_fill(log_sum.isneginf(), 0)
            mean = mean * (earlier - shift).exp() + (scores - shift).exp() @ keys[:, :, : out.shape[2]]
        out[tokens], lse[tokens] = mean, log_sum.squeeze(2)
