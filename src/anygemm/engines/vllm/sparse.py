"""What the plug-in needs to know about sparse attention and its indexer, in any release, and whether it takes them."""

from typing import NamedTuple

import torch

from anygemm.engines.vllm import deployment
from anygemm.engines.vllm.deployment import Deployment, first_reason
from anygemm.indexer.selection.problem import MAX_TOP_K

LATENT_SIZE, ROPE_SIZE = 512, 64
FP8_CACHES = ("fp8", "fp8_ds_mla")  # vLLM reads the first as the second.

# Other models borrow these layers, and read the chosen keys or the caches in ways of their own.
_V32 = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepSeekMTPModel", "DeepseekV32MTPModel")
V4 = ("DeepseekV4ForCausalLM", "DeepSeekV4MTPModel")
ARCHITECTURES = _V32 + V4


class AttentionFacts(NamedTuple):
    """Of one rank's layer. The defaults describe one that is taken."""

    deployment: Deployment
    cache_dtype: str = "auto"  # As --kv-cache-dtype spells it.
    sizes: tuple[int, int] = (LATENT_SIZE, ROPE_SIZE)
    is_context_parallel: bool = False
    user_choice: str | None = None  # An option with which the user has steered vLLM's attention.
    other_option: str | None = None  # One that the model gives the layer, and that the plug-in does not know.


class WindowFacts(NamedTuple):
    """Likewise, of DeepSeek-V4's attention over a window and over compressed keys. Hopper keeps FlashMLA's prefill."""

    deployment: Deployment
    compression: int = 4  # Tokens for each compressed key, or 1 in a layer with only the window.
    is_context_parallel: bool = False
    user_choice: str | None = None


class IndexerFacts(NamedTuple):
    """Likewise."""

    deployment: Deployment
    top_k: int = 2048
    has_fp4_cache: bool = False
    is_context_parallel: bool = False
    user_choice: str | None = None


def attention_refusal(layer: AttentionFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    dtype, cache = layer.deployment.dtype, layer.cache_dtype
    caches = ("auto", "bfloat16", *FP8_CACHES) if dtype == torch.bfloat16 else ("auto", "float16")
    reasons = (
        (cache not in caches, f"the KV cache is {cache}, with activations in {dtype}"),
        (layer.sizes != (LATENT_SIZE, ROPE_SIZE), f"a cached token is not {LATENT_SIZE} + {ROPE_SIZE} values"),
        (layer.other_option is not None, f"the model sets {layer.other_option}"),
    )
    return _shared_refusal(layer) or first_reason(reasons)


def window_refusal(layer: WindowFacts) -> str | None:
    reasons = (
        (layer.deployment.dtype != torch.bfloat16, f"the activations are {layer.deployment.dtype}"),
        # Those lists are sized for the longest context. FlashMLA splits them by their lengths, and we by that size.
        (
            layer.compression > 4 and not layer.deployment.is_weight_only,
            "FlashMLA balances lists of all compressed keys better",
        ),
    )
    return _shared_refusal(layer) or first_reason(reasons)


def indexer_refusal(layer: IndexerFacts) -> str | None:
    reasons = (
        (layer.has_fp4_cache, "the indexer's cache is FP4"),
        (layer.top_k > MAX_TOP_K, f"it selects more than {MAX_TOP_K} keys"),
    )
    return _shared_refusal(layer) or first_reason(reasons)


def _shared_refusal(layer: AttentionFacts | WindowFacts | IndexerFacts) -> str | None:
    weightless = layer.deployment._replace(is_offloaded=False, shares_weights=False)
    reasons = (
        (weightless.architecture not in ARCHITECTURES, "the model is not DeepSeek-V3.2, DeepSeek-V4 or GLM-5"),
        (layer.is_context_parallel, "context parallelism is on"),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
    )
    return deployment.refusal(weightless) or first_reason(reasons)
