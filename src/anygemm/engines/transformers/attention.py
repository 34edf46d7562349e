"""`attn_implementation="anygemm"`: DeepSeek-V3.2's and GLM-5's attention over their chosen keys alone.

transformers expands the whole cache into keys and values for every head, before it calls an attention function. So
that step is put off, and `kv_b_proj` is applied to the queries and to the results instead.
"""

import functools
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import GlmMoeDsaAttention

from anygemm.attention.functions import sparse_attention
from anygemm.core.errors import bad_argument
from anygemm.formats.functions import dequantize
from anygemm.nn.autograd import needs_gradient
from anygemm.nn.frozen import WEIGHT
from anygemm.nn.layer import Linear

NAME = "anygemm"
_EXPANSIONS = {kind: kind.expand_kv for kind in (DeepseekV32Attention, GlmMoeDsaAttention)}


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    for kind, expand in _EXPANSIONS.items():
        kind.expand_kv = _deferring(expand)


def _deferring(expand: Any) -> Any:
    @functools.wraps(expand)
    def expand_kv(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> Any:
        is_ours = module.config._attn_implementation == NAME
        return (latent, rope) if is_ours else expand(module, latent, rope)

    return expand_kv


def _attend(
    module: Any, query: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The tensors are [batch, heads or 1, tokens, columns], and the result is [batch, tokens, heads, columns]."""
    if (expand := _EXPANSIONS.get(type(module))) is None:
        expected = f'be that of DeepSeek-V3.2 or GLM-5 for attn_implementation="{NAME}"'
        raise bad_argument("transformers", "the attention", expected, type(module).__name__)
    layer = module.kv_b_proj
    is_plain = query.dtype in (torch.bfloat16, torch.float16) and query.dtype == latent.dtype == rope.dtype
    is_trained = options.get("dropout") or needs_gradient(query, latent, rope, *layer.parameters())
    if is_trained or not (is_plain and _is_only_a_product(layer)):
        return sdpa_attention_forward(module, query, *expand(module, latent, rope), mask, **options)  # type: ignore[no-any-return]

    (batch, heads, tokens, _), (length, rank), nope = query.shape, latent.shape[2:], module.qk_nope_head_dim
    weight = _values(layer, query.dtype).reshape(heads, -1, rank)
    q = query.transpose(1, 2).flatten(0, 1)
    q = torch.cat([torch.einsum("thd,hdr->thr", q[..., :nope], weight[:, :nope]), q[..., nope:]], -1)
    indices, firsts = options["indices"], torch.arange(batch, device=q.device)[:, None, None] * length
    slots = (indices + firsts).where(indices >= 0, -1).flatten(0, 1)
    cache = torch.cat([latent, rope], -1).flatten(0, 2)
    out = sparse_attention(q, cache, slots, options["scaling"], value_size=rank).out
    return torch.einsum("thr,hdr->thd", out, weight[:, nope:]).unflatten(0, (batch, tokens)), None


def _values(layer: torch.nn.Linear, dtype: torch.dtype) -> torch.Tensor:
    if not (isinstance(layer, Linear) and layer._is_frozen):
        return layer.weight.to(dtype)
    layer._check_whole()
    data, scales = layer._pair(WEIGHT)
    return dequantize((data, scales), dtype)


def _is_only_a_product(layer: Any) -> bool:
    """An adapter, a hook or a parallel plan has to see the call, as does a layer whose weight is offloaded."""
    if type(layer) not in (torch.nn.Linear, Linear) or layer._forward_hooks or layer._forward_pre_hooks:
        return False
    if "forward" in vars(layer) and type(getattr(layer, "_hf_hook", None)).__name__ != "AlignDevicesHook":
        return False  # That one is a `device_map`'s, and only moves tensors.
    return type(layer.weight) is torch.nn.Parameter and not layer.weight.is_meta and layer.bias is None
