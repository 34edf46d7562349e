"""The launches of the counting sort. The slots are split into runs of consecutive ones, and a CTA takes a run."""

import torch

from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.experts.records import Permutation, Routing
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

ONE_LAUNCH_SLOTS = 2048  # Up to here, each CTA counts all slots itself faster than a separate kernel would.
MAX_RUNS = 128  # Every CTA reads the histograms of all runs, so their number is bounded.
RANK_TILE = 128  # Slots that a CTA ranks against each other at a time, one a thread.
COUNT_TILE = 256  # Slots that a CTA counts at a time.
LONG_COUNT_TILE = 1024  # Likewise, where it counts all slots and they are many.
HISTOGRAM_TILE = 16384  # Histogram entries that a CTA sums at a time.


def histograms_shape(slots: int, experts: int) -> tuple[int, int] | None:
    """The shape of the int32 scratch memory that holds each run's histogram, or None if one launch does the sort."""
    return (MAX_RUNS, _bins(experts)) if slots > ONE_LAUNCH_SLOTS else None


def plan_sort(plan: Plan, routing: Routing, permutation: Permutation, is_independent: bool = False) -> None:
    slots, bins = permutation.slot_rows.numel, _bins(routing.local_experts)
    run_length = align(ceil_div(slots, MAX_RUNS), RANK_TILE)
    runs = ceil_div(slots, run_length)
    in_runs = "even runs of the slots received" if routing.recv else f"runs of {run_length}"
    shape = histograms_shape(routing.expected_slots, routing.local_experts)
    histograms = shape and Pointer(permutation.scratch or plan.allocate(shape, torch.int32))
    arguments = {
        "routing": RoutingParams.of(routing, slots),
        "recv": routing.recv,
        "histograms": histograms,
        "run_length": RANK_TILE if routing.recv else run_length,
        "runs": runs,
    }
    count_tile = COUNT_TILE if histograms or routing.expected_slots <= 2 * COUNT_TILE else LONG_COUNT_TILE
    constants = {"BINS": bins, "COUNT_TILE": count_tile, "ARCH": plan.device.capability}
    count = KernelCall(
        "anygemm.experts.backends.portable.device.routing:count_slots",
        arguments,
        constants,
        grid=plan.grid(runs),
        warps=RANK_TILE // plan.device.warp_size,
        summary=f"count each expert's slots in {in_runs}",
    )
    if histograms:
        plan.launch(count)
    results = {
        "ends": Pointer(permutation.ends, hinted=False),
        "slot_rows": Pointer(permutation.slot_rows, hinted=False),
        "row_tokens": permutation.row_tokens and Pointer(permutation.row_tokens, hinted=False),
        "first_token": permutation.first_token,
        "alignment": permutation.alignment,
        "rows_per_expert": permutation.rows_per_expert,
        "is_independent": int(is_independent and not histograms),
        "statistics": routing.statistics and Matrices.scattered(routing.statistics),
    }
    place = count._replace(
        kernel="anygemm.experts.backends.portable.device.routing:place_slots",
        arguments=arguments | results,
        constants={"RANK_TILE": RANK_TILE, "RUNS": max(HISTOGRAM_TILE // bins, 1), **constants},
        summary=f"sort the slots by expert in {in_runs}",
    )
    plan.launch(place)


def _bins(experts: int) -> int:
    return max(next_power_of_two(experts), RANK_TILE)
