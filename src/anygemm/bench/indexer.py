"""The indexer's logits, and its top-k, as benchmark cases in the prefill and paged forms."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

import anygemm
from anygemm.bench import torch_logits
from anygemm.bench.accuracy import ExpectedLogits, sample, worst_of
from anygemm.bench.case import Case, Trial, Work, allocating_trial, kept_outputs, race_trials
from anygemm.bench.libraries import Library
from anygemm.bench.random_data import HEAD_SIZE, PAGE_SIZE, random_keys, random_pages, random_queries, varied_counts
from anygemm.bench.report import Result
from anygemm.bench.timing import Binding, Operands, rotation
from anygemm.core.dtypes import FP8

KEY_BYTES = HEAD_SIZE + 4
_CHECKED_ROWS = 12
_PEER_QUERIES = 2  # The most queries that DeepGEMM takes for one request.


@dataclass(frozen=True)
class Indexer(Case):
    top_k: int | None = field(default=None, kw_only=True)  # If given, the call also selects this many indices.

    peers = ("deepgemm", "bf16")

    def admits(self, library: Library) -> bool:
        return super().admits(library) and not (self.top_k and library.kind == "bf16")

    @property
    @abc.abstractmethod
    def lengths(self) -> list[int]:
        """The keys that each row scores."""

    @abc.abstractmethod
    def operands(self, device: torch.device) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding: ...

    @abc.abstractmethod
    def expected(self, operands: Operands, row: int, length: int) -> ExpectedLogits: ...

    def work_of(self, heads: int, keys: int) -> Work:
        rows, logits = len(self.lengths), sum(self.lengths)
        results = logits if self.top_k is None else rows * self.top_k
        return Work(2 * logits * heads * HEAD_SIZE, (rows * heads + keys) * KEY_BYTES + 4 * results)

    def peer_topk(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.topk(min(self.top_k or 0, logits.shape[1]), sorted=False).indices

    def checker(self, operands: Operands) -> Callable[[Sequence[torch.Tensor]], float]:
        """A function from a result to the worst error in a sample of its rows. The reference is computed lazily."""
        lengths = self.lengths
        expected = functools.cache(lambda row: self.expected(operands, row, lengths[row]))

        def error(results: Sequence[torch.Tensor]) -> float:
            rows = [(expected(row), results[0][row]) for row in sample(len(lengths), _CHECKED_ROWS)]
            if self.top_k is None:
                return worst_of(exact.errors(logits) for exact, logits in rows)
            return worst_of(exact.selection_error(indices, self.top_k) for exact, indices in rows)

        return error

    def call_once(self, library: Library, device: torch.device) -> None:
        function, (operands,) = self.bind(library, [self.operands(device)])
        function(*operands)

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands, lengths = self.operands(device), self.lengths
        sets = rotation(operands)
        kept = kept_outputs(4 * len(lengths) * (self.top_k or max(lengths)), len(sets))
        error = self.checker(operands)

        def prepare(library: Library) -> Trial:
            return allocating_trial(*self.bind(library, sets), error, kept)

        return race_trials(libraries, prepare, device)


@dataclass(frozen=True)
class Prefill(Indexer):
    """One causal sequence, whose last tokens are the queries."""

    queries: int
    keys: int
    heads: int

    @property
    def label(self) -> str:
        return f"{self.queries}x{self.keys}x{self.heads}"

    @property
    def lengths(self) -> list[int]:
        return list(range(self.keys - self.queries + 1, self.keys + 1))

    @property
    def work(self) -> Work:
        return self.work_of(self.heads, self.keys)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The queries, the data and scales of the keys, the weights, the starts and the ends."""
        generator = torch.Generator(device).manual_seed(0)
        q, weights = random_queries(self.queries, self.heads, generator)
        ends = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return [q, *random_keys(self.keys, generator), weights, torch.zeros_like(ends), ends]

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.kind == "bf16":
            return Binding(torch_logits.prefill, sets)
        module, k, dead = library.module, self.top_k, None
        is_compressed = not hasattr(module, "fp8_mqa_logits")  # DeepGEMM 2.9 has only such rows, and cleans none.
        if is_compressed and k is not None:
            dead = torch.arange(self.keys, device=sets[0][-1].device) >= sets[0][-1][:, None]

        def call(q: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, *rows: torch.Tensor) -> Operands:
            weights, starts, ends = rows
            if is_compressed:
                scores = module.fp8_fp4_mqa_logits((q, None), (data, scales), weights, starts, ends, self.keys)
                return [scores if dead is None else self.peer_topk(scores.masked_fill_(dead, -math.inf))]
            logits = module.fp8_mqa_logits
            if k is None:
                return [logits(q, (data, scales), weights, starts, ends, clean_logits=False)]
            if library.is_ours:
                return [anygemm.indexer_topk(q, (data, scales), weights, starts, ends, k)]
            return [self.peer_topk(logits(q, (data, scales), weights, starts, ends, clean_logits=True))]

        return Binding(call, sets)

    def expected(self, operands: Operands, row: int, length: int) -> ExpectedLogits:
        q, data, scales, weights, _, _ = operands
        return ExpectedLogits(q[row], weights[row], data[:length], scales[:length])


