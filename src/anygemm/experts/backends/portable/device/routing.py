"""A stable counting sort of slots by expert. Each block takes a run of slots, and no block waits for another."""

import triton
import triton.language as tl

from anygemm.experts.device.arrivals import arrival_row, arrived_tokens
from anygemm.experts.records import Arrivals, Slots
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def count_slots(
    slots: Slots,
    arrivals: Arrivals,
    run_counts: tl.tensor,
    run_length: tl.tensor,
    runs: tl.tensor,
    BINS: tl.constexpr,
    WINDOW: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    wait_for_previous_grid(ARCH)
    total, run_length, runs = _cut_runs(slots, arrivals, run_length, runs)
    for run in range(tl.program_id(0), runs, tl.num_programs(0)):
        first = run * run_length
        end = first + tl.minimum(run_length, total - first)
        tl.store(run_counts + run * BINS + tl.arange(0, BINS), _count(slots, arrivals, first, end, BINS, WINDOW))


@triton.jit
def place_slots(
    slots: Slots,
    arrivals: Arrivals,
    run_counts: tl.tensor,
    run_length: tl.tensor,
    runs: tl.tensor,
    ends: tl.tensor,
    slot_rows: tl.tensor,
    sources: tl.tensor,
    first_token: tl.tensor,
    alignment: tl.tensor,
    expert_rows: tl.tensor,
    statistics: Matrices,
    STEP: tl.constexpr,
    RUNS: tl.constexpr,
    BINS: tl.constexpr,
    WINDOW: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Without `run_counts` from `count_slots`, each block counts all slots itself."""
    wait_for_previous_grid(ARCH)
    total, run_length, runs = _cut_runs(slots, arrivals, run_length, runs)
    bins, lane = tl.arange(0, BINS), tl.arange(0, STEP)
    for run in range(tl.program_id(0), runs, tl.num_programs(0)):
        first = run * run_length
        end = first + tl.minimum(run_length, total - first)
        experts = _local_experts(slots, arrivals, first + lane, end)
        if run_counts is None:
            before = _count(slots, arrivals, 0, first, BINS, WINDOW)
            totals = before + _count(slots, arrivals, first, total, BINS, WINDOW)
        else:
            before, totals = _sum_runs(run_counts, run, runs, RUNS, BINS)
        if expert_rows is None:
            padded = (totals + alignment - 1) // alignment * alignment
            starts = tl.cumsum(padded, 0) - padded
            layout = starts + totals
        else:
            starts, layout = bins * expert_rows, tl.minimum(totals, expert_rows)
        is_written = (bins < slots.experts) & (run == 0)
        tl.store(ends + bins, layout, is_written)
        if statistics is not None:
            tl.atomic_add(address(statistics, 0, 0, bins), totals, is_written, sem="relaxed")

        cursors = starts + before
        for start in range(first, end, STEP):
            slot = start + lane
            following = _local_experts(slots, arrivals, slot + STEP, end)  # In flight while these are ranked.
            is_live, expert = experts >= 0, tl.maximum(experts, 0)
            # One unsigned comparison finds the slots that have the same expert and an earlier lane.
            distances = (experts * STEP + lane)[:, None] - (experts * STEP)[None, :]
            is_ahead = distances.to(tl.uint32, bitcast=True) < lane.to(tl.uint32)[None, :]
            rows = tl.gather(cursors, expert, 0) + tl.sum(is_ahead.to(tl.int32), 0)
            if expert_rows is not None:
                is_live = is_live & (rows < (expert + 1) * expert_rows)
            tl.store(slot_rows + slot, tl.where(is_live, rows, -1), slot < end)
            if sources is not None:
                tl.store(sources + rows, first_token + _row_of(slots, arrivals, slot), is_live)
            if start + STEP < end:
                cursors += tl.histogram(expert, BINS, is_live)
            experts = following


@triton.jit
def _cut_runs(
    slots: Slots, arrivals: Arrivals, run_length: tl.tensor, runs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """All slots, those of a run, and the runs. With `arrivals`, the host gives only a run's grain and the most runs."""
    total = slots.total
    if arrivals is not None:
        total = arrived_tokens(arrivals) * slots.top_k
        run_length = tl.maximum(tl.cdiv(tl.cdiv(total, runs), run_length), 1) * run_length
        runs = tl.maximum(tl.cdiv(total, run_length), 1)  # The first run writes `ends`.
    return total, run_length, runs


@triton.jit
def _row_of(slots: Slots, arrivals: Arrivals, slot: tl.tensor) -> tl.tensor:
    row = slot // slots.top_k
    if arrivals is not None:
        row = arrival_row(arrivals, row)
    return row


@triton.jit
def _local_experts(slots: Slots, arrivals: Arrivals, slot: tl.tensor, end: tl.tensor) -> tl.tensor:
    """-1 for a slot that is dead or past the end. Ids are tested before they narrow to 32 bits."""
    token, choice = _row_of(slots, arrivals, slot).to(tl.int64), (slot % slots.top_k).to(tl.int64)
    found = tl.load(slots.ids + token * slots.token_stride + choice * slots.slot_stride, slot < end, other=-1)
    if slots.expert_map is not None:
        is_mapped = (found >= 0) & (found < slots.id_limit)
        found = tl.load(slots.expert_map + found.to(tl.int64) * slots.map_stride, is_mapped, other=-1)
    return tl.where((found >= 0) & (found < slots.experts), found, -1).to(tl.int32)


@triton.jit
def _count(
    slots: Slots, arrivals: Arrivals, first: tl.tensor, end: tl.tensor, BINS: tl.constexpr, WINDOW: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, WINDOW):
        experts = _local_experts(slots, arrivals, start + tl.arange(0, WINDOW), end)
        counts += tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)
    return counts


@triton.jit
def _sum_runs(
    run_counts: tl.tensor, run: tl.tensor, runs: tl.tensor, RUNS: tl.constexpr, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's slots in the runs before this one, and in all."""
    before, totals = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, runs, RUNS):
        other = start + tl.arange(0, RUNS)[:, None]
        counts = tl.load(run_counts + other * BINS + tl.arange(0, BINS)[None, :], other < runs, other=0)
        before += tl.sum(tl.where(other < run, counts, 0), 0)
        totals += tl.sum(counts, 0)
    return before, totals
