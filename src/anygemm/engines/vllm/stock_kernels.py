"""The kernel that vLLM 0.26 and 0.36 pick for a layer by default, where the plug-in does not take it."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from anygemm.core.device import Device
from anygemm.engines.vllm.deployment import MARLIN
from anygemm.models.layers import Experts, Indexer, Layer, Model, Prenorm, SparseAttention, Weight, weights_of
from anygemm.models.roles import INDEXER_KEY

DEEP_GEMM, NOTHING = "DeepGEMM", "nothing"

_AMPERE, _ADA, _HOPPER, _B200 = (80, 86, 87), (89,), (90,), (100, 103)
_BEFORE_HOPPER = (*_AMPERE, *_ADA)
_FP8 = ("fp8_block", "fp8_rows", "fp8_tensor")
_WEIGHT_ONLY = ("mxfp8", "mxfp4", "nvfp4", "integer")  # Before Blackwell.
_HUMMING = "Humming (Marlin in 0.26)"
_FLASHINFER_FUNCTIONS = ("silu", "gelu_tanh", "relu2", "swigluoai")


class _Rule(NamedTuple):
    capabilities: Collection[int]
    schemes: Collection[str]
    kernel: str
    applies: Callable[..., object] = lambda _: True  # To the weight of a linear layer, or to a layer of experts.


def _fits_deep_gemm(weight: Weight) -> bool:
    return weight.storage.block == (128, 128) and weight.n % 64 == 0 and weight.k % 128 == 0


def _has_float_inputs(weight: Weight) -> bool:
    return weight.storage.inputs == "float"


def _suits_flashinfer(layer: Experts) -> bool:
    storage = layer.w13.storage
    is_parallel_block = storage.block == (128, 128) and layer.local < layer.total
    is_static = storage.scheme == "fp8_tensor" and storage.inputs == "static"
    return (is_parallel_block or is_static) and layer.function in _FLASHINFER_FUNCTIONS


# In each table, the first rule that applies gives the kernel.
_LINEAR = (
    _Rule((*_BEFORE_HOPPER, *_HOPPER), ("integer",), "CUTLASS", lambda weight: not _has_float_inputs(weight)),
    _Rule((*_BEFORE_HOPPER, *_HOPPER), _FP8, "Humming", _has_float_inputs),
    _Rule(_AMPERE, _FP8, MARLIN),
    _Rule((*_ADA, *_HOPPER), ("fp8_rows", "fp8_tensor"), "CUTLASS"),
    _Rule(_ADA, ("fp8_block",), f"{MARLIN} (Triton in 0.26)"),
    _Rule(_BEFORE_HOPPER, _WEIGHT_ONLY, MARLIN),
    _Rule((*_HOPPER, *_B200), ("fp8_block",), DEEP_GEMM, _fits_deep_gemm),
    _Rule(_HOPPER, ("fp8_block",), "CUTLASS", lambda weight: weight.storage.block == (128, 128)),
    _Rule(_HOPPER, ("fp8_block",), "Humming (Triton in 0.26)"),
    _Rule(_HOPPER, ("integer",), "Machete"),
    _Rule(_HOPPER, _WEIGHT_ONLY, _HUMMING),
    _Rule(_B200, ("nvfp4", "mxfp8", "mxfp4"), "FlashInfer", lambda weight: not _has_float_inputs(weight)),
)
_EXPERTS = (
    _Rule((*_BEFORE_HOPPER, *_HOPPER), ("integer",), "Triton", lambda layer: not _has_float_inputs(layer.w13)),
    _Rule(_BEFORE_HOPPER, ("float",), "Triton"),
    _Rule(_ADA, _FP8, "Triton"),
    _Rule(_BEFORE_HOPPER, (*_FP8, *_WEIGHT_ONLY), MARLIN),
    _Rule(_HOPPER, ("float",), "FlashInfer (Triton in 0.26)", lambda layer: layer.function in _FLASHINFER_FUNCTIONS),
    _Rule(_HOPPER, _FP8, "FlashInfer", _suits_flashinfer),
    _Rule(_HOPPER, ("fp8_rows",), "CUTLASS", lambda layer: layer.local == layer.total),
    _Rule(_HOPPER, ("float", *_FP8), "Triton"),
    _Rule(_HOPPER, ("mxfp4",), "Triton", lambda layer: layer.is_interleaved),  # gpt-oss has an order of its own.
    _Rule(_HOPPER, _WEIGHT_ONLY, _HUMMING),
    _Rule(_B200, ("float", "fp8_block", "mxfp8", "mxfp4", "nvfp4"), "FlashInfer"),
)


def stock_kernel(layer: Layer, model: Model, gpu: Device) -> str | None:
    """None if it is not known."""
    if isinstance(layer, (Indexer, SparseAttention)) and gpu.capability in _BEFORE_HOPPER:
        return f"its own kernel ({NOTHING} in 0.26)" if has_own_attention(model, gpu) else NOTHING
    if isinstance(layer, (Indexer, Prenorm)):
        return DEEP_GEMM if gpu.capability >= 90 else "TileLang" if gpu.capability in _BEFORE_HOPPER else None
    if isinstance(layer, SparseAttention):
        return "FlashMLA or FlashAttention" if gpu.capability in _HOPPER else None
    weight = weights_of(layer)[0]
    if not isinstance(layer, Experts) and runs_in_float(layer):
        return "cuBLAS" if gpu.kind == "nvidia" else None
    is_compressed_fp8 = model.method == "compressed-tensors" and weight.storage.scheme in _FP8
    if is_compressed_fp8 and gpu.capability in _AMPERE and not isinstance(layer, Experts):
        return "Humming"  # That loader ignores the activations' format where the GPU has no FP8.
    rules, subject = (_EXPERTS, layer) if isinstance(layer, Experts) else (_LINEAR, weight)
    fitting = (rule for rule in rules if gpu.capability in rule.capabilities and weight.storage.scheme in rule.schemes)
    return next((rule.kernel for rule in fitting if rule.applies(subject)), None)


def has_own_attention(model: Model, gpu: Device) -> bool:
    """Whether the model brings sparse attention for this GPU, which is older than Hopper."""
    return model.architecture.startswith("DeepseekV41") and gpu.capability == 80


def runs_in_float(layer: Layer) -> bool:
    """For a linear layer. vLLM dequantises the indexer's keys, to fuse them with its heads' weights."""
    return not weights_of(layer)[0].storage.is_quantised or layer.name.startswith(INDEXER_KEY.name)
