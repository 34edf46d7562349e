"""The cache's operations in PyTorch. The kernels give the same bits."""

import itertools

import torch

from anygemm.core.views import View
from anygemm.formats.backends.reference import quantize
from anygemm.formats.scheme import Scheme
from anygemm.indexer.backends.reference import locate_keys
from anygemm.indexer.keys import Keys
from anygemm.runtime.plan import Plan


def plan_store(plan: Plan, keys: View, scales: View | None, slots: View, cache: Keys, scheme: Scheme) -> None:
    views = keys, scales, slots, cache.data, cache.scales
    plan.compute("quantise and store the keys in PyTorch", _store, *views, scheme)


def plan_gather(plan: Plan, cache: Keys, page_table: View, cu_lengths: View, data: View, scales: View) -> None:
    views = cache.data, cache.scales, page_table, cu_lengths, data, scales
    plan.compute("gather the keys in PyTorch", _gather, *views, cache.capacity)


def _store(
    keys: torch.Tensor,
    scales: torch.Tensor | None,
    slots: torch.Tensor,
    cache_data: torch.Tensor,
    cache_scales: torch.Tensor,
    scheme: Scheme,
) -> None:
    pages, page_size, _ = cache_data.shape
    data = keys
    if scales is None:
        data, scales = cache_data.new_empty(keys.shape), keys.new_empty(len(keys), 1, dtype=torch.float32)
        quantize(keys[None], data[None], scales[None], scheme)
    slots = slots.long()
    is_live = (slots >= 0) & (slots < pages * page_size)
    index = slots[is_live] // page_size, slots[is_live] % page_size
    cache_data.view(torch.uint8)[index] = data.view(torch.uint8)[is_live]
    cache_scales[index] = scales.view(torch.uint8)[is_live]


def _gather(
    cache_data: torch.Tensor,
    cache_scales: torch.Tensor,
    page_table: torch.Tensor,
    cu_lengths: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    capacity: int,
) -> None:
    pages, page_size, _ = cache_data.shape
    bounds = cu_lengths.clamp(0, len(data)).tolist()
    for request, (start, end) in enumerate(itertools.pairwise(bounds)):
        if (length := min(end - start, capacity)) > 0:
            index = locate_keys(torch.arange(length, device=data.device), page_table[request], pages, page_size)
            data[start : start + length] = cache_data.view(torch.uint8)[index]
            scales[start : start + length] = cache_scales[index].flatten().view(torch.float32)
