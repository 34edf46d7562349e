"""One layer of DeepSeek-style sparse attention on random data, from storing keys to the output, against dense PyTorch.

Two requests share a paged cache. The end of each prompt is prefilled, and then each decodes one token.
"""

import itertools
import math
import sys
from typing import NamedTuple

import torch

import anygemm

INDEX_HEADS, INDEX_SIZE = 64, 128
HEADS, WIDTH, VALUE_SIZE = 16, 576, 512
SCALE = WIDTH**-0.5
PAGE_SIZE = 64
LEAST_SHARED, MOST_ERROR = 0.99, 0.01  # Logits that nearly tie can swap places, and BF16 rounds the output.


class Queries(NamedTuple):
    """What a model's projections give for the tokens that attend."""

    index_q: torch.Tensor  # [tokens, INDEX_HEADS, INDEX_SIZE] in FP8.
    weights: torch.Tensor  # [tokens, INDEX_HEADS], with the scales of index_q in them.
    q: torch.Tensor  # [tokens, HEADS, WIDTH]


class Layer:
    """The indexer's cache and the latent cache, which use the same slots."""

    def __init__(self, page_table: torch.Tensor, top_k: int) -> None:
        self.page_table, self.top_k = page_table, top_k
        self.key_cache = page_table.new_zeros(page_table.numel(), PAGE_SIZE, 1, INDEX_SIZE + 4, dtype=torch.uint8)
        self.latent_cache = page_table.new_zeros(page_table.numel() * PAGE_SIZE, WIDTH, dtype=torch.bfloat16)

    def store(self, keys: torch.Tensor, latent: torch.Tensor, slots: torch.Tensor) -> None:
        anygemm.store_keys(keys, self.key_cache, slots)
        self.latent_cache[slots] = latent

    def choose_in_prefill(self, queries: Queries, lengths: list[int], slots: torch.Tensor) -> torch.Tensor:
        """The queries are the last tokens of each request, as many for each. `slots` has those of all the tokens."""
        chunk = len(queries.q) // len(lengths)
        cu_lengths = slots.new_tensor([0, *itertools.accumulate(lengths)])
        keys = anygemm.gather_keys(self.key_cache, self.page_table, cu_lengths, total=sum(lengths))
        starts = cu_lengths[:-1].repeat_interleave(chunk)
        ends = (cu_lengths[1:, None] + torch.arange(1 - chunk, 1, device=slots.device)).flatten()
        rows = anygemm.indexer_topk(queries.index_q, keys, queries.weights, starts, ends, self.top_k, as_slots=True)
        return slots[rows].where(rows >= 0, -1)

    def choose_in_decode(self, queries: Queries, lengths: list[int]) -> torch.Tensor:
        tensors = queries.index_q[:, None], self.key_cache, queries.weights, self.page_table.new_tensor(lengths)
        return anygemm.paged_indexer_topk(*tensors, self.page_table, self.top_k, as_slots=True)

    def attend(self, queries: Queries, chosen: torch.Tensor) -> torch.Tensor:
        return anygemm.sparse_attention(queries.q, self.latent_cache, chosen, SCALE, value_size=VALUE_SIZE).out


class Request(NamedTuple):
    """Every token of a request, in order. The last is the one that decoding adds."""

    keys: torch.Tensor
    latent: torch.Tensor
    slots: torch.Tensor


def random_request(tokens: int, pages: torch.Tensor) -> Request:
    keys, latent = (torch.randn(tokens, size, device=pages.device).bfloat16() for size in (INDEX_SIZE, WIDTH))
    position = torch.arange(tokens, device=pages.device)
    return Request(keys, latent, pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)


def random_queries(tokens: int, device: torch.device) -> Queries:
    index_q, scales = anygemm.quantize(torch.randn(tokens * INDEX_HEADS, INDEX_SIZE, device=device))
    weights = (torch.randn_like(scales) * scales).view(tokens, INDEX_HEADS) * (INDEX_HEADS * INDEX_SIZE) ** -0.5
    q = torch.randn(tokens, HEADS, WIDTH, device=device).bfloat16()
    return Queries(index_q.view(tokens, INDEX_HEADS, INDEX_SIZE), weights, q)


def dense_choice(queries: Queries, keys: torch.Tensor, top_k: int) -> torch.Tensor:
    """A mask [queries, keys] for the last tokens of one request. The keys are rounded as the cache rounds them."""
    scales = keys.float().abs().amax(1, keepdim=True) / 448
    rounded = (keys * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales
    logits = torch.einsum("th,thk->tk", queries.weights, (queries.index_q.float() @ rounded.T).relu())
    causal = torch.ones_like(logits, dtype=torch.bool).tril(len(keys) - len(logits))
    best = logits.where(causal, -math.inf).topk(min(top_k, len(keys))).indices
    return torch.zeros_like(causal).scatter(1, best, True) & causal


def dense_attention(q: torch.Tensor, latent: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    scores = (q.float() @ latent.float().T * SCALE).where(mask[:, None, :], -math.inf)
    return scores.softmax(2) @ latent[:, :VALUE_SIZE].float()


def agrees(phase: str, layer: Layer, requests: list[Request], queries: Queries, chosen: torch.Tensor) -> bool:
    """Attention is compared on the keys that anygemm chose, so that a swapped key counts once."""
    shared, errors = [], []
    by_request = (tensor.chunk(len(requests)) for tensor in (*queries, chosen, layer.attend(queries, chosen)))
    for request, *parts, slots, out in zip(requests, *by_request, strict=True):
        own = Queries(*parts)
        mask = torch.stack([torch.isin(request.slots, row) for row in slots.long()])
        expected = dense_choice(own, request.keys, layer.top_k)
        shared.append((mask & expected).sum() / max(expected.sum(), (slots >= 0).sum()))
        exact = dense_attention(own.q, request.latent, mask)
        errors.append((out - exact).norm() / exact.norm())
    least, worst = torch.stack(shared).min().item(), torch.stack(errors).max().item()
    print(f"{phase}: {least:.2%} of the chosen keys match dense PyTorch; attention differs by {worst:.2%}")
    return least >= LEAST_SHARED and worst <= MOST_ERROR


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    prompts, chunk, top_k = ([8000, 1500], 256, 2048) if device.type == "cuda" else ([500, 100], 16, 128)
    print(
        f"prompts of {' and '.join(map(str, prompts))} tokens on {device}; each query attends to {top_k} keys at most"
    )
    pages = max(prompts) // PAGE_SIZE + 1
    layer = Layer(torch.randperm(len(prompts) * pages, device=device).view(-1, pages), top_k)
    requests = [random_request(prompt + 1, own) for prompt, own in zip(prompts, layer.page_table, strict=True)]

    prefilled = [Request(*(part[:-1] for part in request)) for request in requests]
    keys, latent, slots = (torch.cat(parts) for parts in zip(*prefilled, strict=True))
    layer.store(keys, latent, slots)
    queries = random_queries(len(prompts) * chunk, device)
    prefill_agrees = agrees("prefill", layer, prefilled, queries, layer.choose_in_prefill(queries, prompts, slots))

    layer.store(*(torch.stack([part[-1] for part in parts]) for parts in zip(*requests, strict=True)))
    queries = random_queries(len(prompts), device)
    chosen = layer.choose_in_decode(queries, [prompt + 1 for prompt in prompts])
    if not (agrees("decode", layer, requests, queries, chosen) and prefill_agrees):
        sys.exit("anygemm and dense PyTorch disagree")


if __name__ == "__main__":
    main()
