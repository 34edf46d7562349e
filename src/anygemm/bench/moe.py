"""Our whole MoE layer as a benchmark case. DeepGEMM has no layer, so it runs only the two GEMMs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import anygemm
from anygemm.bench import random_data
from anygemm.bench.accuracy import ExpectedLayer, sample
from anygemm.bench.case import Case, Trial, Work, output_rotation, race_trials, writing_trial
from anygemm.bench.grouped import weight_bytes
from anygemm.bench.layouts import ExpectedGroups, Layout
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import Call, rotation

_CHECKED_TOKENS = 8  # Each costs the dequantisation of its experts.


@dataclass(frozen=True)
class Moe(Case):
    """From BF16 tokens to their weighted sum, under uniform routing. The local experts are the first ones."""

    tokens: int
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int

    peers = ("deepgemm",)

    @property
    def label(self) -> str:
        return f"{self.tokens}, {self.top_k} of {self.experts}, {self.local_experts}x{self.hidden}x{self.intermediate}"

    @property
    def counts(self) -> list[int]:
        return random_data.routed_counts(self.tokens, self.experts, self.top_k)[: self.local_experts]

    @property
    def work(self) -> Work:
        counts, hidden, intermediate = self.counts, self.hidden, self.intermediate
        weights = weight_bytes(counts, 2 * intermediate, hidden) + weight_bytes(counts, hidden, intermediate)
        return Work(6 * sum(counts) * hidden * intermediate, weights + 4 * self.tokens * hidden)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """x, the data and scales of w13 and of w2, ids, weights, and the expert map where some are not local."""
        generator = torch.Generator(device).manual_seed(0)
        operands = [
            random_data.random_exact_tokens(self.tokens, self.hidden, generator),
            *random_data.random_weights(self.local_experts, 2 * self.intermediate, self.hidden, generator),
            *random_data.random_weights(self.local_experts, self.hidden, self.intermediate, generator),
            random_data.uniform_routing(self.tokens, self.experts, self.top_k).to(device, copy=True),
            random_data.random_topk_weights(self.tokens, self.top_k, generator),
        ]
        if self.local_experts < self.experts:
            ids = torch.arange(self.experts, dtype=torch.int32, device=device)
            operands.append(ids.masked_fill(ids >= self.local_experts, -1))
        return operands

    def output(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.tokens, self.hidden, dtype=torch.bfloat16, device=device)

    def bind(self, operands: Sequence[torch.Tensor], out: torch.Tensor | None = None) -> Callable[[], torch.Tensor]:
        x, w13, w2, ids, weights = operands[0], operands[1:3], operands[3:5], *operands[5:7]
        expert_map = operands[7] if self.local_experts < self.experts else None
        return functools.partial(anygemm.moe, x, w13, w2, ids, weights, expert_map, out=out)

    @property
    def checked_tokens(self) -> list[int]:
        return sample(self.tokens, _CHECKED_TOKENS)

    def expected(self, operands: Sequence[torch.Tensor]) -> ExpectedLayer:
        """The expected result of `checked_tokens` only."""
        x, ids, weights = (operands[index][self.checked_tokens] for index in (0, 5, 6))
        return ExpectedLayer(x, operands[1:3], operands[3:5], ids.masked_fill(ids >= self.local_experts, -1), weights)

    def worst_error(self, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
        """A few tokens are checked by value, and every token must be written."""
        if any(out.isnan().any() for out in outputs):
            return math.inf
        return self.expected(operands).worst_error(out[self.checked_tokens] for out in outputs)

    def call_once(self, library: Library, device: torch.device) -> None:
        operands = self.operands(device)
        if library.is_ours:
            self.bind(operands, self.output(device))()
        else:
            for weight in (operands[1:3], operands[3:5]):
                self._bare_gemm(library, [weight]).calls[0]()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands = self.operands(device)
        sets = rotation(operands)
        outputs = output_rotation(self.output(device), len(sets))

        def prepare(library: Library) -> Trial:
            if library.is_ours:
                return writing_trial(self.bind, sets, outputs, functools.partial(self.worst_error, operands))
            return _in_sequence(*(self._bare_gemm(library, [s[i : i + 2] for s in sets]) for i in (1, 3)))

        return race_trials(libraries, prepare, device)

    def _bare_gemm(self, library: Library, weights: Sequence[Sequence[torch.Tensor]]) -> Trial:
        """One call for each copy of a weight, on random rows laid out for the layer's routing."""
        (_, n, k), device = weights[0][0].shape, weights[0][0].device
        layout = Layout("row_experts", self.counts, self.tokens * self.top_k / self.experts)
        a = random_data.random_activations((*layout.shape, k), torch.Generator(device).manual_seed(1))
        row_experts = layout.tensor(device)
        outputs = output_rotation(torch.empty(*layout.shape, n, dtype=torch.bfloat16, device=device), len(weights))

        def bind(weight: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
            gemm = library.module.m_grouped_fp8_gemm_nt_contiguous
            return functools.partial(gemm, tuple(a), tuple(weight), out, row_experts)

        return writing_trial(bind, weights, outputs, lambda out: ExpectedGroups(layout, a, weights[0]).worst_error(out))


def _in_sequence(first: Trial, second: Trial) -> Trial:
    def both(one: Call, other: Call) -> None:
        one()
        other()

    calls = [functools.partial(both, *pair) for pair in zip(first.calls, second.calls, strict=True)]
    return Trial(calls, lambda replay: max(first.check(replay), second.check(replay)))
