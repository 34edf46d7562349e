"""DeepSeek-V4's attention in decode. Its class is fixed, so our kernel stands in for the one call of FlashMLA there."""

import types
from typing import Any

import torch

from anygemm.attention.functions import sparse_attention

_METHOD, _KERNEL = "_forward_decode", "flash_mla_with_kvcache"


def decode_method(layer: Any) -> types.MethodType:
    """The layer's own method, in which the name of FlashMLA's kernel means ours. Other layers are not affected."""
    stock, heads = getattr(type(layer), _METHOD), layer.n_local_heads
    if _KERNEL not in stock.__code__.co_names:
        raise TypeError(f"{stock.__qualname__} does not call {_KERNEL}")

    def attend(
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

    function = types.FunctionType(stock.__code__, stock.__globals__ | {_KERNEL: attend}, argdefs=stock.__defaults__)
    return types.MethodType(function, layer)
