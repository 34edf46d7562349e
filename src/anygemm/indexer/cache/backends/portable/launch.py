"""Tiles and arguments for the cache's kernels. They are bound by memory, so Hopper uses them too."""

from collections.abc import Hashable

from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.formats.scheme import Scheme
from anygemm.indexer.cache.backends.portable.records import Cache
from anygemm.indexer.keys import Keys
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

_STORED_VALUES = 2048  # Of a tile: 16 for each thread.
_GATHERED_BYTES = 8192
_MAX_ROWS = 128
_BLOCKS_AN_SM = 8  # All resident at once. A block for each tile would make spare rows cost time.


def plan_store(plan: Plan, keys: View, words: View | None, slots: View, cache: Keys, scheme: Scheme) -> None:
    tokens = keys.shape[0]
    rows, constants = _tile(plan, cache, _STORED_VALUES)
    arguments = {
        "keys": Matrices.vectorised(keys),
        "words": words and Matrices.scattered(words),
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
        summary=f"{'store' if words else 'quantise and store'} {rows} keys a tile",
    )
    plan.launch(call)


def plan_gather(plan: Plan, cache: Keys, page_table: View, cu_lengths: View, data: View, scales: View) -> None:
    total, requests = data.shape[0], page_table.shape[0]
    rows, constants = _tile(plan, cache, _GATHERED_BYTES)
    arguments = {
        "cache": _cache(cache),
        "page_table": Matrices.scattered(page_table),
        "cu_lengths": _vector(cu_lengths),
        "data": Matrices.vectorised(data),
        "scales": _vector(scales),
        "requests": requests,
        "halvings": (requests - 1).bit_length(),
        "capacity": min(cache.capacity, total),
        "total": total,
    }
    call = KernelCall(
        "anygemm.indexer.cache.backends.portable.device.kernels:gather_from_pages",
        arguments,
        constants,
        grid=min(plan.grid(ceil_div(total, rows)), _BLOCKS_AN_SM * plan.sms),
        summary=f"gather {rows} keys a tile",
    )
    plan.launch(call)


def _tile(plan: Plan, cache: Keys, elements: int) -> tuple[int, dict[str, Hashable]]:
    """The keys of a tile, and the constants that both kernels take."""
    if cache.data_alignment < 4:
        remedy = "Align the cache, its page stride and its head size to 16 bytes"
        plan.miss_tuned_path("the cache's keys are misaligned, so they are moved byte by byte", remedy)
    head_size = cache.data.shape[2]
    columns = min(next_power_of_two(head_size), elements)
    rows = min(elements // columns, _MAX_ROWS)
    layout = {"HEAD_SIZE": head_size, "ALIGNMENT": cache.data_alignment}
    return rows, {**layout, "ROWS": rows, "COLUMNS": columns, "ARCH": plan.device.capability}


def _cache(cache: Keys) -> Cache:
    pages, page_size, _ = cache.data.shape
    pointers = Pointer(cache.data.as_bytes(), hinted=False), Pointer(cache.scales, hinted=False)
    return Cache(*pointers, Long(cache.data.strides[0]), pages, page_size)


def _vector(view: View) -> Matrices:
    return Matrices.scattered(view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0)))
