"""Take a layer of experts, by replacing its quantisation method before any kernel of the engine's lays out weights.

The engine still creates and loads the weights, routes the tokens, moves them between ranks, and applies shared experts,
the routed scaling factor and the all-reduce. The layer runs inside a custom op of its own, which is never traced.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.activations import Activation, SiTU, StepSwiGLU, SwiGLU
from anygemm.core.dtypes import UE8M0
from anygemm.core.integers import ceil_div
from anygemm.engines.vllm import releases, startup, workloads
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.experts import ExpertsFacts, Sizes, WeightFormat, refusal, scale_blocks
from anygemm.engines.vllm.loading import repeat_on_load
from anygemm.engines.vllm.modular_experts import AnygemmBatchedExperts, AnygemmExperts
from anygemm.experts.workspace import quantised_workspace_size
from anygemm.gemm.preparation import prepare

_FORMATS: dict[str, WeightFormat] = {
    "Fp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "Mxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",  # DeepSeek-V4's in later releases. It differs only in what Marlin would do.
}
_STEP_LIMIT = 7.0


class AnygemmMoEMethod(releases.ExpertsMethodBase):  # type: ignore[misc]
    supports_eplb = True  # Each call reads the layer's own parameters, in which an expert is one slice.

    def __init__(self, stock: Any, facts: ExpertsFacts) -> None:
        super().__init__(stock.moe)
        self._stock, self._facts = stock, facts
        self.weight_scale_name = getattr(stock, "weight_scale_name", "weight_scale")
        self._marks_padding = releases.must_mark_padding()
        self._used = quantised_workspace_size(*facts.sizes)
        # No less than vLLM's experts would reserve: another layer may count on that room once it cannot grow.
        tokens, top_k, _, hidden, intermediate = facts.sizes
        theirs = (
            tokens * top_k * (max(intermediate, hidden) + max(2 * intermediate, hidden)) * stock.moe.in_dtype.itemsize
        )
        self._reserved = max(self._used, 0 if stock.moe.use_ep else theirs)

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        if self._facts.format == "mxfp4":
            self._stock.create_weights(layer, **arguments)
            return
        (rows, _), (_, depth) = scale_blocks(self._facts)
        self._stock.weight_block_size, self._stock.weight_scale_refine = [rows, rows], None  # It would refuse or pad.
        self._stock.create_weights(layer, **arguments)
        _, _, experts, hidden, intermediate = self._facts.sizes
        w13_scales, w2_scales = self._scales(layer)
        w13_scales.data = w13_scales.new_ones(experts, 2 * intermediate // rows, ceil_div(hidden, BLOCK))
        w2_scales.data = w2_scales.new_ones(experts, ceil_div(hidden, BLOCK), ceil_div(intermediate, depth))
        repeat_on_load(w13_scales, -2, rows, intermediate * self._facts.tensor_ranks)
        repeat_on_load(w2_scales, -1, depth, intermediate * self._facts.tensor_ranks)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._facts.format == "mxfp4":
            for name in ("w13_weight", "w2_weight"):
                stored = getattr(layer, name).data
                data, scales = prepare((stored, getattr(layer, f"{name}_scale").data.view(UE8M0)))
                if data.data_ptr() != stored.data_ptr():
                    releases.replace_parameter(layer, name, data)
                releases.replace_parameter(layer, f"{name}_scale", scales)
        self.moe_quant_config = config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        dispatcher = releases.make_dispatcher(self.moe, config, routing_tables=tables, allow_new_interface=True)
        if dispatcher.activation_format == releases.BATCHED_FORMAT:
            limits = dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()
            self._experts: AnygemmExperts = AnygemmBatchedExperts(layer, self._facts, self.moe, config, *limits)
        else:
            self._experts = AnygemmExperts(layer, self._facts, self.moe, config)
        self.moe_kernel = releases.ModularKernel(dispatcher, self._experts)
        self._is_local = isinstance(dispatcher, releases.NoDispatch)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Only the all-to-all reads it, to tell whether to quantise the tokens that it sends."""
        describe = (
            releases.weight_only_quant_config if self._facts.deployment.is_weight_only else releases.fp8_quant_config
        )
        return describe(*self._scales(layer), block_shape=[BLOCK, BLOCK])

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> Any:
        if startup.compilers:
            startup.load_kernels()
        if self._is_local:
            # The modular kernel would quantise apart, and copy the result. It overlaps shared experts only with an
            # all-to-all, so here the caller runs them.
            memory = releases.current_workspace_manager().get_simultaneous(((self._reserved,), torch.uint8))[0]
            ids = releases.mark_padding(topk_ids.int()) if self._marks_padding else topk_ids
            return self._experts.run(x, topk_weights, ids, layer.expert_map, memory[: self._used])
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _scales(self, layer: Any) -> list[Any]:
        return [getattr(layer, f"{name}_{self.weight_scale_name}") for name in ("w13", "w2")]


