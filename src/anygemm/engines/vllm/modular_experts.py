"""Our experts as the engine's modular kernel runs them, between an all-to-all's dispatch and its combine."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.activations import Activation
from anygemm.core.dtypes import NVFP4_WORDS
from anygemm.core.formats import Pair
from anygemm.core.integers import ceil_div
from anygemm.engines.vllm import formats, releases
from anygemm.engines.vllm.batched import run_batched
from anygemm.engines.vllm.experts import ID_DTYPE, WEIGHT_DTYPE, ExpertsFacts
from anygemm.engines.vllm.weights import Names
from anygemm.experts.layer import moe

Shapes = tuple[tuple[int, ...], ...]  # Two workspaces and the result, which overlaps the first.

WEIGHTS = ("w13_weight", "w2_weight")


@functools.cache
def _workspace_sizes(facts: ExpertsFacts) -> Callable[[int], int]:
    """Layers that are alike share one small cache, as it gains an entry for each new number of tokens."""
    return functools.lru_cache(512)(facts.workspace_size)


class AnygemmExperts(releases.ModularExperts):  # type: ignore[misc]
    """For tokens that arrive in rows, with their experts' global ids."""

    def __init__(self, layer: Any, facts: ExpertsFacts, *args: Any) -> None:
        super().__init__(*args)
        assert isinstance(facts.activation, Activation)
        self._layer, self._sizes, self._activation = weakref.proxy(layer), facts.sizes, facts.activation
        assert facts.format
        self._names = [Names.of(layer, weight) for weight in WEIGHTS]
        self._is_interleaved, self._is_nvfp4 = facts.is_interleaved, facts.format == "nvfp4"
        self._has_bias = facts.has_bias and hasattr(layer, "w13_bias")
        self._weight_only = formats.needs_weight_only_setting(facts.format, facts.deployment)
        self._workspace_size = _workspace_sizes(facts)

    @staticmethod
    def _supports_current_device(*_: Any) -> bool:
        return True

    # The engine's selectors never see this class. `refusal` has decided.
    _supports_no_act_and_mul = _supports_quant_scheme = _supports_current_device
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = _supports_current_device

    @staticmethod
    def activation_format() -> Any:
        return releases.STANDARD_FORMAT

    def finalize_weight_and_reduce_impl(self) -> Any:
        return releases.AlreadyReduced()

    def workspace_shapes(self, tokens: int, *_: Any) -> Shapes:
        scratch = ceil_div(self._workspace_size(tokens), self.moe_config.in_dtype.itemsize)
        return (0,), (scratch,), (tokens, self._sizes.hidden)

    def apply(self, **given: Any) -> None:
        tokens, scales, workspace = given["hidden_states"], given["a1q_scale"], given["workspace2"].view(torch.uint8)
        x = tokens if scales is None else (tokens, scales)
        self.run(x, given["topk_weights"], given["topk_ids"], given["expert_map"], workspace, given["output"])

    def run(
        self,
        x: torch.Tensor | Pair,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None,
        workspace: torch.Tensor | None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        ids, weights = topk_ids.to(ID_DTYPE).contiguous(), topk_weights.to(WEIGHT_DTYPE).contiguous()
        layer, (w13, w2) = self._layer, self.weights()
        with formats.weight_only(self._weight_only):
            return moe(
                x,
                w13,
                w2,
                ids,
                weights,
                expert_map,
                activation=self._activation,
                interleaved=self._is_interleaved,
                w13_bias=layer.w13_bias if self._has_bias else None,
                w2_bias=layer.w2_bias if self._has_bias else None,
                workspace=workspace,
                out=out,
            )

    def weights(self) -> tuple[Pair, Pair]:
        """Read in each call, as reloading may replace them."""
        layer, (first, second) = self._layer, self._names
        w13, w2 = getattr(layer, first.scales), getattr(layer, second.scales)
        if self._is_nvfp4:
            w13, w2 = w13.view(NVFP4_WORDS), w2.view(NVFP4_WORDS)
        return (getattr(layer, first.data), w13), (getattr(layer, second.data), w2)


class AnygemmBatchedExperts(AnygemmExperts):
    """For tokens that arrive in a matrix for each expert."""

    @staticmethod
    def activation_format() -> Any:
        return releases.BATCHED_FORMAT

    def finalize_weight_and_reduce_impl(self) -> Any:
        return releases.ReducedByCombine()

    def workspace_shapes(self, capacity: int, *_: Any) -> Shapes:
        sizes = self._sizes
        return (sizes.experts, capacity, 2 * sizes.intermediate), (0,), (sizes.experts, capacity, sizes.hidden)

    def apply(self, **given: Any) -> None:
        x = given["hidden_states"], given["a1q_scale"]
        counts = given["expert_tokens_meta"].expert_num_tokens[: self._sizes.experts]
        # As if every rank had sent as many tokens as this one, which holds in a CUDA graph.
        rows = max(given["topk_ids"].numel(), self._sizes.top_k) * self.num_dispatchers / given["global_num_experts"]
        run_batched(x, *self.weights(), counts, rows, self._activation, given["workspace13"], given["output"])