@dataclass(frozen=True)
class Paged(Indexer):
    requests: int
    queries: int
    mean_context: int
    heads: int = 64

    @property
    def label(self) -> str:
        return f"{self.requests}x{self.queries}x{self.mean_context}"

    @property
    def contexts(self) -> list[int]:
        return varied_counts(self.requests, self.mean_context)

    @property
    def lengths(self) -> list[int]:
        return [context - later for context in self.contexts for later in reversed(range(self.queries))]

    @property
    def work(self) -> Work:
        return self.work_of(self.heads, sum(self.contexts))

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The queries, the cache, the weights, the lengths and the page table."""
        generator, shape = torch.Generator(device).manual_seed(0), (self.requests, self.queries)
        q, weights = random_queries(math.prod(shape), self.heads, generator)
        cache, page_table = random_pages(self.contexts, generator)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return [q.unflatten(0, shape), cache, weights, lengths.view(shape), page_table]

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        """Engines make the schedule once for all layers, so it is not timed. Nor is making the peer's mask."""
        if library.kind == "bf16":
            return Binding(torch_logits.paged, sets)
        module, k = library.module, self.top_k
        if library.is_ours and k is not None:
            select = functools.partial(anygemm.paged_indexer_topk, k=k)
            return Binding(lambda *operands: [select(*operands)], sets)
        if not library.is_ours and self.queries > _PEER_QUERIES:
            sets = [self.as_single_queries(operands) for operands in sets]
        *_, lengths, page_table = sets[0]
        columns = page_table.shape[1] * PAGE_SIZE
        schedule = module.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, module.get_num_sms())
        dead = torch.arange(columns, device=lengths.device) >= lengths.view(-1, 1)

        def call(q: torch.Tensor, *operands: torch.Tensor) -> Operands:
            logits = module.fp8_fp4_paged_mqa_logits((q, None), *operands, schedule, columns)
            # DeepGEMM refuses to clean paged logits.
            return [logits if k is None else self.peer_topk(logits.masked_fill_(dead, -math.inf))]

        return Binding(call, sets)

    def as_single_queries(self, operands: Operands) -> Operands:
        """Each query as a request of its own, which is how vLLM gives DeepGEMM more than it takes."""
        q, cache, weights, lengths, page_table = operands
        page_table = page_table.repeat_interleave(self.queries, dim=0)
        return q.view(-1, 1, *q.shape[2:]), cache, weights, lengths.view(-1, 1), page_table

    def expected(self, operands: Operands, row: int, length: int) -> ExpectedLogits:
        q, cache, weights, _, page_table = operands
        keys = keys_of_pages(cache, page_table[row // self.queries], length)
        return ExpectedLogits(q.flatten(0, 1)[row], weights[row], *keys)


def keys_of_pages(cache: torch.Tensor, pages: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and scales of the first keys in these pages."""
    data, scales = cache.flatten(1)[pages].tensor_split([PAGE_SIZE * HEAD_SIZE], dim=1)
    return data.reshape(-1, HEAD_SIZE).view(FP8)[:length], scales.flatten().view(torch.float32)[:length]
