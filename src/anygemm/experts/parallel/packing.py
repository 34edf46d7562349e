"""Pack each token's data, scales, ids and weights into one row of bytes, so that a single all-to-all moves them."""

import torch

from anygemm.core.integers import align
from anygemm.core.views import View
from anygemm.experts.parallel.checks import LocalTokens
from anygemm.experts.parallel.config import CACHE_LINE, SCALE_BLOCK, GroupConfig, Payload
from anygemm.experts.records import ROW_SCHEME
from anygemm.formats.backends.reference import repeat_scales
from anygemm.formats.functions import quantize_into
from anygemm.formats.operands import Operand
from anygemm.runtime.plan import Plan


def packed_row_bytes(config: GroupConfig) -> int:
    data_bytes = align(config.hidden * config.dtype.itemsize, 4)
    return align(data_bytes + 4 * (config.scale_columns + 2 * config.top_k), CACHE_LINE)


def unpack(packed: View, config: GroupConfig) -> Payload:
    """The fields of packed rows, as strided views."""
    offset = 0

    def take(count: int, dtype: torch.dtype) -> View:
        nonlocal offset
        strides = packed_row_bytes(config) // dtype.itemsize, 1
        view = View(packed.slot, (packed.shape[0], count), strides, dtype, aligned=offset == 0, offset=offset)
        offset += align(count * dtype.itemsize, 4)
        return view

    data, scales = take(config.hidden, config.dtype), take(config.scale_columns, torch.float32)
    ids, weights = take(config.top_k, torch.int32), take(config.top_k, torch.float32)
    return Payload(data, None if config.is_bf16 else scales, ids, weights)


def plan_pack(plan: Plan, config: GroupConfig, tokens: LocalTokens) -> View:
    """Allocate and fill the packed rows. Float tokens are quantised on the way, unless the group is BF16."""
    x, packed = tokens.x, plan.allocate((tokens.topk_ids.shape[0], packed_row_bytes(config)), torch.uint8)
    data, scales, ids, weights = unpack(packed, config)
    if not packed.numel:
        return packed
    if isinstance(x, Operand):
        plan.copy("copy the tokens", data, x.data)
        block = x.block[0], max(x.block[1] // SCALE_BLOCK, 1)
        plan.compute("copy their scales", _copy_scales, scales, x.scales, block)
    elif scales:
        quantize_into(plan, x, Operand.of(data, scales, (1, SCALE_BLOCK)), ROW_SCHEME)
    else:
        plan.copy("copy the tokens", data, x)
    plan.compute("copy the ids", _copy_ids, ids, tokens.topk_ids, config.global_experts)
    plan.copy("copy the routing weights", weights, tokens.topk_weights)
    return packed


def _copy_scales(out: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> None:
    is_coarser = scales.shape != out.shape
    out.copy_(repeat_scales(scales, out.shape, (min(block[0], len(out)), block[1])) if is_coarser else scales)


def _copy_ids(out: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    """An id out of range becomes -1 first, so that the cast to int32 cannot make it valid."""
    out.copy_(ids.masked_fill((ids < 0) | (ids >= experts), -1))
