"""Sparse MLA attention as a benchmark case, against a gather and attention in PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

import anygemm
from anygemm.bench.accuracy import sample, worst_of
from anygemm.bench.case import Case, Trial, Work, allocating_trial, race_trials
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import random_bf16
from anygemm.bench.report import Result
from anygemm.bench.timing import MAX_SETS, MIN_CALLS, ROTATED_BYTES
from anygemm.core.integers import ceil_div

WIDTH, VALUE_SIZE = 576, 512
SCALE = WIDTH**-0.5
_CHECKED_TOKENS = 16


@dataclass(frozen=True)
class SparseAttention(Case):
    peers: ClassVar[tuple[str, ...]] = ("bf16", "fp32")

    tokens: int
    heads: int
    k: int = 2048
    slots: int = 65536

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, {self.heads} heads, {self.k} of {self.slots}"

    @property
    def work(self) -> Work:
        chosen_slots = round(self.slots * (1 - (1 - self.k / self.slots) ** self.tokens))
        head_values = self.tokens * self.heads * (WIDTH + VALUE_SIZE)
        return Work(2 * head_values * self.k, 2 * (head_values + chosen_slots * WIDTH) + 4 * self.tokens * self.k)

    def input_sets(self, device: torch.device) -> list[Sequence[torch.Tensor]]:
        """Equal copies of q, latent and indices. Few tokens read little of each, so they need more to find L2 cold."""
        generator = torch.Generator(device).manual_seed(0)
        q, latent = (random_bf16(shape, generator) for shape in ((self.tokens, self.heads, WIDTH), (self.slots, WIDTH)))
        ranks = torch.rand(self.tokens, self.slots, generator=generator, device=device)
        first = q, latent, ranks.topk(self.k).indices.int()
        count = min(max(ceil_div(ROTATED_BYTES, self.work.least_bytes), MIN_CALLS), MAX_SETS) if q.is_cuda else 1
        return [first, *([tensor.clone() for tensor in first] for _ in range(count - 1))]

    def call_once(self, library: Library, device: torch.device) -> None:
        if library.is_ours:
            q = torch.empty(self.tokens, self.heads, WIDTH, dtype=torch.bfloat16, device=device)
            attend(q, q.new_empty(self.slots, WIDTH), q.new_zeros(self.tokens, self.k, dtype=torch.int32))

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        sets = self.input_sets(device)
        expected = ExpectedAttention(*sets[0])

        def prepare(library: Library) -> Trial:
            return allocating_trial(_CALLS[library.kind], sets, expected.worst_error)

        return race_trials(libraries, prepare, device)


attend = functools.partial(anygemm.sparse_attention, scale=SCALE, value_size=VALUE_SIZE)


def attend_with_bf16_scores(q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    """The least that PyTorch can do: it rounds the scores, and gives no log-sum-exp."""
    keys, mask = _gather(latent, indices, q.dtype)
    return [torch.baddbmm(mask, q, keys.mT, alpha=SCALE).softmax(2) @ keys[:, :, :VALUE_SIZE]]


def attend_with_fp32_scores(q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor) -> list[torch.Tensor]:
    """The same results as ours, to the same accuracy. Both products are still on BF16 tensor cores."""
    keys, mask = _gather(latent, indices, torch.float32)
    if q.is_cuda:
        scores = torch.baddbmm(mask.expand(-1, q.shape[1], -1), q, keys.mT, out_dtype=torch.float32, alpha=SCALE)
    else:
        scores = torch.baddbmm(mask, q.float(), keys.mT.float(), alpha=SCALE)
    return [scores.softmax(2).to(q.dtype) @ keys[:, :, :VALUE_SIZE], scores.logsumexp(2)]


def _gather(latent: torch.Tensor, indices: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's keys, and what to add to their scores."""
    keys = latent.index_select(0, indices.clamp(min=0).flatten()).unflatten(0, indices.shape)
    return keys, torch.zeros_like(indices, dtype=dtype).masked_fill_(indices < 0, -math.inf)[:, None, :]


_CALLS: dict[str, Callable[..., Sequence[torch.Tensor]]] = {
    "anygemm": attend,
    "bf16": attend_with_bf16_scores,
    "fp32": attend_with_fp32_scores,
}


class ExpectedAttention:
    """A few tokens in FP64. An element is allowed its own rounding, and the noise of weights rounded to BF16."""

    def __init__(self, q: torch.Tensor, latent: torch.Tensor, indices: torch.Tensor) -> None:
        self.tokens = sample(len(q), _CHECKED_TOKENS)
        keys = latent[indices[self.tokens]].double()
        scores = q[self.tokens].double() @ keys.mT * SCALE
        weights, values = scores.softmax(2), keys[:, :, :VALUE_SIZE]
        self.out, self.lse = weights @ values, scores.logsumexp(2)
        self.allowed = self.out.abs() / 128 + 0.012 * (weights.square() @ values.square()).sqrt()

    def worst_error(self, results: Sequence[torch.Tensor]) -> float:
        if any(result.isnan().any() for result in results):
            return math.inf
        lse_errors = ((lse[self.tokens] - self.lse).abs() / 1e-3 for lse in results[1:])
        return worst_of([(results[0][self.tokens] - self.out).abs() / self.allowed, *lse_errors])


CASES: list[Case] = [SparseAttention(tokens, heads) for tokens in (8, 128, 2048) for heads in (16, 128)]
