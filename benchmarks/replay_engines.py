"""The calls that vLLM 0.35 and SGLang 1.0 make to DeepGEMM for one layer on Hopper, at their default settings."""

import abc
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from anygemm.compat.gemm import fp8_gemm_nt
from anygemm.compat.grouped import fp8_m_grouped_gemm_nt_masked, m_grouped_fp8_gemm_nt_contiguous
from anygemm.compat.indexer import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from anygemm.compat.settings import get_num_sms, set_compile_mode
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div
from benchmarks.replay_layer import EXPERTS, MAX_CAPACITY, MAX_CONTEXT, PAGE_SIZE, TOP_K, Layer

MAX_TOKENS = 8192  # Of a batch.

_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
_SELECTED_KEYS = 2048


class Batch(NamedTuple):
    requests: int = 0  # That decode one token each.
    prompt_rows: int = 0
    context: int = 1


def traffic(count: int) -> Iterator[Batch]:
    """Decoding, prefill and both at once, with sizes spread evenly over their octaves."""
    draw = random.Random(0)
    for index in range(count):
        requests = int(_GRAPH_SIZES[-1] ** draw.random()) * (index % 3 != 0)
        rows = int((MAX_TOKENS - requests) ** draw.random()) * (index % 3 != 1)
        yield Batch(requests, rows, rows + int(32768 ** draw.random()))


class Engine(abc.ABC):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.sms = get_num_sms()

    @abc.abstractmethod
    def warm_up(self) -> None:
        """All that comes before the first request."""

    @abc.abstractmethod
    def forward(self, batch: Batch) -> None: ...

    def linear(self, weight: Quantized, tokens: int) -> None:
        n, k = weight.data.shape
        fp8_gemm_nt(self.layer.tokens(tokens, k, by_columns=True), weight, self.layer.result(tokens, n))

    def sweep_linear(self, weight: Quantized, row_counts: Iterable[int], most: int) -> None:
        n, k = weight.data.shape
        (data, scales), out = self.layer.tokens(most, k, by_columns=False), self.layer.result(most, n)
        for rows in row_counts:
            fp8_gemm_nt((data[:rows], scales[:rows]), weight, out[:rows])

    def sweep_contiguous(self, weight: Quantized, row_counts: Iterable[int], most: int) -> None:
        _, n, k = weight.data.shape
        (data, scales), out = self.layer.tokens(most, k, by_columns=False), self.layer.result(most, n)
        experts = self.layer.row_experts(most)
        for rows in row_counts:
            m_grouped_fp8_gemm_nt_contiguous((data[:rows], scales[:rows]), weight, out[:rows], experts[:rows])

    def capture_graphs(self) -> None:
        """Each size runs once before its capture and once in it."""
        for requests in reversed(_GRAPH_SIZES):
            for _ in range(2):
                self.forward(Batch(requests))


