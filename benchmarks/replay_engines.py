"""The order in which vLLM 0.35 and SGLang 1.0 call DeepGEMM on Hopper, at their default settings.

The calls themselves are those of `anygemm.models.calls`, in the layouts that each engine's record states.
"""

import abc
import itertools
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence

from anygemm.compat.settings import set_compile_mode
from anygemm.core.formats import Quantized
from anygemm.core.integers import align, ceil_div
from anygemm.engines.sglang import MAX_MASKED_CAPACITY, SGLANG
from anygemm.engines.vllm import VLLM
from anygemm.gemm.problem import LayoutKind
from anygemm.models import calls
from anygemm.models.calls import Batch
from anygemm.models.layers import Experts, Indexer, Layer, Linear
from anygemm.models.layouts import EXPERT_ALIGNMENT, ExpertRows, Layouts
from benchmarks.replay_layer import MAX_CONTEXT, MAX_REQUESTS, PAGE_SIZE, Rank

MAX_TOKENS = 8192  # In a batch.

_GRAPH_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, MAX_REQUESTS + 1, 16))


def traffic(count: int) -> Iterator[Batch]:
    """Decode, prefill and mixed batches in turn, with log-uniform sizes."""
    draw = random.Random(0)
    for index in range(count):
        requests = int(MAX_REQUESTS ** draw.random()) * (index % 3 != 0)
        rows = int((MAX_TOKENS - requests) ** draw.random()) * (index % 3 != 1)
        yield Batch(requests, rows, rows + int(32768 ** draw.random()))


class Server(abc.ABC):
    layouts: Layouts

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    @abc.abstractmethod
    def warm_up(self) -> None:
        """All that comes before the first request."""

    @abc.abstractmethod
    def forward(self, batch: Batch) -> None: ...

    def run_layer(self, layer: Layer, weights: Sequence[Quantized], batch: Batch) -> None:
        for call in calls.engine_calls(self.rank, layer, weights, batch, self.layouts):
            call()

    def capture_graphs(self) -> None:
        """Each size runs once before its capture and once in it."""
        for requests in reversed(_GRAPH_SIZES):
            for _ in range(2):
                self.forward(Batch(requests))

    # Both engines warm up on slices of one set of buffers, with row-major scales.

    def sweep_dense(self, weight: Quantized, row_counts: Sequence[int]) -> None:
        largest = calls.dense_gemm(self.rank, weight, row_counts[-1], "rows")
        (data, scales), _, out = largest.args
        for rows in row_counts:
            largest.func((data[:rows], scales[:rows]), weight, out[:rows])

    def sweep_contiguous(self, weight: Quantized, row_counts: Sequence[int]) -> None:
        largest = calls.grouped_gemm(self.rank, weight, ExpertRows("row_experts", (row_counts[-1],)), "rows", 0)
        (data, scales), _, out, row_experts = largest.args
        for rows in row_counts:
            largest.func((data[:rows], scales[:rows]), weight, out[:rows], row_experts[:rows])

    def sweep_masked(self, weight: Quantized, hints: Iterable[int]) -> None:
        rows = ExpertRows("counts", (len(weight.data), MAX_MASKED_CAPACITY))
        call = calls.grouped_gemm(self.rank, weight, rows, "rows", 0)
        x, _, out, counts, _ = call.args
        for hint in hints:
            call.func(x, weight, out, masked_m=counts, expected_m=hint)


class Vllm(Server):
    """It warms up the experts in the contiguous layout, and serves them in the psum one."""

    layouts = VLLM.layouts

    def warm_up(self) -> None:
        for layer, weights in self.rank.layers:
            if not isinstance(layer, Indexer):  # The run that measures its memory has no attention.
                self.run_layer(layer, weights, Batch(prompt_rows=MAX_TOKENS))
        for layer, weights in self.rank.layers:
            if isinstance(layer, Linear):
                self.sweep_dense(weights[0], self._sampled_rows(layer.weight.n))
            elif isinstance(layer, Experts):
                counts = self._sampled_rows(max(layer.w13.n, layer.w2.n))
                padded = {self.layouts.expert_rows(tokens, layer.top_k, layer.local).shape[0] for tokens in counts}
                for weight in weights:
                    self.sweep_contiguous(weight, sorted(padded))
        self.capture_graphs()

    def forward(self, batch: Batch) -> None:
        for layer, weights in self.rank.layers:
            self.run_layer(layer, weights, batch._replace(max_context=MAX_CONTEXT))

    def _sampled_rows(self, n: int) -> list[int]:
        """A few small counts, each multiple of 16, and those at which some tile fills one to ten waves."""
        sides = range(16, 257, 16)
        tilings = itertools.product(range(1, 11), sides, (side for side in sides if side <= n))
        filling = {waves * self.rank.sms * block_m // ceil_div(n, block_n) for waves, block_m, block_n in tilings}
        counts = {1, 2, 4, *range(8, 65, 8), *range(16, MAX_TOKENS + 1, 16), *filling}
        return sorted(rows for rows in counts if 1 <= rows <= MAX_TOKENS)


class Sglang(Server):
    """It warms up each weight and layout in compile mode when it first meets them, which may be while serving."""

    layouts = SGLANG.layouts
    _ROW_COUNTS = range(1, 16384 + 1)

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._warm: set[Hashable] = set()

    def warm_up(self) -> None:
        self.capture_graphs()
        self.forward(Batch(prompt_rows=7, context=7))  # The request that it sends itself.
        self.forward(Batch(requests=1, context=8))

    def forward(self, batch: Batch) -> None:
        # A batch that only decodes runs in a graph, which takes the whole page table.
        batch = batch._replace(max_context=align(batch.context, PAGE_SIZE) if batch.prompt_rows else MAX_CONTEXT)
        for layer, weights in self.rank.layers:
            is_moe = isinstance(layer, Experts)
            kind = self.layouts.expert_rows(batch.tokens, self.rank.moe.top_k, self.rank.moe.local).kind
            for weight in weights:
                self._sweep_once(weight, kind if is_moe else None)
            attends_to_all = isinstance(layer, Indexer) and batch.context <= layer.top_k  # So prefill needs no logits.
            self.run_layer(layer, weights, batch._replace(prompt_rows=0) if attends_to_all else batch)

    def _sweep_once(self, weight: Quantized, kind: LayoutKind | None) -> None:
        if (kind, weight.data.shape) in self._warm:
            return
        self._warm.add((kind, weight.data.shape))
        set_compile_mode(1)
        try:
            if kind is None:
                self.sweep_dense(weight, self._ROW_COUNTS)
            elif kind == "counts":
                self.sweep_masked(weight, self._ROW_COUNTS)
            else:
                self.sweep_contiguous(weight, self._ROW_COUNTS[EXPERT_ALIGNMENT - 1 :: EXPERT_ALIGNMENT])
        finally:
            set_compile_mode(0)


ENGINES: dict[str, type[Server]] = {VLLM.name: Vllm, SGLANG.name: Sglang}
