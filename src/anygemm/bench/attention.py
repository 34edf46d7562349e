"""Sparse MLA attention as a benchmark case, against PyTorch, FlashAttention 3 and FlashMLA."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

import anygemm
from anygemm.bench import vllm_peers
from anygemm.bench.accuracy import sample, worst_of
from anygemm.bench.case import LayerCase, Work
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import PAGE_SIZE, random_bf16
from anygemm.bench.timing import MAX_SETS, MIN_CALLS, ROTATED_BYTES, Binding, Operands
from anygemm.core.integers import ceil_div

WIDTH, VALUE_SIZE, RECORD_BYTES = 576, 512, 656
SCALE = WIDTH**-0.5
_CHECKED_TOKENS = 16
_DRIFT_TOKENS = 256  # Correlated choices are independent again after twice as many tokens.
_OWN_SHARE = 0.25  # A token's own part of its ranks. Neighbours then share about 77% of 2048 keys in 16384.


@dataclass(frozen=True)
class SparseAttention(LayerCase):
    """The tokens all choose from the same slots, as in prefill."""

    peers: ClassVar[tuple[str, ...]] = ("bf16", "fp32", "fa3", "flashmla")

    tokens: int
    heads: int
    k: int = 2048
    slots: int = 65536

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, {self.heads} heads, {self.k} of {self.slots}"

    @property
    def latent_bytes(self) -> int:
        """Those of the slots that some token chooses."""
        return 2 * WIDTH * round(self.slots * (1 - (1 - self.k / self.slots) ** self.tokens))

    @property
    def work(self) -> Work:
        head_values = self.tokens * self.heads * (WIDTH + VALUE_SIZE)
        least_bytes = 2 * head_values + self.latent_bytes + 4 * self.tokens * self.k
        return Work(2 * head_values * self.k, least_bytes, is_bf16=True)

    def latent(self, generator: torch.Generator) -> torch.Tensor:
        return random_bf16((self.slots, WIDTH), generator)

    def indices(self, generator: torch.Generator) -> torch.Tensor:
        return torch.rand(self.tokens, self.slots, generator=generator, device=generator.device).topk(self.k).indices

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        """Equal copies of q, latent and indices. Few tokens read little of each, so they need more to find L2 cold."""
        generator = torch.Generator(device).manual_seed(0)
        q = random_bf16((self.tokens, self.heads, WIDTH), generator)
        first = [q, self.latent(generator), self.indices(generator).int()]
        if not q.is_cuda:
            return [first]
        count = min(ceil_div(ROTATED_BYTES, self.work.least_bytes), MAX_SETS)
        return [first, *([tensor.clone() for tensor in first] for _ in range(count - 1))] * ceil_div(MIN_CALLS, count)

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.kind in _CALLS:
            return Binding(_CALLS[library.kind], sets)
        return (vllm_peers.flash_attention if library.kind == "fa3" else vllm_peers.flashmla)(sets, SCALE, VALUE_SIZE)

    def worst_error(self, operands: Operands, results: Operands) -> float:
        return ExpectedAttention(*operands).worst_error(results)


@dataclass(frozen=True)
class PrefillAttention(SparseAttention):
    """A prompt too long for PyTorch to gather. In real models, neighbouring tokens choose largely the same keys."""

    peers = ("fa3", "flashmla")

    is_correlated: bool = False

    @property
    def label(self) -> str:
        return f"{super().label}, {'correlated' if self.is_correlated else 'uniform'}"

    def indices(self, generator: torch.Generator) -> torch.Tensor:
        """Correlated ones rank the keys by a vector that drifts slowly, and rise, as `select_topk` gives them."""
        if not self.is_correlated:
            return super().indices(generator)
        anchors = random_bf16((self.tokens // _DRIFT_TOKENS + 2, self.slots), generator).float()
        token = torch.arange(self.tokens, device=generator.device)
        span, angle = token // _DRIFT_TOKENS, (token % _DRIFT_TOKENS * (math.pi / 2 / _DRIFT_TOKENS))[:, None]
        ranks = anchors[span] * angle.cos() + anchors[span + 1] * angle.sin()
        return ranks.add_(random_bf16(ranks.shape, generator), alpha=_OWN_SHARE).topk(self.k).indices.sort().values


@dataclass(frozen=True)
class DecodeAttention(SparseAttention):
    """Each token is a request with `slots` keys of its own, in BF16 or in DeepSeek-V3.2's FP8 records."""

    peers = ("fa3", "flashmla")

    is_fp8: bool = False

    def admits(self, library: Library) -> bool:
        return super().admits(library) and not (self.is_fp8 and library.kind == "fa3")

    @property
    def latent_bytes(self) -> int:
        return self.tokens * self.k * (RECORD_BYTES if self.is_fp8 else 2 * WIDTH)

    def latent(self, generator: torch.Generator) -> torch.Tensor:
        rows = random_bf16((self.tokens * self.slots, WIDTH), generator)
        if not self.is_fp8:
            return rows
        records = rows.new_zeros(ceil_div(len(rows), PAGE_SIZE), PAGE_SIZE, RECORD_BYTES, dtype=torch.uint8)
        # With powers of two as scales, every library decodes the same keys.
        anygemm.store_latent(rows, records, torch.arange(len(rows), device=rows.device), power_of_two=True)
        return records

    def indices(self, generator: torch.Generator) -> torch.Tensor:
        return super().indices(generator) + self.slots * torch.arange(self.tokens, device=generator.device)[:, None]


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
        keys = _rows(latent, indices[self.tokens]).double()
        scores = q[self.tokens].double() @ keys.mT * SCALE
        weights, values = scores.softmax(2), keys[:, :, :VALUE_SIZE]
        self.out, self.lse = weights @ values, scores.logsumexp(2)
        self.allowed = self.out.abs() / 128 + 0.012 * (weights.square() @ values.square()).sqrt()

    def worst_error(self, results: Sequence[torch.Tensor]) -> float:
        if any(result.isnan().any() for result in results):
            return math.inf
        lse_errors = ((lse[self.tokens] - self.lse).abs() / 1e-3 for lse in results[1:])
        return worst_of([(results[0][self.tokens] - self.out).abs() / self.allowed, *lse_errors])


def _rows(latent: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    if latent.is_floating_point():
        return latent[slots]
    with anygemm.override(backend="reference"):  # So that no kernel is checked against itself.
        return anygemm.gather_latent(latent, slots.flatten()).view(*slots.shape, -1)
