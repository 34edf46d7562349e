"""Sort the slots by expert: the checks of the router's choices, and the launches of the counting sort."""

import torch
from torch.nn.functional import pad

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.backends import reference
from anygemm.experts.records import Choices, Routes, Slots
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

MAX_EXPERTS = 4096  # Local ones. A block keeps a counter for each in its registers.

ONE_LAUNCH_SLOTS = 2048  # Up to here, it is quicker for each block to count all slots than to wait for a kernel.
MAX_RUNS = 128  # Of slots, a block each. Every block reads the counts of all runs.
STEP = 128  # Slots that are ranked against each other, a thread each.
WINDOW = 1024  # Slots that a block loads and counts together, when it counts them all.
RUN_WINDOW = 256  # When it counts one run.
COUNTS_TILE = 16384  # Counts that a block loads and sums together.


def describe_choices(plan: Plan, x: View, ids: View, expert_map: View | None, experts: int) -> Choices:
    """Check the ids against the tokens `x`, and merge their leading axes."""
    name = plan.operation
    check_dtype(name, "topk_ids", ids.dtype, INDEX_DTYPES)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        shape = ", ".join([*map(str, x.shape[:-1]), "top-k"])
        raise bad_argument(name, "topk_ids", f"have shape [{shape}] for x of shape {list(x.shape)}", list(ids.shape))
    if expert_map is not None:
        check_dtype(name, "expert_map", expert_map.dtype, INDEX_DTYPES)
        if expert_map.ndim != 1:
            raise bad_argument(name, "expert_map", "have 1 dimension", f"shape {list(expert_map.shape)}")
        check_lengths(name, "expert_map", expert_map.shape)
    check_expert_count(name, experts)
    flat_ids = plan.flatten("topk_ids", ids)
    check_lengths(name, "topk_ids", flat_ids.shape)
    return Choices(flat_ids, expert_map, experts)


def check_expert_count(operation: str, experts: int) -> None:
    if experts > MAX_EXPERTS:
        raise bad_argument(operation, "the number of local experts", f"be at most {MAX_EXPERTS}", experts)


def most_rows(slots: int, experts: int, alignment: int) -> int:
    """Enough sorted rows for any routing."""
    busy = torch.sym_min(slots, experts) if isinstance(slots, torch.SymInt) else min(slots, experts)
    return align(slots + busy * (alignment - 1), alignment)


def run_counts_shape(slots: int, experts: int) -> tuple[int, int] | None:
    return (MAX_RUNS, _bins(experts)) if slots > ONE_LAUNCH_SLOTS else None


def plan_routes(plan: Plan, choices: Choices, routes: Routes) -> None:
    """There is at least one slot and one expert."""
    if plan.backend == "reference":
        views = choices.ids, choices.expert_map, routes.ends, routes.slot_rows, routes.sources
        plan.compute("sort the slots in PyTorch", reference.route, *views, routes.alignment, routes.first_token)
        if routes.statistics:
            plan.compute("count each expert's slots", _add_counts, routes.statistics, routes.ends, routes.alignment)
        if routes.expert_rows:
            summary = "give each expert rows of its own"
            plan.compute(summary, _separate, routes.ends, routes.slot_rows, routes.expert_rows)
        return
    slots, bins = routes.slot_rows.numel, _bins(choices.experts)
    run_length = align(ceil_div(slots, MAX_RUNS), STEP)
    runs = ceil_div(slots, run_length)
    in_runs = "runs as even as the slots that arrive" if choices.arrivals else f"runs of {run_length}"
    counts_shape = run_counts_shape(choices.expected_slots, choices.experts)
    counts = counts_shape and Pointer(routes.run_counts or plan.allocate(counts_shape, torch.int32))
    arguments = {
        "slots": Slots.of(choices, slots),
        "arrivals": choices.arrivals,
        "run_counts": counts,
        "run_length": STEP if choices.arrivals else run_length,
        "runs": runs,
    }
    constants = {"BINS": bins, "WINDOW": RUN_WINDOW if counts else WINDOW, "ARCH": plan.device.capability}
    count = KernelCall(
        "anygemm.experts.backends.portable.device.routing:count_slots",
        arguments,
        constants,
        grid=plan.grid(runs),
        warps=STEP // plan.device.warp_size,
        summary=f"count each expert's slots in {in_runs}",
    )
    if counts:
        plan.launch(count)
    results = {
        "ends": Pointer(routes.ends, hinted=False),
        "slot_rows": Pointer(routes.slot_rows, hinted=False),
        "sources": routes.sources and Pointer(routes.sources, hinted=False),
        "first_token": routes.first_token,
        "alignment": routes.alignment,
        "expert_rows": routes.expert_rows,
        "statistics": routes.statistics and Matrices.scattered(routes.statistics),
    }
    place = count._replace(
        kernel="anygemm.experts.backends.portable.device.routing:place_slots",
        arguments=arguments | results,
        constants={"STEP": STEP, "RUNS": max(COUNTS_TILE // bins, 1), **constants},
        summary=f"sort the slots by expert in {in_runs}",
    )
    plan.launch(place)


def _add_counts(statistics: torch.Tensor, ends: torch.Tensor, alignment: int) -> None:
    statistics += ends - pad(ends[:-1] + -ends[:-1] % alignment, (1, 0))


def _separate(ends: torch.Tensor, slot_rows: torch.Tensor, expert_rows: int) -> None:
    """From rows with no gaps between experts."""
    starts, experts = pad(ends, (1, 0)), torch.searchsorted(ends, slot_rows, right=True)
    within = slot_rows - starts[experts]
    slot_rows.copy_(torch.where((slot_rows >= 0) & (within < expert_rows), experts * expert_rows + within, -1))
    ends.copy_(starts.diff().clamp(max=expert_rows))


def _bins(experts: int) -> int:
    return max(next_power_of_two(experts), STEP)