class Vllm(Engine):
    """It runs its sweeps with row-major scales and the per-row layout, and serves with column-major ones and psum."""

    def warm_up(self) -> None:
        self._products(MAX_TOKENS)  # The run that measures its memory has no attention.
        for weight in self.layer.linears:
            self.sweep_linear(weight, self._sampled_rows(weight.data.shape[0]), MAX_TOKENS)
        widest = max(weight.data.shape[1] for weight in self.layer.experts)
        padded = sorted({self._padded_rows(tokens) for tokens in self._sampled_rows(widest)})
        for weight in self.layer.experts:
            self.sweep_contiguous(weight, padded, padded[-1])
        self.capture_graphs()

    def forward(self, batch: Batch) -> None:
        requests, rows, context = batch
        self._products(requests + rows)
        if rows:
            q, keys, weights, starts, ends = self.layer.prefill(rows, context)
            fp8_fp4_mqa_logits((q, None), keys, weights, starts, ends, context)
        if requests:
            q, cache, weights, lengths, table = self.layer.decode(requests, context, MAX_CONTEXT // PAGE_SIZE)
            schedule = get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, self.sms)
            fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, table, schedule, MAX_CONTEXT)

    def _products(self, tokens: int) -> None:
        for weight in self.layer.linears:
            self.linear(weight, tokens)
        rows, ends = self._padded_rows(tokens), self.layer.ends(tokens)
        for weight, by_columns in zip(self.layer.experts, (False, True), strict=True):
            _, n, k = weight.data.shape
            x, out = self.layer.tokens(rows, k, by_columns=by_columns), self.layer.result(rows, n)
            m_grouped_fp8_gemm_nt_contiguous(x, weight, out, ends, use_psum_layout=True)

    def _sampled_rows(self, n: int) -> list[int]:
        """A few small counts, each multiple of 16, and those at which some tile fills one to ten waves."""
        sides = range(16, 257, 16)
        tilings = itertools.product(range(1, 11), sides, (side for side in sides if side <= n))
        filling = {waves * self.sms * down // ceil_div(n, across) for waves, down, across in tilings}
        counts = {1, 2, 4, *range(8, 65, 8), *range(16, MAX_TOKENS + 1, 16), *filling}
        return sorted(rows for rows in counts if 1 <= rows <= MAX_TOKENS)

    @staticmethod
    def _padded_rows(tokens: int) -> int:
        slots = tokens * TOP_K
        return align(slots + min(slots, EXPERTS) * 127, 128)


class Sglang(Engine):
    """It sweeps each weight and layout in compile mode when it first meets them, which may be in serving."""

    _SWEPT = 16384

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._met: set[Hashable] = set()

    def warm_up(self) -> None:
        self.capture_graphs()
        self.forward(Batch(prompt_rows=7, context=7))  # The request that it sends itself.
        self.forward(Batch(requests=1, context=8))

    def forward(self, batch: Batch) -> None:
        requests, rows, context = batch
        tokens = requests + rows
        for weight in self.layer.linears:
            self._sweep_once(self.sweep_linear, weight, step=1)
            self.linear(weight, tokens)
        for weight in self.layer.experts:
            (self._masked if tokens < MAX_CAPACITY else self._contiguous)(weight, tokens)
        if rows and context > _SELECTED_KEYS:  # A shorter prompt attends to every key.
            fp8_mqa_logits(*self.layer.prefill(rows, context), clean_logits=False)
        if requests:
            pages = ceil_div(context, PAGE_SIZE) if rows else MAX_CONTEXT // PAGE_SIZE  # Graphs take the whole table.
            q, cache, weights, lengths, table = self.layer.decode(requests, context, pages)
            schedule = get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, self.sms)
            fp8_paged_mqa_logits(q, cache, weights, lengths, table, schedule, pages * PAGE_SIZE)

    def _masked(self, weight: Quantized, tokens: int) -> None:
        self._sweep_once(self._sweep_masked, weight, step=1)
        (_, n, k), capacity = weight.data.shape, align(tokens + 1, 256)
        x, out = self.layer.tokens(EXPERTS, capacity, k, by_columns=True), self.layer.result(EXPERTS, capacity, n)
        fp8_m_grouped_gemm_nt_masked(x, weight, out, self.layer.counts(tokens), ceil_div(tokens * TOP_K, EXPERTS))

    def _contiguous(self, weight: Quantized, tokens: int) -> None:
        self._sweep_once(self.sweep_contiguous, weight, step=128)
        (_, n, k), rows = weight.data.shape, 128 * (EXPERTS + (tokens * TOP_K - EXPERTS) // 128)
        x, out = self.layer.tokens(rows, k, by_columns=True), self.layer.result(rows, n)
        m_grouped_fp8_gemm_nt_contiguous(x, weight, out, self.layer.row_experts(rows))

    def _sweep_masked(self, weight: Quantized, hints: Iterable[int], _most: int) -> None:
        (_, n, k), counts = weight.data.shape, self.layer.counts(0)
        x = self.layer.tokens(EXPERTS, MAX_CAPACITY, k, by_columns=False)
        out = self.layer.result(EXPERTS, MAX_CAPACITY, n)
        for hint in hints:
            fp8_m_grouped_gemm_nt_masked(x, weight, out, masked_m=counts, expected_m=hint)

    def _sweep_once(self, sweep: Callable[[Quantized, range, int], None], weight: Quantized, step: int) -> None:
        if (sweep, weight.data.shape) in self._met:
            return
        self._met.add((sweep, weight.data.shape))
        set_compile_mode(1)
        try:
            sweep(weight, range(step, self._SWEPT + 1, step), self._SWEPT)
        finally:
            set_compile_mode(0)


ENGINES: dict[str, type[Engine]] = {"vLLM": Vllm, "SGLang": Sglang}
