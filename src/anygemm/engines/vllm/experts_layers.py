"""Describe one of the engine's layers of experts, from the layer and the method that the engine chose for it."""

from dataclasses import astuple
from typing import Any

from anygemm.core.activations import (
    UNGATED_FUNCTIONS,
    Activation,
    GeGLU,
    SiTU,
    StepSwiGLU,
    SwiGLU,
    Ungated,
)
from anygemm.core.integers import align
from anygemm.engines.vllm import formats, releases, startup
from anygemm.engines.vllm.deployment import BLOCK
from anygemm.engines.vllm.experts import ExpertsFacts, Sizes, refusal
from anygemm.engines.vllm.formats import FormatName
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK

# Those of block FP8 also serve scales for each row or tensor.
_FORMATS: dict[str, FormatName] = {
    "Fp8MoEMethod": "fp8_block",
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8_block",
    "ModelOptFp8MoEMethod": "fp8_tensor",
    "CompressedTensorsW8A8Mxfp8MoEMethod": "mxfp8",
    "ModelOptMxFp8FusedMoE": "mxfp8",
    "CompressedTensorsW4A4Nvfp4MoEMethod": "nvfp4",
    "ModelOptNvFp4FusedMoE": "nvfp4",
    "Mxfp4MoEMethod": "mxfp4",
    "MarlinMxfp4MoEMethod": "mxfp4",  # DeepSeek-V4's in later releases. It differs only in what Marlin would do.
    "CompressedTensorsW4A4Mxfp4MoEMethod": "compressed_mxfp4",
    "PackedMxfp4MoEMethod": "compressed_mxfp4",  # In later releases, where the tokens are not to be quantised.
    "GptOssMxfp4MoEMethod": "gpt_oss",
}
_STEP_LIMIT = 7.0
_GPT_OSS = SwiGLU(clamp=7.0, alpha=1.702, beta=1.0)
_GELUS = {"gelu": GeGLU(), "gelu_tanh": GeGLU("tanh")}
_UNGATED = {f"{function}_no_mul": Ungated(function) for function in UNGATED_FUNCTIONS}


def describe_experts(layer: Any, method: Any) -> ExpertsFacts:
    config, moe = releases.current_config(), layer.moe_config
    parallel = moe.moe_parallel_config
    all_to_all = releases.all_to_all(parallel)
    senders = max(parallel.dp_size * parallel.pcp_size, parallel.ep_size if all_to_all else 1)
    hidden = releases.dispatched_width(moe.hidden_dim, moe.in_dtype, parallel)
    backend = "--moe-backend" if moe.moe_backend != "auto" else None
    variable = releases.first_set("USE_DEEP_GEMM", "MOE_USE_DEEP_GEMM", "TEST_FORCE_FP8_MARLIN")
    stored, intermediate = _format(method), moe.intermediate_size_per_partition
    layer_classes = [releases.RoutedExperts.__name__]
    if stored == "gpt_oss":  # Its loader gives each rank whole blocks, and in later releases is in a class of its own.
        intermediate = align(intermediate, MX_BLOCK)
        layer_classes.append("GptOssRoutedExperts")
    facts = ExpertsFacts(
        Sizes(moe.max_num_tokens * senders, layer.top_k, moe.num_local_experts, hidden, intermediate),
        startup.describe_deployment()._replace(dtype=moe.in_dtype),
        format=stored,
        activation=_activation(layer),
        tensor_ranks=parallel.tp_size,
        all_to_all=all_to_all,
        is_elastic=config.parallel_config.enable_elastic_ep,
        has_lora=moe.is_lora_enabled,
        has_bias=moe.has_bias,
        is_interleaved=layer.activation.value == "swigluoai",
        weights_the_input=layer.apply_router_weight_on_input,
        has_own_class=type(layer).__name__ not in layer_classes or type(method).__name__ not in _FORMATS,
        user_choice=backend or variable or releases.model_wide_choice(config),
    )
    if formats.keeps_floats(stored, facts.deployment) and refusal(facts) is None:
        kernel = releases.stock_experts_kernel(method)
        facts = facts._replace(user_choice=releases.marlin_choice(kernel))
        return facts._replace(stock_kernel=kernel) if facts.deployment.is_weight_only else facts
    return facts


def _format(method: Any) -> FormatName | None:
    found = next((_FORMATS[base.__name__] for base in type(method).__mro__ if base.__name__ in _FORMATS), None)
    if found == "nvfp4":
        group = getattr(method, "group_size", None) or method.quant_config.group_size
        return found if group == NVFP4_BLOCK else None
    if found != "fp8_block":
        return found
    if method.weight_block_size:
        return found if list(method.weight_block_size) == [BLOCK, BLOCK] else None
    return "fp8_rows" if hasattr(method, "weight_quant") and method.weight_quant.strategy == "channel" else "fp8_tensor"


def _activation(layer: Any) -> Activation | str:
    name, limit, alpha, beta = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    is_plain = alpha in (None, 1) and not beta
    gate_bound, up_bound = releases.situ_parameters(layer.moe_config)
    if name == "silu" and is_plain:
        return SwiGLU(limit)
    if name == "swigluoai" and all(
        given in (None, usual) for given, usual in zip((limit, alpha, beta), astuple(_GPT_OSS), strict=True)
    ):
        return _GPT_OSS
    if name in _GELUS | _UNGATED and is_plain:
        return f"{name} with a limit" if limit else (_GELUS | _UNGATED)[name]
    if name == "swigluoai_uninterleave" and limit:
        return SwiGLU(limit, 1.0 if alpha is None else alpha, beta or 0.0)
    if name == "swiglustep" and is_plain and limit in (None, _STEP_LIMIT):
        return StepSwiGLU(_STEP_LIMIT)
    if name == "situ" and gate_bound:
        return SiTU(gate_bound, max(up_bound or 0.0, 0.0))
    return str(name) if is_plain else f"{name} with an alpha or a beta"
