"""Take a block-FP8 linear layer, by replacing the kernel in its FP8 method.

The method itself stays, and so do the weight and scales as they are stored, as much else in the engine reads those.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from anygemm.engines.vllm import releases, startup, workloads
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.linear import LinearFacts, refusal
from anygemm.engines.vllm.linear_layers import decide, runs
from anygemm.engines.vllm.linear_op import multiply
from anygemm.engines.vllm.loading import repeat_on_load


class AnygemmLinearKernel(releases.LinearKernel):  # type: ignore[misc]
    def __init__(self, config: Any, scale_name: str, max_tokens: int) -> None:
        super().__init__(config)
        self._scale_name, self._max_tokens = scale_name, max_tokens

    @classmethod
    def is_supported(cls, *_: Any) -> tuple[bool, None]:
        return True, None

    can_implement = is_supported  # `refusal` has decided.

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def _get_layer_params(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return layer.weight, getattr(layer, self._scale_name)

    def process_weights_after_loading(self, layer: Any) -> None:
        startup.unused.discard(layer.prefix)
        weight, scales = (parameter.data for parameter in self._get_layer_params(layer))
        scales = scales.float()  # UE8M0 widens exactly.
        if getattr(layer, "is_bmm", False):
            weight, scales = (part.view(layer.bmm_batch_size, -1, part.shape[-1]) for part in (weight, scales))
            startup.compile_soon(workloads.BatchedLinear(self._max_tokens, *weight.shape))
        # As in vLLM's kernels, this also swaps the loader's tensor subclasses for plain ones, which Dynamo can trace.
        releases.replace_parameter(layer, "weight", weight)
        releases.replace_parameter(layer, self._scale_name, scales)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **_: Any) -> Any:
        return multiply(x, None, layer.weight, getattr(layer, self._scale_name), bias)


if inspect.isabstract(AnygemmLinearKernel):
    raise TypeError(f"a linear kernel needs {sorted(AnygemmLinearKernel.__abstractmethods__)}")


def replace_kernel(stock: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    """`method` is an FP8 linear method, or compressed-tensors' FP8 scheme."""
    given = inspect.signature(stock).bind(method, *args, **kwargs).arguments
    layer = given["layer"]
    workload = decide(given, functools.partial(_with_block, method)) if runs(stock, method, layer) else None
    if workload is None:
        stock(method, *args, **kwargs)
        return
    method.weight_block_size = list(workload.block)
    stock(method, *args, **kwargs)
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    for dim, block in enumerate(workload.block):
        repeat_on_load(getattr(layer, scale_name), dim, block)
    method.fp8_linear = AnygemmLinearKernel(method.fp8_linear.config, scale_name, workload.max_tokens)
    method.use_marlin = False
    # With this flag, MLA reads kv_b_proj by running it. Without, it dequantises directly, but only whole blocks.
    method.use_deep_gemm = bool(workload.n % workload.block[0] or workload.k % workload.block[1])
    releases.stop_asking_for_fp8(layer)


def _with_block(method: Any, facts: LinearFacts) -> LinearFacts:
    is_known = list(method.weight_block_size) == [BLOCK, BLOCK]
    choice = releases.linear_choice("fp8_block") or facts.user_choice
    facts = facts._replace(format="fp8_block" if is_known else None, user_choice=choice)
    if facts.deployment.is_weight_only and not facts.is_batched and refusal(facts) is None:
        kernel = releases.stock_linear_kernel(sum(facts.parts), facts.k, facts.deployment.dtype)
        return facts._replace(stock_kernel=kernel, user_choice=releases.marlin_choice(kernel))
    return facts
