"""Storing and gathering records in PyTorch. The kernels give the same bits."""

import torch
from torch.nn.functional import pad

from anygemm.attention.backends.reference import field_views, read_slots
from anygemm.attention.caches import Cache
from anygemm.attention.latent.scaling import LARGEST_CODE, Scaling
from anygemm.core.dtypes import FP8
from anygemm.core.views import View
from anygemm.formats.backends.reference import round_up_to_power_of_two
from anygemm.runtime.plan import Plan

_CHUNK_ROWS = 4096  # Bounds the FP32 temporaries.


def plan_store(plan: Plan, values: View, tail: View, slots: View, cache: Cache, scaling: Scaling) -> None:
    views = values, tail, slots, *field_views(cache, torch.bfloat16)
    plan.compute("quantise and store the records in PyTorch", _store, *views, cache.scale_block, scaling)


def plan_gather(plan: Plan, cache: Cache, slots: View, out: View) -> None:
    views = slots, out, *field_views(cache, torch.bfloat16)
    plan.compute("gather the records in PyTorch", _gather, *views, cache.scale_block)


def _store(
    values: torch.Tensor,
    tail: torch.Tensor,
    slots: torch.Tensor,
    cache_codes: torch.Tensor,
    cache_scales: torch.Tensor,
    cache_tail: torch.Tensor,
    scale_block: int,
    scaling: Scaling,
) -> None:
    pages, page_size, scale_count = cache_scales.shape
    for tokens in ((slots >= 0) & (slots < pages * page_size)).nonzero()[:, 0].split(_CHUNK_ROWS):
        index = slots[tokens] // page_size, slots[tokens] % page_size
        codes, scales = _quantize(values[tokens].float().unflatten(1, (-1, scale_block)), scaling)
        if cache_scales.dtype == torch.uint8:
            scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
        cache_codes[index] = codes.view(torch.uint8).flatten(1)
        cache_scales[index] = pad(scales, (0, scale_count - scales.shape[1]))
        cache_tail[index] = tail[tokens].bfloat16()


def _quantize(blocks: torch.Tensor, scaling: Scaling) -> tuple[torch.Tensor, torch.Tensor]:
    largest = blocks.abs().masked_fill_(blocks.isnan(), 0).amax(2)
    # On a GPU, PyTorch divides by a Python number through its reciprocal.
    scales = (largest / largest.new_full((), LARGEST_CODE)).clamp_(min=scaling.floor)
    if scaling.power_of_two:
        scales = round_up_to_power_of_two(scales)
    return (blocks / scales[:, :, None]).clamp_(-LARGEST_CODE, LARGEST_CODE).to(FP8), scales


def _gather(
    slots: torch.Tensor, out: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, tail: torch.Tensor, block: int
) -> None:
    for some_slots, rows in zip(slots.long().split(_CHUNK_ROWS), out.split(_CHUNK_ROWS), strict=True):
        rows.copy_(read_slots(some_slots, codes, scales, tail, block))
