"""Choose the selection kernels' tiling, and turn a selection into their launches. Hopper uses them too."""

import math

import torch

from anygemm.core.device import Device
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.portable.records import Tiling
from anygemm.indexer.selection.problem import MAX_TOP_K, Selection, Selector
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_MIN_CAPACITY = 4096
_MAX_CAPACITY = 2 * MAX_TOP_K  # Fills an SM's registers.
_THREAD_RUN = 32


def choose_tiling(rows: int, longest: int, k: int, device: Device) -> Tiling:
    """Small blocks hide each other's waits. Few rows leave nothing to hide, and want the fewest searches."""
    capacity = min(max(4 * next_power_of_two(k), _MIN_CAPACITY), _MAX_CAPACITY)
    if 4 * rows <= device.sms and longest > capacity:
        capacity = _MAX_CAPACITY
    return Tiling(capacity, capacity // _THREAD_RUN // device.warp_size, _MAX_CAPACITY // capacity)


def count_slices(rows: int, longest: int, k: int, tiling: Tiling, device: Device) -> int:
    """Enough to fill the GPU, unless the second launch would then have more to read than a slice."""
    if longest <= 2 * tiling.capacity:
        return 1
    useful = max(math.isqrt(longest // k), min(ceil_div(longest, tiling.capacity), tiling.capacity // k))
    return max(min(device.sms * tiling.blocks_per_sm // rows, useful), 1)


def selector(plan: Plan, largest: Selection) -> Selector:
    """Selections of no more rows than `largest` share one set of buffers."""
    (most_rows, k), longest = largest.out.shape, largest.bounds.longest
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(most_rows, longest, k, plan.device)
    slices = count_slices(most_rows, longest, k, tiling, plan.device)
    blocks = plan.grid(min(most_rows * slices, plan.device.sms * tiling.blocks_per_sm))
    held = Pointer(plan.allocate((blocks * tiling.capacity,), torch.int64), hinted=False)
    finalists = Pointer(plan.allocate((most_rows * slices * k,), torch.int64), hinted=False) if slices > 1 else None

    def select(selection: Selection) -> None:
        rows, (pages, page_size) = selection.out.shape[0], selection.cache_shape
        arguments = {
            "logits": Matrices.by_rows(selection.logits.view),
            "ranges": Ranges.of(selection.bounds, rows // selection.queries, selection.queries),
            "held": held,
            "finalists": finalists,
            "slices": slices,
            "k": k,
        }
        in_slices = KernelCall(
            "anygemm.indexer.selection.backends.portable.device.kernels:select_in_slices",
            arguments,
            {
                "COMPRESSED": selection.logits.compressed,
                "CAPACITY": tiling.capacity,
                "THREADS": tiling.warps * plan.device.warp_size,
                "ARCH": plan.device.capability,
            },
            grid=min(blocks, rows * slices),
            warps=tiling.warps,
            registers=min(2048 // (tiling.warps * tiling.blocks_per_sm), 255) // 8 * 8
            if plan.device.kind == "nvidia"
            else None,
            summary=f"the top {k} of up to {slices} slices of each row",
        )
        if finalists:
            plan.launch(in_slices)
        results = {
            "table": PageTable.of(selection.page_table, pages),
            "page_size": page_size,
            "adds_start": int(selection.as_slots),
            "out": Matrices.by_rows(selection.out),
        }
        in_rows = in_slices._replace(
            kernel="anygemm.indexer.selection.backends.portable.device.kernels:select_in_rows",
            arguments=arguments | results,
            grid=min(blocks, rows),
            summary=f"the top {k} of each row, from {tiling.capacity} candidates at a time",
        )
        plan.launch(in_rows)

    return select
