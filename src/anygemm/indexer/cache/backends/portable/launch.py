"""Tiles and arguments for the cache's kernels."""

from collections.abc import Hashable

from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.formats.scheme import Scheme
from anygemm.indexer.cache.backends.portable.records import Cache
from anygemm.indexer.keys import Keys
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

_STORE_TILE_VALUES = 2048  # 16 for each thread.
_GATHER_TILE_BYTES = 8192
_MAX_BLOCK_KEYS = 128
# The gather is persistent: with a CTA for each tile, unused rows of the result would cost time.
_GATHER_CTAS_PER_SM = 8


def plan_store(plan: Plan, keys: View, scales: View | None, slots: View, cache: Keys, scheme: Scheme) -> None:
    tokens = keys.shape[0]
    rows, constants = _tile(plan, cache, _STORE_TILE_VALUES)
    arguments = {
        "keys": Matrices.vectorised(keys),
        "scales": scales and Matrices.scattered(scales),
        "slots": _vector(slots),
        "cache": _cache(cache),
        "floor": scheme.floor,
        "tokens": tokens,
    }
    call = KernelCall(
        "anygemm.indexer.cache.backends.portable.device.kernels:store_in_slots",
        arguments,
        {"POWER_OF_TWO": scheme.power_of_two, **constants},
        grid=plan.grid(ceil_div(tokens, rows)),
        summary=f"{'store' if scales else 'quantise and store'} {rows} keys a tile",
    )
    plan.launch(call)


def plan_gather(plan: Plan, cache: Keys, page_table: View, cu_lengths: View, data: View, scales: View) -> None:
    total, requests = data.shape[0], page_table.shape[0]
    rows, constants = _tile(plan, cache, _GATHER_TILE_BYTES)
    arguments = {
        "cache": _cache(cache),
        "page_table": Matrices.scattered(page_table),
        "cu_lengths": _vector(cu_lengths),
        "data": Matrices.vectorised(data),
        "scales": _vector(scales),
        "requests": requests,
        "search_steps": (requests - 1).bit_length(),
        "capacity": min(cache.capacity, total),
        "total": total,
    }
    call = KernelCall(
        "anygemm.indexer.cache.backends.portable.device.kernels:gather_from_pages",
        arguments,
        constants,
        grid=min(plan.grid(ceil_div(total, rows)), _GATHER_CTAS_PER_SM * plan.sms),
        summary=f"gather {rows} keys a tile",
    )
    plan.launch(call)


def _tile(plan: Plan, cache: Keys, elements: int) -> tuple[int, dict[str, Hashable]]:
    """The number of keys in a tile, and the constants that both kernels take."""
    if cache.data_alignment < 4:
        remedy = "Align the cache, its page stride and its head size to 16 bytes"
        plan.miss_tuned_path("the cache's keys are misaligned, so they are moved byte by byte", remedy)
    key_bytes = cache.data.shape[2]
    columns = min(next_power_of_two(key_bytes), elements)
    rows = min(elements // columns, _MAX_BLOCK_KEYS)
    layout = {"KEY_BYTES": key_bytes, "ALIGNMENT": cache.data_alignment}
    return rows, {**layout, "BLOCK_KEYS": rows, "BLOCK_COLUMNS": columns, "ARCH": plan.device.capability}


def _cache(cache: Keys) -> Cache:
    pages, page_size, _ = cache.data.shape
    pointers = Pointer(cache.data.as_bytes(), hinted=False), Pointer(cache.scales, hinted=False)
    return Cache(*pointers, Long(cache.data.strides[0]), pages, page_size)


def _vector(view: View) -> Matrices:
    return Matrices.scattered(view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0)))
