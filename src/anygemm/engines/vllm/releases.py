"""All that the plug-in imports from the engine, and all that differs between its releases.

Differences are told by what a release has and not by its number, so that those between the tested ones work too.
Importing this module fails if a name is gone, or a function has lost a parameter that the plug-in passes.
"""

import contextlib
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

from anygemm.engines.vllm.deployment import CUTLASS, MARLIN
from anygemm.engines.vllm.formats import FormatName
from anygemm.engines.vllm.plugin import package

NAME = {"vllm": "vLLM", "aphrodite": "Aphrodite"}[package]
_MOE, _QUANTIZATION = "model_executor.layers.fused_moe", "model_executor.layers.quantization"


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{package}.{module}"), name)


def _require(function: Any, parameters: str) -> None:
    if lost := set(parameters.split()) - inspect.signature(function).parameters.keys():
        raise TypeError(f"{function.__qualname__} takes no {', '.join(sorted(lost))}")


_envs = importlib.import_module(f"{package}.envs")
_forward_context = importlib.import_module(f"{package}.forward_context")

logger = _find("logger", "init_logger")(f"{package}.anygemm")  # It shows only its own loggers' information.
current_config = _find("config", f"get_current_{package}_config")
compile_factors = _envs.environment_variables  # Each function's result is hashed into the compile cache's key.
replace_parameter = _find("model_executor.utils", "replace_parameter")
current_workspace_manager = _find("v1.worker.workspace", "current_workspace_manager")

LinearLayer = _find("model_executor.layers.linear", "LinearBase")
LinearMethodBase = _find("model_executor.layers.linear", "LinearMethodBase")
LinearKernel = _find("model_executor.kernels.linear.base", "MMLinearKernel")
_create_fp8_weights = _find(f"{_QUANTIZATION}.fp8", "Fp8LinearMethod").create_weights
_require(_create_fp8_weights, "layer input_size_per_partition output_partition_sizes input_size output_size")
_choose_linear_kernel = _find("model_executor.kernels.linear", "init_fp8_linear_kernel")
_BLOCK_FP8_KEYS = {
    "activation_quant_key": _find(f"{_QUANTIZATION}.utils.quant_utils", "kFp8Dynamic128Sym"),
    "weight_quant_key": _find(f"{_QUANTIZATION}.utils.quant_utils", "kFp8Static128BlockSym"),
}
_require(_choose_linear_kernel, "activation_quant_key weight_quant_key weight_shape input_dtype out_dtype")

RoutedExperts = _find(f"{_MOE}.routed_experts", "RoutedExperts")
ExpertsMethodBase = _find(f"{_MOE}.fused_moe_method_base", "FusedMoEMethodBase")
ModularExperts = _find(f"{_MOE}.modular_kernel", "FusedMoEExpertsModular")
ModularKernel = _find(f"{_MOE}.modular_kernel", "FusedMoEKernel")
NoDispatch = _find(f"{_MOE}.prepare_finalize.no_dp_ep", "MoEPrepareAndFinalizeNoDPEPModular")
AlreadyReduced = _find(f"{_MOE}.topk_weight_and_reduce", "TopKWeightAndReduceNoOP")
ReducedByCombine = _find(f"{_MOE}.topk_weight_and_reduce", "TopKWeightAndReduceDelegate")
make_dispatcher = _find(f"{_MOE}.all2all_utils", "maybe_make_prepare_finalize")
dispatched_width = _find(f"{_MOE}.all2all_utils", "maybe_roundup_layer_hidden_size")
fp8_quant_config = _find(f"{_MOE}.config", "fp8_w8a8_moe_quant_config")
weight_only_quant_config = _find(f"{_MOE}.config", "fp8_w8a16_moe_quant_config")
_require(RoutedExperts._get_quant_method, "prefix quant_config moe_config")
_require(RoutedExperts._expert_routing_tables, "self")
_require(RoutedExperts.weight_loader, "param loaded_weight")
_require(ExpertsMethodBase.apply, "layer x topk_weights topk_ids shared_experts shared_experts_input")
_require(ModularExperts.apply, "output hidden_states topk_weights topk_ids expert_map a1q_scale workspace13 workspace2")
_require(ModularKernel.apply, "global_num_experts apply_router_weight_on_input shared_experts shared_experts_input")
_require(make_dispatcher, "routing_tables allow_new_interface")

_formats = _find(f"{_MOE}.modular_kernel", "FusedMoEActivationFormat")
BATCHED_FORMAT = _formats.BatchedExperts
STANDARD_FORMAT = getattr(_formats, "PaddedStandard", _formats.Standard)  # The first also admits rows with ids of -1.

# In later releases, each row of the indexer's prefill logits starts at column 0.
COMPRESSES_LOGITS = "max_seqlen_k" in inspect.signature(_find("utils.deep_gemm", "fp8_fp4_mqa_logits")).parameters

# Later releases' routers mark the padding. Earlier ones leave that to the modular kernel, which one rank does not need.
_SKIP_PADDING = f"{package.upper()}_MOE_SKIP_PADDING"
_KERNEL_SKIPS_PADDING = _SKIP_PADDING in inspect.getsource(_find(f"{_MOE}.modular_kernel", "FusedMoEKernelModularImpl"))

# How the keys of `linear_backend_per_quant` start, where that is not with the format's name.
_BACKEND_KEYS = {"fp8_rows": "fp8_w8a8", "fp8_tensor": "fp8_w8a8", "compressed_mxfp4": "mxfp4"}


