"""Choose the selection kernels' tiling, and turn a selection into their launches. Hopper uses them too."""

import math

import torch

from anygemm.core.device import Device
from anygemm.core.integers import next_power_of_two
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.problem import MAX_TOP_K, Selection, Selector
from anygemm.indexer.selection.records import Tiling
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_MIN_CAPACITY = 4096
_SLICED_LENGTH = 4  # Capacities. Shorter rows are done before a second launch would have paid.


def choose_tiling(k: int, device: Device) -> Tiling:
    capacity = min(max(4 * next_power_of_two(k), _MIN_CAPACITY), 2 * MAX_TOP_K)
    warps = capacity // 32 // device.warp_size
    return Tiling(capacity, warps, 2 * MAX_TOP_K // capacity)


def selector(plan: Plan, largest: Selection) -> Selector:
    """Selections of no more rows than `largest` share one set of buffers."""
    (most_rows, k), longest = largest.out.shape, largest.bounds.longest
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(k, plan.device)
    slices = 1
    if longest > _SLICED_LENGTH * tiling.capacity:  # The second launch should have no more to read than a slice.
        slices = max(min(plan.device.sms * tiling.blocks_per_sm // most_rows, math.isqrt(longest // k)), 1)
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
            "anygemm.indexer.selection.kernels:select_in_slices",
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
            kernel="anygemm.indexer.selection.kernels:select_in_rows",
            arguments=arguments | results,
            grid=min(blocks, rows),
            summary=f"the top {k} of each row, from {tiling.capacity} candidates at a time",
        )
        plan.launch(in_rows)

    return select
