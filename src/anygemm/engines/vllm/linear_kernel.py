"""Take a linear layer, by replacing the kernel in its FP8 method.

The method itself stays, and so do the weight and scales as they are stored, as much else in the engine reads those.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from anygemm.engines.vllm import releases, sparse, startup, workloads
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.linear import LinearFacts, refusal, scale_block
from anygemm.engines.vllm.loading import repeat_on_load
from anygemm.gemm.functions import linear

_CONTEXT_ROWS = 1 << 17  # MLA expands a cached context by kv_b_proj, in chunks that outgrow a batch.


def _linear(x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if startup.compilers:
        startup.load_kernels()
    return linear(x, (weight, scales), bias)


# `linear` traces by itself, but through an op that decodes its options in each call.
_library = torch.library.Library("anygemm", "FRAGMENT")
_library.define("engine_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias) -> Tensor")
_library.impl("engine_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake(
    "anygemm::engine_linear", lambda x, weight, *_: x.new_empty((*x.shape[:-1], weight.shape[0])), lib=_library
)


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
        run = torch.ops.anygemm.engine_linear if torch.compiler.is_compiling() else _linear
        return run(x, layer.weight, getattr(layer, self._scale_name), bias)


if inspect.isabstract(AnygemmLinearKernel):
    raise TypeError(f"a linear kernel needs {sorted(AnygemmLinearKernel.__abstractmethods__)}")


def create_linear_weights(stock: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    """`method` is an FP8 linear method, or compressed-tensors' FP8 scheme."""
    given = inspect.signature(stock).bind(method, *args, **kwargs).arguments
    layer = given["layer"]
    workload = _decide(method, layer, given) if _runs(method, layer) else None
    if workload is None:
        stock(method, *args, **kwargs)
        return
    method.weight_block_size = list(workload.block)
    stock(method, *args, **kwargs)
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    for dim, block in enumerate(workload.block):
        repeat_on_load(getattr(layer, scale_name), dim, block)
    method.fp8_linear = AnygemmLinearKernel(method.fp8_linear.config, scale_name, workload.max_tokens)
    startup.unused.add(layer.prefix)
    method.use_marlin = False
    # With this flag, MLA reads kv_b_proj by running it. Without, it dequantises directly, but only whole blocks.
    method.use_deep_gemm = bool(workload.n % workload.block[0] or workload.k % workload.block[1])
    vars(layer).pop("_input_quant_key", None)  # It asks the norm before for tokens that are already quantised.


def _runs(method: Any, layer: Any) -> bool:
    """Other methods borrow these to load weights that they then transform."""
    outer = layer.quant_method if isinstance(layer, releases.LinearLayer) else None
    if type(outer).__name__ == "CompressedTensorsLinearMethod":
        return getattr(layer, "scheme", None) is method
    return outer is method and type(method) is releases.Fp8LinearMethod


def _decide(method: Any, layer: Any, given: Mapping[str, Any]) -> workloads.Linear | None:
    """The layer's workload, if it is taken."""
    name, workload = layer.prefix, None
    try:
        config = releases.current_config()
        facts = _describe(method, config, given)
        reason = refusal(facts)
        tokens = max(config.scheduler_config.max_num_batched_tokens, _CONTEXT_ROWS * name.endswith("kv_b_proj"))
        adds_bias = layer.has_bias and not layer.skip_bias_add and not (facts.split == "k" and layer.tp_rank)
        sizes = sum(facts.parts), facts.k, scale_block(facts)
        workload = workloads.Linear(tokens, *sizes, facts.deployment.dtype, bool(adds_bias))
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(name, error)
    return workload if startup.decide("linear", name, reason, workload) else None


def _describe(method: Any, config: Any, given: Mapping[str, Any]) -> LinearFacts:
    parts, k = tuple(given["output_partition_sizes"]), given["input_size_per_partition"]
    backend = "--linear-backend" if releases.linear_backend(config) != "auto" else None
    variable = releases.first_set("DISABLED_KERNELS", "TEST_FORCE_FP8_MARLIN")
    deployment = startup.describe_deployment()._replace(dtype=given["params_dtype"])
    facts = LinearFacts(
        parts,
        k,
        deployment,
        split="k" if k != given["input_size"] else "n" if sum(parts) != given["output_size"] else None,
        is_block_fp8=list(method.weight_block_size or ()) == [BLOCK, BLOCK],
        is_mamba_input=given["layer"].prefix.endswith(".in_proj"),
        is_batched=deployment.architecture in sparse.V4 and given["layer"].prefix.endswith(".wo_a"),
        user_choice=backend or variable or releases.model_wide_choice(config),
    )
    if deployment.is_weight_only and not facts.is_batched and refusal(facts) is None:
        kernel = releases.stock_linear_kernel(sum(parts), k, deployment.dtype)
        return facts._replace(stock_kernel=kernel, user_choice=releases.marlin_choice(kernel))
    return facts