for _class in (AnygemmMoEMethod, AnygemmExperts):
    if inspect.isabstract(_class):
        raise TypeError(f"{_class.__name__} needs {sorted(_class.__abstractmethods__)}")


def choose_experts(stock: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the layer's quantisation method."""
    workload = failure = None
    try:
        method = stock(layer, *args, **kwargs)
    except NotImplementedError as error:  # It has no kernel for the layer, and we may.
        with releases.with_whole_blocks():
            method, failure = stock(layer, *args, **kwargs), error
    try:
        facts = _describe(layer, method)
        reason = refusal(facts)
        workload = workloads.Experts(facts, layer.global_num_experts, layer._expert_map is not None)
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(layer.layer_name, error)
    if startup.decide("MoE", layer.layer_name, reason, workload):
        return AnygemmMoEMethod(method, facts)
    if failure:
        raise failure
    return method


def _describe(layer: Any, method: Any) -> ExpertsFacts:
    config, moe = releases.current_config(), layer.moe_config
    parallel = moe.moe_parallel_config
    all_to_all = releases.all_to_all(parallel)
    senders = max(parallel.dp_size * parallel.pcp_size, parallel.ep_size if all_to_all else 1)
    hidden = releases.dispatched_width(moe.hidden_dim, moe.in_dtype, parallel)
    backend = "--moe-backend" if moe.moe_backend != "auto" else None
    variable = releases.first_set("USE_DEEP_GEMM", "MOE_USE_DEEP_GEMM", "TEST_FORCE_FP8_MARLIN")
    facts = ExpertsFacts(
        Sizes(
            moe.max_num_tokens * senders,
            layer.top_k,
            moe.num_local_experts,
            hidden,
            moe.intermediate_size_per_partition,
        ),
        startup.describe_deployment()._replace(dtype=moe.in_dtype),
        format=_format(method),
        activation=_activation(layer),
        tensor_ranks=parallel.tp_size,
        all_to_all=all_to_all,
        is_elastic=config.parallel_config.enable_elastic_ep,
        has_lora=moe.is_lora_enabled,
        has_bias=moe.has_bias,
        weights_the_input=layer.apply_router_weight_on_input,
        has_own_class=type(layer) is not releases.RoutedExperts or type(method).__name__ not in _FORMATS,
        user_choice=backend or variable or releases.model_wide_choice(config),
    )
    if facts.deployment.is_weight_only and refusal(facts) is None:
        kernel = releases.stock_experts_kernel(method)
        return facts._replace(stock_kernel=kernel, user_choice=releases.marlin_choice(kernel))
    return facts


def _format(method: Any) -> WeightFormat | None:
    found = next((_FORMATS[base.__name__] for base in type(method).__mro__ if base.__name__ in _FORMATS), None)
    return None if found == "fp8" and list(method.weight_block_size or ()) != [BLOCK, BLOCK] else found


def _activation(layer: Any) -> Activation | str:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    is_plain = alpha in (None, 1) and not beta
    gate_bound, up_bound = releases.situ_parameters(layer.moe_config)
    if name == "silu" and is_plain:
        return SwiGLU(limit)
    if name == "swigluoai_uninterleave" and limit:
        return SwiGLU(limit, 1.0 if alpha is None else alpha, beta or 0.0)
    if name == "swiglustep" and is_plain and limit in (None, _STEP_LIMIT):
        return StepSwiGLU(_STEP_LIMIT)
    if name == "situ" and gate_bound:
        return SiTU(gate_bound, max(up_bound or 0.0, 0.0))
    return str(name) if is_plain else f"{name} with an alpha or a beta"
