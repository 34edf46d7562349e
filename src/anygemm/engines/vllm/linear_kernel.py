"""Take a block-FP8 linear layer, by replacing the kernel in its FP8 method.

The method itself stays, and so do the weight and scales as they are stored, as much else in the engine reads those.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from anygemm.engines.vllm import formats, releases, sparse, startup, workloads
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.linear import LinearFacts, refusal
from anygemm.engines.vllm.loading import repeat_on_load
from anygemm.gemm.functions import linear

_CONTEXT_ROWS = 1 << 17  # MLA expands a cached context by kv_b_proj, in chunks that outgrow a batch.


def _linear(
    x: torch.Tensor,
    x_scales: torch.Tensor | None,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None = None,
    weight_only: bool = False,
) -> torch.Tensor:
    if startup.compilers:
        startup.load_kernels()
    if x_scales is not None:
        return linear((x, x_scales), (weight, scales), bias, out_dtype=dtype)
    with formats.weight_only(weight_only):
        return linear(x, (weight, scales), bias)


def _fake_linear(
    x: torch.Tensor, x_scales: Any, weight: torch.Tensor, _: Any, __: Any, dtype: Any = None, *___: Any
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=x.dtype if x_scales is None else dtype)


# `linear` traces by itself, but through an op that decodes its options in each call.
_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define(
    "engine_linear(Tensor x, Tensor? x_scales, Tensor weight, Tensor scales, Tensor? bias, ScalarType? dtype=None, "
    "bool weight_only=False) -> Tensor"
)
_library.impl("engine_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("anygemm::engine_linear", _fake_linear, lib=_library)


def multiply(*arguments: Any) -> torch.Tensor:
    """They are those of `_linear`, whose `dtype` is the result's for FP8 tokens."""
    return (torch.ops.anygemm.engine_linear if torch.compiler.is_compiling() else _linear)(*arguments)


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


def runs(stock: Callable[..., None], method: Any, layer: Any) -> bool:
    """Other methods borrow or extend these, to load weights that they then transform."""
    outer = layer.quant_method if isinstance(layer, releases.LinearLayer) else None
    inner = getattr(layer, "scheme", None) if type(outer).__name__ == "CompressedTensorsLinearMethod" else outer
    return inner is method and stock.__qualname__.startswith(f"{type(method).__name__}.")


def decide(given: Mapping[str, Any], with_format: Callable[[LinearFacts], LinearFacts]) -> workloads.Linear | None:
    """The layer's workload, if it is taken. `given` are the arguments of its `create_weights`."""
    layer, workload = given["layer"], None
    try:
        config = releases.current_config()
        facts = with_format(_describe(config, given))
        if (reason := refusal(facts)) is None:
            tokens = max(config.scheduler_config.max_num_batched_tokens, _CONTEXT_ROWS * facts.is_absorbed)
            adds_bias = layer.has_bias and not layer.skip_bias_add and not (facts.split == "k" and layer.tp_rank)
            workload = workloads.Linear.of(facts, tokens, bool(adds_bias))
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(layer.prefix, error)
    if not startup.decide("linear", layer.prefix, reason, workload):
        return None
    startup.unused.add(layer.prefix)
    return workload


def _describe(config: Any, given: Mapping[str, Any]) -> LinearFacts:
    layer, parts, k = given["layer"], tuple(given["output_partition_sizes"]), given["input_size_per_partition"]
    whole_k, whole_n = given.get("input_size", layer.input_size), given.get("output_size", layer.output_size)
    variable = releases.first_set("DISABLED_KERNELS", "TEST_FORCE_FP8_MARLIN")
    deployment = startup.describe_deployment()._replace(dtype=given["params_dtype"])
    return LinearFacts(
        parts,
        k,
        deployment,
        split="k" if k != whole_k else "n" if sum(parts) != whole_n else None,
        is_mamba_input=layer.prefix.endswith(".in_proj"),
        is_batched=deployment.architecture in sparse.V4 and layer.prefix.endswith(".wo_a"),
        is_absorbed=layer.prefix.endswith("kv_b_proj"),
        user_choice=variable or releases.model_wide_choice(config),
    )


def _with_block(method: Any, facts: LinearFacts) -> LinearFacts:
    is_known = list(method.weight_block_size) == [BLOCK, BLOCK]
    choice = releases.linear_choice("fp8_block") or facts.user_choice
    facts = facts._replace(format="fp8_block" if is_known else None, user_choice=choice)
    if facts.deployment.is_weight_only and not facts.is_batched and refusal(facts) is None:
        kernel = releases.stock_linear_kernel(sum(facts.parts), facts.k, facts.deployment.dtype)
        return facts._replace(stock_kernel=kernel, user_choice=releases.marlin_choice(kernel))
    return facts
