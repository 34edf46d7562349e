"""Top-k of given logits as a benchmark case, against vLLM's kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import anygemm
from anygemm.bench import vllm_peers
from anygemm.bench.accuracy import sample
from anygemm.bench.case import LayerCase
from anygemm.bench.libraries import Library
from anygemm.bench.timing import Binding, Operands

_CALLS = 16
_CHECKED_ROWS = 12


@dataclass(frozen=True)
class SelectTopk(LayerCase):
    rows: int
    keys: int
    is_decode: bool  # vLLM has other kernels for it.
    k: int = 2048

    peers = ("topk",)

    @property
    def label(self) -> str:
        return f"{'decode' if self.is_decode else 'prefill'}, {self.rows} rows of {self.keys}"

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        """The logits do not rotate. In an engine they have just been written, so those that fit are in L2."""
        logits = torch.randn(self.rows, self.keys, generator=torch.Generator(device).manual_seed(0), device=device)
        starts = torch.zeros(self.rows, dtype=torch.int32, device=device)
        return [(logits, starts, starts + self.keys)] * _CALLS

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.is_ours:
            return Binding(lambda logits, starts, ends: [anygemm.select_topk(logits, self.k, starts, ends)], sets)
        return vllm_peers.top_k(sets, self.k, self.is_decode)

    def worst_error(self, operands: Operands, results: Operands) -> float:
        """1, plus the percentage of the best logits that a row misses. So only a peer may miss any."""
        rows = sample(self.rows, _CHECKED_ROWS)
        logits, chosen = operands[0][rows], results[0][rows]
        is_best = logits >= logits.topk(self.k).values[:, -1:]
        found = [torch.isin(best.nonzero(), row).sum().item() for best, row in zip(is_best, chosen, strict=True)]
        return 1 + 100 * (1 - min(found) / self.k)
