"""DeepSeek-V4's attention. Its class is fixed, so our kernel stands in for each call of FlashMLA there."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from anygemm.attention.functions import sparse_attention


def methods(layer: Any, with_prefill: bool) -> dict[str, types.MethodType]:
    """By name, the layer's own methods, in which FlashMLA's kernels mean ours. Other layers are not affected."""
    swaps: dict[str, tuple[str, Callable[..., Any]]] = {"_forward_decode": ("flash_mla_with_kvcache", _decode)}
    if with_prefill:
        swaps["_forward_prefill"] = "flash_mla_sparse_fwd", _prefill
    found = {}
    for name, (kernel, ours) in swaps.items():
        stock = getattr(type(layer), name)
        if kernel not in stock.__code__.co_names:
            raise TypeError(f"{stock.__qualname__} does not call {kernel}")
        names = stock.__globals__ | {kernel: functools.partial(ours, layer.n_local_heads)}
        found[name] = types.MethodType(types.FunctionType(stock.__code__, names, argdefs=stock.__defaults__), layer)
    return found


def _decode(
    heads: int,
    *,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    indices: torch.Tensor,
    topk_length: torch.Tensor,
    softmax_scale: float,
    attn_sink: torch.Tensor,
    extra_k_cache: torch.Tensor | None,
    extra_indices_in_kvcache: torch.Tensor | None,
    extra_topk_length: torch.Tensor | None,
    out: torch.Tensor,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    attended = sparse_attention(
        q[:, 0, :heads],  # The other heads are FlashMLA's padding.
        k_cache,
        indices,
        softmax_scale,
        lengths=topk_length,
        sinks=attn_sink[:heads],
        extra_latent=extra_k_cache,
        extra_indices=extra_indices_in_kvcache,
        extra_lengths=extra_topk_length,
    )
    out[:, 0, :heads] = attended.out
    return out, None


def _prefill(
    heads: int,
    *,
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    attn_sink: torch.Tensor,
    topk_length: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """The engine has gathered the window and the compressed keys into `kv`, in BF16."""
    attended = sparse_attention(q[:, :heads], kv, indices, sm_scale, lengths=topk_length, sinks=attn_sink[:heads])
    out[:, :heads] = attended.out
