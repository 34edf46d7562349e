"""Storing and gathering the indexer's keys as cases, which the self-test of `anygemm doctor` runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import anygemm
from anygemm.bench.accuracy import same_bits
from anygemm.bench.case import SoloCase, Work
from anygemm.bench.indexer import KEY_BYTES, keys_of_pages
from anygemm.bench.random_data import HEAD_SIZE, PAGE_SIZE, random_bf16, random_pages, varied_counts


@dataclass(frozen=True)
class CacheCase(SoloCase):
    requests: int
    mean_context: int

    @property
    def contexts(self) -> list[int]:
        return varied_counts(self.requests, self.mean_context)

    def error_in(self, keys: Sequence[torch.Tensor], cache: torch.Tensor, page_table: torch.Tensor) -> float:
        """0 if the requests' pages hold exactly these keys, and otherwise infinity."""
        held = [keys_of_pages(cache, *request) for request in zip(page_table, self.contexts, strict=True)]
        return 0 if same_bits(keys, [torch.cat(parts) for parts in zip(*held, strict=True)]) else math.inf


@dataclass(frozen=True)
class StoreKeys(CacheCase):
    @property
    def label(self) -> str:
        return f"store {self.requests}x{self.mean_context}"

    @property
    def work(self) -> Work:
        return Work(0, sum(self.contexts) * (2 * HEAD_SIZE + KEY_BYTES + 8))

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The keys, the cache, the slots, and the page table that they come from."""
        generator = torch.Generator(device).manual_seed(0)
        cache, page_table = random_pages(self.contexts, generator)
        slots = (page_table[:, :, None] * PAGE_SIZE + torch.arange(PAGE_SIZE, device=device)).flatten(1)
        slots = torch.cat([own[:context] for own, context in zip(slots, self.contexts, strict=True)])
        return [random_bf16((len(slots), HEAD_SIZE), generator), cache, slots, page_table]

    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        keys, cache, slots, _ = operands
        anygemm.store_keys(keys, cache, slots)
        return [cache]

    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float:
        with anygemm.override(backend="reference"):
            data, scales = anygemm.quantize(operands[0], block=(1, HEAD_SIZE))
        return self.error_in((data, scales[:, 0]), results[0], operands[3])


@dataclass(frozen=True)
class GatherKeys(CacheCase):
    @property
    def label(self) -> str:
        return f"gather {self.requests}x{self.mean_context}"

    @property
    def work(self) -> Work:
        return Work(0, 2 * sum(self.contexts) * KEY_BYTES)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The cache, the page table and the summed lengths."""
        cu_lengths = torch.tensor([0, *itertools.accumulate(self.contexts)], dtype=torch.int32, device=device)
        return [*random_pages(self.contexts, torch.Generator(device).manual_seed(0)), cu_lengths]

    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        cache, page_table, cu_lengths = operands
        return anygemm.gather_keys(cache, page_table, cu_lengths, total=sum(self.contexts))

    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float:
        return self.error_in(results, operands[0], operands[1])
