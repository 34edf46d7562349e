"""All that the plug-in knows of vLLM 0.26.

It replaces the pluggable layer that holds the routed experts. vLLM still loads the weights, routes the tokens, and
applies shared experts, the routed scaling factor and the all-reduce, so a layer that is left runs as it would without
us. The layer runs inside a custom op of vLLM's, which `torch.compile` does not trace.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts as StockExperts
from vllm.v1.worker.workspace import current_workspace_manager

from anygemm.engines.vllm.experts import BLOCK, ID_DTYPE, WEIGHT_DTYPE, ExpertsFacts, Sizes, refusal
from anygemm.engines.vllm.summary import summarise
from anygemm.engines.vllm.warmup import prepare_kernels
from anygemm.experts.layer import moe
from anygemm.experts.workspace import moe_workspace_size
from anygemm.runtime.backends import describe_device

logger = init_logger("vllm.anygemm")  # vLLM shows only its own loggers' information.

_STEERING_VARIABLES = ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")

_undecided: "weakref.WeakKeyDictionary[RoutedExperts, None]" = weakref.WeakKeyDictionary()  # In order of creation.


class _Workspace(NamedTuple):
    """Bytes of the scratch memory that vLLM shares between its layers."""

    used: int
    reserved: int


def attach() -> None:
    StockExperts.register_oot(RoutedExperts)


class RoutedExperts(StockExperts):  # type: ignore[misc]
    """It keeps the name of its base, by which quantisation configs match their targets."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        offload = get_current_vllm_config().offload_config
        self.anygemm_is_offloaded = bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)
        self.anygemm_workspace: _Workspace | None = None  # None unless the layer is taken.
        _undecided[self] = None

    def forward_modular(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> Any:
        if self in _undecided:
            _decide_all(x.device)
        if self.anygemm_workspace is None:
            return super().forward_modular(x, topk_weights, topk_ids, shared_experts, shared_experts_input)
        # Shared experts are passed only to be overlapped with an all-to-all. With none, the caller runs them.
        return moe(
            x,
            (self.w13_weight, self.w13_weight_scale_inv),
            (self.w2_weight, self.w2_weight_scale_inv),
            topk_ids.to(ID_DTYPE).contiguous(),
            topk_weights.to(WEIGHT_DTYPE).contiguous(),
            workspace=_borrow(self.anygemm_workspace),
        )

    def forward_monolithic(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self in _undecided:
            _decide_all(x.device)
        return super().forward_monolithic(x, *args, **kwargs)


def _decide_all(device: torch.device) -> None:
    """The first forward pass profiles memory. By then every model is loaded, and no graph has been captured."""
    layers = list(_undecided)
    _undecided.clear()
    failures: dict[Sizes, str] = {}
    logger.info_once(summarise([(layer.layer_name, _take(layer, device, failures)) for layer in layers]))


def _take(layer: RoutedExperts, device: torch.device, failures: dict[Sizes, str]) -> str | None:
    """Take the layer, or return why not. Kernels that have failed for one layer are not tried for the next."""
    sizes = _sizes(layer)
    try:
        facts = _describe(layer, device)
        if reason := refusal(facts) or failures.get(sizes):
            return reason
        prepare_kernels(sizes, facts.gpu, device)
        workspace = _size_workspace(layer)
        _borrow(workspace)  # It may grow only until the graphs are captured.
    except Exception as error:
        if sizes not in failures:
            logger.warning("anygemm could not take %s", layer.layer_name, exc_info=True)
        return failures.setdefault(sizes, f"preparing them raised {type(error).__name__}")
    layer.anygemm_workspace = workspace
    return None


def _sizes(layer: RoutedExperts) -> Sizes:
    return Sizes(
        max_tokens=layer.moe_config.max_num_tokens,
        top_k=layer.top_k,
        experts=layer.local_num_experts,
        hidden=layer.hidden_size,
        intermediate=layer.intermediate_size_per_partition,
    )


def _describe(layer: RoutedExperts, device: torch.device) -> ExpertsFacts:
    # Not at the top: it imports the package that is still being imported when the plug-in attaches.
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    config, method = layer.moe_config, layer.quant_method
    parallel = config.moe_parallel_config
    is_fp8 = type(method) is Fp8MoEMethod  # A subclass may store or compute anything.
    is_modified = any(each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta))
    is_split = parallel.use_ep or max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1
    return ExpertsFacts(
        _sizes(layer),
        describe_device(device),
        is_block_fp8=is_fp8 and list(method.weight_block_size or ()) == [BLOCK, BLOCK],
        dtype=config.in_dtype,
        activation=layer.activation.value + (" with a clamp, alpha or beta" if is_modified else ""),
        has_lora=config.is_lora_enabled,
        has_bias=config.has_bias,
        weights_the_input=layer.apply_router_weight_on_input,
        is_parallel_beyond_tp=is_split or parallel.enable_eplb or layer.expert_map is not None,
        is_offloaded=layer.anygemm_is_offloaded,
        user_choice=_user_choice(config),
        stock_backend=method.fp8_backend.value if is_fp8 else type(method).__name__,
    )


def _user_choice(config: Any) -> str | None:
    if config.moe_backend != "auto":
        return "--moe-backend"
    if envs.VLLM_MOE_SKIP_PADDING:
        return "VLLM_MOE_SKIP_PADDING"
    return next(filter(envs.is_set, _STEERING_VARIABLES), None)


def _size_workspace(layer: RoutedExperts) -> _Workspace:
    """Reserve no less than vLLM's experts would: another layer may count on that room once it cannot grow."""
    tokens, top_k, experts, hidden, intermediate = sizes = _sizes(layer)
    *scratch, _ = layer.quant_method.moe_kernel.fused_experts.workspace_shapes(
        tokens, 2 * intermediate, hidden, top_k, experts, experts, None, layer.activation
    )
    used = moe_workspace_size(*sizes)
    return _Workspace(used, max(used, sum(map(math.prod, scratch)) * layer.moe_config.in_dtype.itemsize))


def _borrow(workspace: _Workspace) -> torch.Tensor:
    memory: torch.Tensor = current_workspace_manager().get_simultaneous(((workspace.reserved,), torch.uint8))[0]
    return memory[: workspace.used]
