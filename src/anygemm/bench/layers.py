"""Whole linear and MoE layers as benchmark cases, against the kernels that vLLM has for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

import anygemm
from anygemm.bench import random_data, vllm_peers
from anygemm.bench.accuracy import ExpectedLayer, ExpectedProduct, sample
from anygemm.bench.case import LayerCase, Work
from anygemm.bench.grouped import weight_bytes
from anygemm.bench.libraries import Library
from anygemm.bench.timing import Binding, Operands, rotation
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK

_TOP_K = 8
_ROUTINGS = 8
_CHECKED_TOKENS = 8  # Each costs the dequantisation of its experts.
_DRAWS = {"fp8": random_data.random_weights, "mxfp4": random_data.random_mxfp4, "nvfp4": random_data.random_nvfp4}
_FP4_BLOCKS = {"mxfp4": MX_BLOCK, "nvfp4": NVFP4_BLOCK}


@dataclass(frozen=True)
class Linear(LayerCase):
    """From BF16 tokens, with a weight in FP8 blocks of 128x128."""

    m: int
    n: int
    k: int

    peers: ClassVar[tuple[str, ...]] = ("marlin", "decoded")

    @property
    def label(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, 2 * m * (n + k) + weight_bytes([m], n, k))

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        generator = torch.Generator(device).manual_seed(0)
        data, scales = random_data.random_weights(1, self.n, self.k, generator)
        return rotation([random_data.random_exact_tokens(self.m, self.k, generator), data[0], scales[0]])

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.is_ours:
            return Binding(lambda x, data, scales: [anygemm.linear(x, (data, scales))], sets)
        if library.kind == "decoded":
            return Binding(lambda x, *weight: [x @ anygemm.dequantize(weight, x.dtype).T], sets)
        return vllm_peers.marlin_linear(sets)

    def worst_error(self, operands: Operands, results: Operands) -> float:
        return ExpectedProduct(operands[:-2], operands[-2:]).worst_error(results)


@dataclass(frozen=True)
class PerChannel(Linear):
    """FP8 tokens and weights, with one scale for each row of both."""

    peers = ("cutlass", "cublaslt")

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, (m + n) * (k + 4) + 2 * m * n)

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        generator = torch.Generator(device).manual_seed(0)
        x, weight = (random_data.random_scaled_rows(rows, self.k, generator) for rows in (self.m, self.n))
        return rotation([*x, *weight])

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.is_ours:
            return Binding(lambda *parts: [anygemm.linear(parts[:2], parts[2:])], sets)
        return Binding(_scaled_mm, sets) if library.kind == "cublaslt" else vllm_peers.cutlass_linear(sets)


@dataclass(frozen=True)
class Nvfp4Linear(Linear):
    """From BF16 tokens, which both libraries leave as they are."""

    peers = ("marlin",)

    @property
    def work(self) -> Work:
        m, n, k = self.m, self.n, self.k
        return Work(2 * m * n * k, 2 * m * (n + k) + _fp4_bytes(n * k, NVFP4_BLOCK), is_bf16=True)

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        generator = torch.Generator(device).manual_seed(0)
        data, scales = random_data.random_nvfp4(1, self.n, self.k, generator)
        return rotation([random_data.random_exact_tokens(self.m, self.k, generator), data[0], scales[0]])

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        return super().bind(library, sets) if library.is_ours else vllm_peers.marlin_nvfp4_linear(sets)


@dataclass(frozen=True)
class Experts(LayerCase):
    """From BF16 tokens to the weighted sum of their 8 experts, whose FP8 is in blocks of 128x128."""

    tokens: int
    experts: int
    hidden: int
    intermediate: int
    weights: Literal["fp8", "mxfp4", "nvfp4"] = "fp8"

    peers = ("triton", "marlin")

    def admits(self, library: Library) -> bool:
        return super().admits(library) and (self.weights == "fp8" or library.kind != "triton")

    @property
    def label(self) -> str:
        return f"{self.tokens}, {self.experts}x{self.hidden}x{self.intermediate}"

    @property
    def work(self) -> Work:
        counts, hidden, inner = (
            random_data.routed_counts(self.tokens, self.experts, _TOP_K),
            self.hidden,
            self.intermediate,
        )
        if self.weights in _FP4_BLOCKS:
            weights = _fp4_bytes(3 * hidden * inner * sum(map(bool, counts)), _FP4_BLOCKS[self.weights])
        else:
            weights = weight_bytes(counts, 2 * inner, hidden) + weight_bytes(counts, hidden, inner)
        return Work(6 * sum(counts) * hidden * inner, weights + 4 * self.tokens * hidden, self.weights == "nvfp4")

    def input_sets(self, device: torch.device) -> Sequence[Operands]:
        """The calls share the weights, and each is routed to other experts, so that few tokens find L2 cold."""
        generator = torch.Generator(device).manual_seed(0)
        draw = _DRAWS[self.weights]
        w13 = draw(self.experts, 2 * self.intermediate, self.hidden, generator)
        w2 = draw(self.experts, self.hidden, self.intermediate, generator)
        x = random_data.random_exact_tokens(self.tokens, self.hidden, generator)
        ids = random_data.uniform_routing(self.tokens, self.experts, _TOP_K).to(device)
        weights = random_data.random_topk_weights(self.tokens, _TOP_K, generator)
        return [(x, *w13, *w2, (ids + shift) % self.experts, weights) for shift in range(_ROUTINGS)]

    def bind(self, library: Library, sets: Sequence[Operands]) -> Binding:
        if library.is_ours:
            return Binding(lambda x, *rest: [anygemm.moe(x, rest[:2], rest[2:4], rest[4], rest[5])], sets)
        return vllm_peers.triton_experts(sets) if library.kind == "triton" else vllm_peers.marlin_experts(sets)

    def worst_error(self, operands: Operands, results: Operands) -> float:
        tokens = sample(self.tokens, _CHECKED_TOKENS)
        x, ids, weights = (operands[index][tokens] for index in (0, 5, 6))
        return ExpectedLayer(x, operands[1:3], operands[3:5], ids, weights).worst_error([results[0][tokens]])


def _fp4_bytes(values: int, block: int) -> int:
    return values // 2 + values // block


def _scaled_mm(x: torch.Tensor, x_scales: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor) -> Operands:
    return [torch._scaled_mm(x, weight.T, x_scales, scales.T, out_dtype=torch.bfloat16)]