def must_mark_padding() -> bool:
    return _KERNEL_SKIPS_PADDING and getattr(_envs, _SKIP_PADDING)


def mark_padding(topk_ids: torch.Tensor) -> torch.Tensor:
    context = _forward_context.get_forward_context() if _forward_context.is_forward_context_available() else None
    if context is None or context.is_padding is None:
        return topk_ids
    return topk_ids.masked_fill(context.is_padding[: len(topk_ids), None], -1)


@functools.cache
def _padding_rule() -> Any:
    return getattr(importlib.import_module(f"{package}.{_MOE}.router.base_router"), "get_moe_padding_mask", None)


def routers_pad() -> bool:
    return not _KERNEL_SKIPS_PADDING and getattr(_envs, _SKIP_PADDING)


def knows_padding() -> bool:
    """In the first releases whose routers mark the padding, each has a rule of its own."""
    return _padding_rule() is not None or not routers_pad()


def padding_of(tokens: int) -> torch.Tensor | None:
    """The tokens to which the engine's router would give ids of -1."""
    return rule(tokens) if (rule := _padding_rule()) else None


def tuned_gate_tokens(gate: Any) -> int:
    """Up to how many tokens the engine has a kernel of its own for this BF16 gate."""
    has_own = any(getattr(gate, flag, False) for flag in ("allow_ll_bf16_gemm", "allow_dsv3_router_gemm"))
    return getattr(gate, "LL_BF16_MAX_TOKENS", 16) if has_own else 0


def own_class_name(part: object) -> str | None:
    """None for a class that a model or another plug-in has derived from the engine's."""
    return type(part).__name__ if type(part).__module__.startswith(f"{package}.model_executor.layers.") else None


def first_set(*names: str) -> str | None:
    """Of the engine's variables, given without their prefix."""
    variables = (f"{package.upper()}_{name}" for name in names)
    return next((name for name in variables if name in _envs.environment_variables and _envs.is_set(name)), None)


def linear_choice(stored: FormatName) -> str | None:
    """An option that picks the kernel of linear layers in this format, or that fuses CUTLASS's with communication."""
    config = current_config()
    by_format = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
    chosen = [backend for key, backend in by_format.items() if key.startswith(_BACKEND_KEYS.get(stored, stored))]
    if set(chosen or [config.kernel_config.linear_backend]) != {"auto"}:
        return "--linear-backend"
    is_fused = getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False)
    return "fuse_gemm_comms" if is_fused and stored in ("fp8_rows", "fp8_tensor") else None


def linear_kernel_of(method: Any) -> Any:
    return getattr(method, "fp8_linear", None) or method.kernel


def kernel_name(kernel: Any) -> str:
    name = re.split("(?:nv|mx)?fp[48]", type(kernel).__name__, flags=re.IGNORECASE)[0]
    return CUTLASS if name.upper() == CUTLASS else name


def is_plain_linear(method: Any) -> bool:
    """In later releases, a ModelOpt method may have steps of its own around the product."""
    return not hasattr(method, "fmt") or type(method.fmt).__name__ in ("FormatScheme", "_DropInputScale")


def stop_asking_for_fp8(layer: Any) -> None:
    """These ask the norm before the layer for tokens that are already quantised."""
    for name in ("input_quant_key", "_input_quant_key"):
        vars(layer).pop(name, None)


def stock_linear_kernel(n: int, k: int, dtype: torch.dtype) -> str:
    """The engine's choice for block FP8. On SM89, earlier releases choose Triton and later ones Marlin."""
    return kernel_name(
        _choose_linear_kernel(**_BLOCK_FP8_KEYS, weight_shape=(n, k), input_dtype=dtype, out_dtype=dtype)
    )


def stock_experts_kernel(method: Any) -> str:
    backends = (getattr(method, f"{name}_backend", None) for name in ("fp8", "mxfp4", "nvfp4", "mxfp8"))
    return str(next(filter(None, backends)).name.removeprefix("BATCHED_").title())


@contextlib.contextmanager
def with_whole_blocks() -> Iterator[None]:
    """Later releases refine a scale block that ranks split, and then have no experts for it before SM89."""
    chooser, name = vars(importlib.import_module(f"{package}.{_MOE}.oracle.fp8")), "refine_fp8_moe_block_shape"
    refine, chooser[name] = chooser.get(name), lambda *_: None
    try:
        yield
    finally:
        chooser[name] = refine


def marlin_choice(stock_kernel: str) -> str | None:
    return first_set("MARLIN_INPUT_DTYPE", "MARLIN_USE_ATOMIC_ADD") if stock_kernel == MARLIN else None


def model_wide_choice(config: Any) -> str | None:
    """An option that picks the activations' format, or kernels for the whole model."""
    if getattr(config.model_config, "quantization_config", None):
        return "--quantization-config"
    extra = config.additional_config
    return (
        "decode_backend" if isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized" else None
    )


def shares_weights(config: Any) -> bool:
    """Whether weights pass between processes after they have been laid out for a kernel."""
    is_imported = config.load_config.load_format in ("ipc_cache", "model_share", "modelexpress")
    return is_imported or getattr(config, "model_share_config", None) is not None


def all_to_all(parallel: Any) -> str | None:
    if parallel.use_all2all_kernels or getattr(parallel, "use_passthrough_all2all", False):
        return str(parallel.all2all_backend)
    return "allgather_reducescatter" if parallel.dp_size > 1 else None


def situ_parameters(moe_config: Any) -> tuple[float | None, float | None]:
    return getattr(moe_config, "activation_situ_beta", None), getattr(moe_config, "activation_situ_linear_beta", None)
