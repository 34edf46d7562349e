"""The public steps of a MoE layer as benchmark cases. They have no peer, and memory bandwidth bounds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import anygemm
from anygemm.bench import random_data
from anygemm.bench.accuracy import dequantized, same_bits, sample, swiglu, take_rows, worst_of
from anygemm.bench.case import SoloCase, Work
from anygemm.bench.grouped import row_bytes
from anygemm.bench.layouts import Layout
from anygemm.gemm.problem import LayoutKind

_CHECKED_ROWS = 256


@dataclass(frozen=True)
class Step(SoloCase):
    tokens: int
    experts: int
    top_k: int
    width: int  # The hidden size, or for the activation the intermediate size.

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def ids(self) -> torch.Tensor:
        return random_data.uniform_routing(self.tokens, self.experts, self.top_k)

    def layout(self, kind: LayoutKind) -> Layout:
        return Layout(kind, random_data.routed_counts(self.tokens, self.experts, self.top_k), self.slots / self.experts)


@dataclass(frozen=True)
class Permute(Step):
    @property
    def label(self) -> str:
        return f"permute {self.tokens}x{self.top_k}x{self.width}"

    @property
    def work(self) -> Work:
        return Work(0, (self.tokens + self.slots) * row_bytes(self.width) + 12 * self.slots)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The data and scales of x, then the ids."""
        x = random_data.random_activations((self.tokens, self.width), torch.Generator(device).manual_seed(0))
        return [*x, self.ids.to(device, copy=True)]

    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        permuted = anygemm.permute(operands[:2], operands[2], self.experts)
        return *permuted.x, permuted.ends, permuted.row_experts, permuted.slot_rows

    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float:
        (*x, ids), (*rows, ends, row_experts, slot_rows), layout = operands, results, self.layout("ends")
        is_right = (
            ends.tolist() == layout.ends
            and torch.equal(slot_rows.flatten().sort().values.long(), layout.live_rows(ids.device))
            and torch.equal(row_experts[slot_rows], ids)
            and all(same_bits(take_rows(rows, slot), x) for slot in slot_rows.unbind(1))
        )
        return 0 if is_right else math.inf


@dataclass(frozen=True)
class Activate(Step):
    kind: LayoutKind

    @property
    def label(self) -> str:
        return f"activate {self.tokens}x{self.top_k}x{self.width} by {self.kind}"

    @property
    def work(self) -> Work:
        return Work(0, self.slots * (4 * self.width + row_bytes(self.width)))

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The gates and ups, then the layout."""
        generator, layout = torch.Generator(device).manual_seed(0), self.layout(self.kind)
        return [random_data.random_bf16((*layout.shape, 2 * self.width), generator), layout.tensor(device)]

    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        layout: dict[str, Any] = {self.kind: operands[1]}
        return anygemm.activate(operands[0], **layout)

    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float:
        live_rows = self.layout(self.kind).live_rows(operands[0].device)
        if results[1].flatten(0, -2)[live_rows].isnan().any():
            return math.inf
        rows = live_rows[sample(self.slots, _CHECKED_ROWS)]
        exact = swiglu(take_rows(operands[:1], rows)[0])
        # Half a step of FP8, some rounding to BF16, and FP8's smallest step beside the row's largest value.
        allowed = exact.abs() * (1 / 16 + 1 / 64) + exact.abs().amax(1, keepdim=True) * 2.0**-17
        return worst_of([(dequantized(take_rows(results, rows)) - exact).abs() / allowed])


@dataclass(frozen=True)
class Unpermute(Step):
    @property
    def label(self) -> str:
        return f"unpermute {self.tokens}x{self.top_k}x{self.width}"

    @property
    def work(self) -> Work:
        return Work(0, 2 * (self.slots + self.tokens) * self.width + 8 * self.slots)

    def operands(self, device: torch.device) -> list[torch.Tensor]:
        """The experts' results, each slot's row among them, and the weights."""
        generator, layout = torch.Generator(device).manual_seed(0), self.layout("ends")
        places = self.ids.to(device).flatten().argsort(stable=True).argsort()
        return [
            random_data.random_bf16((*layout.shape, self.width), generator),
            layout.live_rows(device)[places].int().view(self.tokens, self.top_k),
            random_data.random_topk_weights(self.tokens, self.top_k, generator),
        ]

    def call(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        y, slot_rows, weights = operands
        return [anygemm.unpermute(y, slot_rows, weights)]

    def worst_error(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> float:
        (y, slot_rows, weights), (out,) = operands, results
        if out.isnan().any():
            return math.inf
        tokens = sample(self.tokens, _CHECKED_ROWS)
        terms = y[slot_rows[tokens]].float() * weights[tokens].unsqueeze(2)
        exact = terms.sum(1)
        return worst_of([(out[tokens] - exact).abs() / (exact.abs() / 128 + terms.abs().sum(1) * 1e-5 + 1e-30)])
