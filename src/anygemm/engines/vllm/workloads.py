"""The calls that a taken layer makes while serving, on meta tensors and for any number of tokens."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from anygemm import compat
from anygemm.core import settings
from anygemm.core.activations import Activation, projections
from anygemm.core.dtypes import FP8
from anygemm.core.integers import align, ceil_div
from anygemm.engines.vllm import formats, weights
from anygemm.engines.vllm.batched import run_batched
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.experts import BATCHED_ALL_TO_ALL, ID_DTYPE, WEIGHT_DTYPE, ExpertsFacts, scale_blocks
from anygemm.engines.vllm.linear import LinearFacts, scale_block
from anygemm.engines.vllm.sparse_workloads import NATIVE_QUERIES, Attention, Indexer, WindowAttention
from anygemm.experts.layer import moe
from anygemm.experts.records import Router
from anygemm.experts.router import route
from anygemm.gemm.functions import linear
from anygemm.indexer.keys import SCALE_BYTES
from anygemm.models.sample_calls import bf16, empty, integers, pair

_PAGE_SIZE, _PAGES, _KEYS = 64, 64, 4096  # No kernel depends on the last two.


@dataclass(frozen=True)
class Linear:
    max_tokens: int
    n: int
    k: int
    block: tuple[int, int]
    dtype: torch.dtype
    has_bias: bool
    format: formats.FormatName = "fp8_block"
    receives_fp8: bool = False  # With a scale for each token or one for all, which take the same kernels.
    weight_only: bool = False

    @classmethod
    def of(cls, facts: LinearFacts, max_tokens: int, has_bias: bool) -> "Linear":
        assert facts.format
        sizes, flag = (sum(facts.parts), facts.k), formats.needs_weight_only_setting(facts.format, facts.deployment)
        dtype = facts.deployment.dtype
        return cls(max_tokens, *sizes, scale_block(facts), dtype, has_bias, facts.format, facts.receives_fp8, flag)

    def run(self, tokens: int) -> None:
        bias = empty(self.n, dtype=self.dtype) if self.has_bias else None
        x = pair(tokens, self.k, weights.ROWS) if self.receives_fp8 else empty(tokens, self.k, dtype=self.dtype)
        with formats.weight_only(self.weight_only):
            linear(x, weights.sample(self.format, self.n, self.k, self.block), bias, out_dtype=self.dtype)


@dataclass(frozen=True)
class BatchedLinear:
    """DeepSeek-V4's output projection, which the model gives to `fp8_einsum`."""

    max_tokens: int
    batches: int
    n: int
    k: int

    def run(self, tokens: int) -> None:
        data, scales = (part.transpose(0, 1) for part in _batched_tokens(self.batches, tokens, self.k))
        weight = pair(self.n, self.k, (BLOCK, BLOCK), self.batches)
        out = empty(tokens, self.batches, self.n, dtype=torch.bfloat16)
        compat.fp8_einsum("bhr,hdr->bhd", (data, scales), weight, out, recipe=(1, BLOCK, BLOCK))


@dataclass(frozen=True)
class Experts:
    facts: ExpertsFacts
    all_experts: int
    has_map: bool

    @property
    def max_tokens(self) -> int:
        return self.facts.sizes.max_tokens

    def run(self, tokens: int) -> None:
        facts, dtype = self.facts, self.facts.deployment.dtype
        capacity, top_k, experts, hidden, intermediate = facts.sizes
        activation, stored = facts.activation, facts.format
        assert isinstance(activation, Activation)
        assert stored
        shapes = (projections(activation) * intermediate, hidden), (hidden, intermediate)
        w13, w2 = (
            weights.sample(stored, *shape, block, experts)
            for shape, block in zip(shapes, scale_blocks(facts), strict=True)
        )
        if facts.all_to_all in BATCHED_ALL_TO_ALL:
            scratch, out = (empty(experts, capacity, n, dtype=dtype) for n in (2 * intermediate, hidden))
            batches, rows = _batched_tokens(experts, capacity, hidden), tokens * top_k / self.all_experts
            run_batched(batches, w13, w2, integers(experts), rows, activation, scratch, out)
            return
        x, out = (empty(tokens, hidden, dtype=dtype) for _ in range(2))
        bias_dtype = torch.bfloat16 if "mxfp4" in stored or stored == "gpt_oss" else dtype
        w13_bias, w2_bias = (empty(experts, n, dtype=bias_dtype) if facts.has_bias else None for n, _ in shapes)
        with formats.weight_only(formats.needs_weight_only_setting(stored, facts.deployment)):
            moe(
                pair(tokens, hidden, (1, BLOCK)) if facts.receives_fp8 else x,
                w13,
                w2,
                empty(tokens, top_k, dtype=ID_DTYPE),
                empty(tokens, top_k, dtype=WEIGHT_DTYPE),
                integers(self.all_experts) if self.has_map else None,
                activation=activation,
                interleaved=facts.is_interleaved,
                w13_bias=w13_bias,
                w2_bias=w2_bias,
                workspace=empty(facts.workspace_size(capacity), dtype=torch.uint8),
                out=out if facts.all_to_all else None,
            )


