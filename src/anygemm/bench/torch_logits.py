"""The indexer's logits in plain PyTorch, which is all that a GPU has where DeepGEMM does not run."""

import torch

from anygemm.bench.random_data import HEAD_SIZE, PAGE_SIZE
from anygemm.bench.timing import Operands
from anygemm.core.dtypes import FP8

_SCORES = 1 << 28  # Held at a time, for all heads.


def prefill(q: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, weights: torch.Tensor, *_: object) -> Operands:
    """Every query scores every key."""
    keys, rows = data.bfloat16(), max(_SCORES // (q.shape[1] * len(data)), 1)
    chunks = zip(q.bfloat16().split(rows), weights.split(rows), strict=True)
    return [torch.cat([_sum_heads(queries @ keys.T, factors) for queries, factors in chunks]) * scales]


def paged(q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor, _: object, pages: torch.Tensor) -> Operands:
    """Every query scores all pages of its request."""
    data, scales = cache.flatten(1)[pages].tensor_split([PAGE_SIZE * HEAD_SIZE], dim=2)
    keys = data.view(FP8).bfloat16().view(len(q), -1, HEAD_SIZE)
    scores = (q.bfloat16().flatten(1, 2) @ keys.mT).view(*weights.shape, -1)
    factors = scales.reshape(len(q), 1, -1).view(torch.float32)
    return [(_sum_heads(scores, weights).view(*q.shape[:2], -1) * factors).flatten(0, 1)]


def _sum_heads(scores: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (scores.float().relu_() * weights[..., None]).sum(1)
