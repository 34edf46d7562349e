"""Take a layer of experts, by replacing its quantisation method before any kernel of the engine's lays out weights.

The engine still creates and loads the weights, calls the router, moves tokens between ranks, and applies shared
experts, the routed scaling factor and the all-reduce. The layer runs in a custom op, which is never traced.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from anygemm.core.activations import Activation, projections
from anygemm.core.dtypes import NVFP4_WORDS
from anygemm.core.integers import ceil_div
from anygemm.engines.vllm import formats, releases, startup, weights, workloads
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.experts import ExpertsFacts, refusal, scale_blocks
from anygemm.engines.vllm.experts_layers import describe_experts
from anygemm.engines.vllm.loading import repeat_on_load
from anygemm.engines.vllm.modular_experts import WEIGHTS, AnygemmBatchedExperts, AnygemmExperts

_EXPONENT_OF_ONE = 127


class AnygemmMoEMethod(releases.ExpertsMethodBase):  # type: ignore[misc]
    supports_eplb = True  # Each call reads the layer's own parameters, in which an expert is one slice.

    def __init__(self, stock: Any, facts: ExpertsFacts) -> None:
        super().__init__(stock.moe)
        self._stock, self._facts = stock, facts
        self.weight_scale_name = getattr(stock, "weight_scale_name", "weight_scale")
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # The loaders read this and the next.
        self.use_global_sf = getattr(stock, "use_global_sf", False)
        self._marks_padding = releases.must_mark_padding()
        self._used = facts.workspace_size(facts.sizes.max_tokens)
        # No less than vLLM's experts would reserve: another layer may count on that room once it cannot grow.
        tokens, top_k, _, hidden, intermediate = facts.sizes
        theirs = (
            tokens * top_k * (max(intermediate, hidden) + max(2 * intermediate, hidden)) * stock.moe.in_dtype.itemsize
        )
        self._reserved = max(self._used, 0 if stock.moe.use_ep else theirs)
        # Its experts for gpt-oss on Hopper reserve none, and so share memory with the other layers' activations.
        self._reserves = facts.format != "gpt_oss" or facts.deployment.is_weight_only

    def maybe_roundup_sizes(self, hidden: int, _: int, *args: Any) -> Any:
        return super().maybe_roundup_sizes(hidden, self._facts.sizes.intermediate, *args)

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        if self._facts.format == "fp8_block":
            self._create_in_blocks(layer, arguments)
            return
        self._stock.create_weights(layer, **arguments)
        for names in (weights.Names.of(layer, weight) for weight in WEIGHTS):
            weights.mark_unloaded(layer, names)
            weights.clear_padding(layer, names)
            if self._facts.format == "gpt_oss":  # The last rank's padding is zeros, whose scales must not be extreme.
                getattr(layer, names.scales).data.fill_(_EXPONENT_OF_ONE)

    def _create_in_blocks(self, layer: Any, arguments: dict[str, Any]) -> None:
        (rows, _), (_, depth) = scale_blocks(self._facts)
        self._stock.weight_block_size, self._stock.weight_scale_refine = [rows, rows], None  # It would refuse or pad.
        self._stock.create_weights(layer, **arguments)
        _, _, experts, hidden, intermediate = self._facts.sizes
        w13_scales, w2_scales = self._scales(layer)
        w13_scales.data = w13_scales.new_ones(experts, layer.w13_weight.shape[1] // rows, ceil_div(hidden, BLOCK))
        w2_scales.data = w2_scales.new_ones(experts, ceil_div(hidden, BLOCK), ceil_div(intermediate, depth))
        repeat_on_load(w13_scales, -2, rows, intermediate * self._facts.tensor_ranks)
        repeat_on_load(w2_scales, -1, depth, intermediate * self._facts.tensor_ranks)

    def _lay_out(self, layer: Any) -> None:
        facts, (*_, hidden, intermediate) = self._facts, self._facts.sizes
        assert facts.format
        assert isinstance(facts.activation, Activation)
        fused = (intermediate,) * projections(facts.activation), (hidden,)
        for weight, parts, block in zip(WEIGHTS, fused, scale_blocks(facts), strict=True):
            names = weights.Names.of(layer, weight)
            data, scales = weights.lay_out(layer, names, facts.format, parts, block)
            if data.data_ptr() != getattr(layer, names.data).data_ptr():
                releases.replace_parameter(layer, names.data, data)
            is_unsigned = scales.dtype == NVFP4_WORDS  # EPLB could not send such words.
            releases.replace_parameter(layer, names.scales, scales.view(torch.int32) if is_unsigned else scales)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._facts.format != "fp8_block":
            self._lay_out(layer)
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
        keeps_floats = formats.keeps_floats(self._facts.format, self._facts.deployment)
        describe = releases.weight_only_quant_config if keeps_floats else releases.fp8_quant_config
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
            ids = releases.mark_padding(topk_ids.int()) if self._marks_padding else topk_ids
            return self._experts.run(x, topk_weights, ids, layer.expert_map, self._workspace())
        return self.moe_kernel.apply(
            x,
            *(data for data, _ in self._experts.weights()),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _workspace(self) -> Any:
        if not self._reserves:
            return None
        return releases.current_workspace_manager().get_simultaneous(((self._reserved,), torch.uint8))[0][: self._used]

    def _scales(self, layer: Any) -> list[Any]:
        return [getattr(layer, f"{name}_{self.weight_scale_name}") for name in ("w13", "w2")]


class AnygemmModelOptMoEMethod(AnygemmMoEMethod):
    """The engine's loader knows ModelOpt's tensors by the name of the method's class."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return self._facts.format == "nvfp4"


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
        facts = describe_experts(layer, method)
        reason = refusal(facts)
        workload = workloads.Experts(facts, layer.global_num_experts, layer._expert_map is not None)
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(layer.layer_name, error)
    if startup.decide("MoE", layer.layer_name, reason, workload):
        return (AnygemmModelOptMoEMethod if "ModelOpt" in type(method).__name__ else AnygemmMoEMethod)(method, facts)
    if failure:
        raise failure
    return method