@dataclass(frozen=True)
class Gate:
    max_tokens: int
    n: int
    k: int
    dtype: torch.dtype  # Of the logits.

    def run(self, tokens: int) -> None:
        self.multiply(bf16(tokens, self.k), bf16(self.n, self.k))

    def multiply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        logits = x.new_empty((len(x), self.n), dtype=self.dtype)
        with settings.scoped(compile_ahead=False):  # Or capturing graphs would compile for prompts too.
            compat.bf16_gemm_nt(x, weight, logits)
        return logits


@dataclass(frozen=True)
class Route:
    max_tokens: int  # No kernel depends on it.
    experts: int
    router: Router
    dtypes: tuple[torch.dtype, ...]  # That the logits may have.
    bias_dtype: torch.dtype | None
    may_pad: bool

    def run(self, tokens: int) -> None:
        bias = empty(self.experts, dtype=self.bias_dtype) if self.bias_dtype else None
        masks = (None, empty(tokens, dtype=torch.bool)) if self.may_pad else (None,)
        for dtype, is_padding in itertools.product(self.dtypes, masks):
            self.route(empty(tokens, self.experts, dtype=dtype), bias, is_padding)

    def covers(self, logits: torch.Tensor, bias: torch.Tensor | None) -> bool:
        """Whether `run` reaches the kernel of this call."""
        if logits.dtype not in self.dtypes or logits.shape[1:] != (self.experts,) or logits.stride(1) != 1:
            return False
        if bias is None:
            return self.bias_dtype is None
        return (bias.dtype, bias.shape, bias.stride()) == (self.bias_dtype, (self.experts,), (1,))

    def route(
        self, logits: torch.Tensor, bias: torch.Tensor | None, is_padding: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return route(logits, **self.router._asdict(), bias=bias, is_padding=is_padding)


@dataclass(frozen=True)
class PrefillLogits:
    max_tokens: int
    heads: int
    head_size: int
    is_compressed: bool

    def run(self, tokens: int) -> None:
        q, keys = empty(tokens, self.heads, self.head_size, dtype=FP8), empty(_KEYS, self.head_size, dtype=FP8)
        rows = empty(tokens, self.heads), integers(tokens), integers(tokens)
        width = _KEYS * self.is_compressed
        compat.fp8_fp4_mqa_logits((q, None), (keys, empty(_KEYS)), *rows, clean_logits=False, max_seqlen_k=width)


@dataclass(frozen=True)
class DecodeLogits:
    max_tokens: int
    heads: int
    head_size: int
    queries: int  # For each request: its token and the speculated ones.

    def run(self, tokens: int) -> None:
        requests = ceil_div(tokens, self.queries)
        q = empty(requests, self.queries, self.heads, self.head_size, dtype=FP8)
        cache = empty(_PAGES, _PAGE_SIZE, 1, self.head_size + SCALE_BYTES, dtype=torch.uint8)
        weights, lengths = empty(requests * self.queries, self.heads), integers(requests, self.queries)
        rest = integers(requests, _PAGES), compat.get_paged_mqa_logits_metadata(lengths, _PAGE_SIZE, 1), _KEYS
        compat.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, *rest, clean_logits=False)


Workload = (
    Linear
    | BatchedLinear
    | Experts
    | Gate
    | Route
    | PrefillLogits
    | DecodeLogits
    | Attention
    | WindowAttention
    | Indexer
)


def logits(tokens: int, heads: int, head_size: int, max_queries: int, is_compressed: bool) -> Iterator[Workload]:
    """An indexer's calls of `deep_gemm`."""
    yield PrefillLogits(tokens, heads, head_size, is_compressed)
    yield from (DecodeLogits(tokens, heads, head_size, each) for each in NATIVE_QUERIES if each <= max_queries)


def _batched_tokens(batches: int, rows: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each matrix's scales are column-major, with aligned columns."""
    return empty(batches, rows, k, dtype=FP8), empty(batches, ceil_div(k, BLOCK), align(rows, 4)).mT[:, :rows]
