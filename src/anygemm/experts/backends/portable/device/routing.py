"""A stable counting sort of slots by expert. Each CTA takes a run of slots, and no CTA waits for another."""

import triton
import triton.language as tl

from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.experts.device.recv import recv_row, recv_token_count
from anygemm.experts.records import RecvTokens
from anygemm.primitives.dependent_launch import start_next_grid, wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices


@triton.jit
def count_slots(
    routing: RoutingParams,
    recv: RecvTokens,
    histograms: tl.tensor,
    run_length: tl.tensor,
    runs: tl.tensor,
    BINS: tl.constexpr,
    COUNT_TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Write each run's histogram of experts."""
    wait_for_previous_grid(ARCH)
    total, run_length, runs = _split_into_runs(routing, recv, run_length, runs)
    for run in range(tl.program_id(0), runs, tl.num_programs(0)):
        first = run * run_length
        end = first + tl.minimum(run_length, total - first)
        tl.store(histograms + run * BINS + tl.arange(0, BINS), _histogram(routing, recv, first, end, BINS, COUNT_TILE))


@triton.jit
def place_slots(
    routing: RoutingParams,
    recv: RecvTokens,
    histograms: tl.tensor,
    run_length: tl.tensor,
    runs: tl.tensor,
    ends: tl.tensor,
    slot_rows: tl.tensor,
    row_tokens: tl.tensor,
    first_token: tl.tensor,
    alignment: tl.tensor,
    rows_per_expert: tl.tensor,
    is_independent: tl.tensor,
    statistics: Matrices,
    RANK_TILE: tl.constexpr,
    RUNS: tl.constexpr,
    BINS: tl.constexpr,
    COUNT_TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Give each slot its row. Without `histograms` from `count_slots`, each CTA counts all slots itself."""
    if is_independent != 0:
        start_next_grid(ARCH)
    else:
        wait_for_previous_grid(ARCH)
    total, run_length, runs = _split_into_runs(routing, recv, run_length, runs)
    bins, lane = tl.arange(0, BINS), tl.arange(0, RANK_TILE)
    for run in range(tl.program_id(0), runs, tl.num_programs(0)):
        first = run * run_length
        end = first + tl.minimum(run_length, total - first)
        experts = _local_experts(routing, recv, first + lane, end)
        if histograms is None:
            before = _histogram(routing, recv, 0, first, BINS, COUNT_TILE)
            totals = before + _histogram(routing, recv, first, total, BINS, COUNT_TILE)
        else:
            before, totals = _sum_histograms(histograms, run, runs, RUNS, BINS)
        if rows_per_expert is None:
            padded = (totals + alignment - 1) // alignment * alignment
            starts = tl.cumsum(padded, 0) - padded
            layout = starts + totals
        else:
            starts, layout = bins * rows_per_expert, tl.minimum(totals, rows_per_expert)
        is_written = (bins < routing.local_experts) & (run == 0)
        tl.store(ends + bins, layout, is_written)
        if statistics is not None:
            tl.atomic_add(address(statistics, 0, 0, bins), totals, is_written, sem="relaxed")

        cursors = starts + before  # Each expert's next free row.
        for start in range(first, end, RANK_TILE):
            slot = start + lane
            next_experts = _local_experts(routing, recv, slot + RANK_TILE, end)  # Prefetch.
            is_live, expert = experts >= 0, tl.maximum(experts, 0)
            # A slot's rank is the number of earlier lanes with its expert. One unsigned comparison tests both.
            distances = (experts * RANK_TILE + lane)[:, None] - (experts * RANK_TILE)[None, :]
            is_earlier = distances.to(tl.uint32, bitcast=True) < lane.to(tl.uint32)[None, :]
            rows = tl.gather(cursors, expert, 0) + tl.sum(is_earlier.to(tl.int32), 0)
            if rows_per_expert is not None:
                is_live = is_live & (rows < (expert + 1) * rows_per_expert)
            tl.store(slot_rows + slot, tl.where(is_live, rows, -1), slot < end)
            if row_tokens is not None:
                tl.store(row_tokens + rows, first_token + _token_row(routing, recv, slot), is_live)
            if start + RANK_TILE < end:
                cursors += tl.histogram(expert, BINS, is_live)
            experts = next_experts
    wait_for_previous_grid(ARCH)  # The next kernel waits only for this one.


@triton.jit
def _split_into_runs(
    routing: RoutingParams, recv: RecvTokens, run_length: tl.tensor, runs: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of slots, the length of a run, and the number of runs.

    With `recv` the host does not know the first. It passes the unit of a run's length, and the most runs.
    """
    total = routing.slots
    if recv is not None:
        total = recv_token_count(recv) * routing.top_k
        run_length = tl.maximum(tl.cdiv(tl.cdiv(total, runs), run_length), 1) * run_length
        runs = tl.maximum(tl.cdiv(total, run_length), 1)  # Run 0 writes `ends`, even with no slots.
    return total, run_length, runs


@triton.jit
def _token_row(routing: RoutingParams, recv: RecvTokens, slot: tl.tensor) -> tl.tensor:
    row = slot // routing.top_k
    if recv is not None:
        row = recv_row(recv, row)
    return row


@triton.jit
def _local_experts(routing: RoutingParams, recv: RecvTokens, slot: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Each slot's expert, or -1 if it is dead or past `end`."""
    return local_expert(routing, _token_row(routing, recv, slot).to(tl.int64), slot % routing.top_k, slot < end)


@triton.jit
def local_expert(routing: RoutingParams, token: tl.tensor, choice: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The expert of a token's choice, or -1. Ids are range-checked before the cast to 32 bits."""
    token, choice = token.to(tl.int64), choice.to(tl.int64)
    ids = tl.load(routing.topk_ids + token * routing.token_stride + choice * routing.slot_stride, mask, other=-1)
    if routing.expert_map is not None:
        is_mapped = (ids >= 0) & (ids < routing.id_limit)
        ids = tl.load(routing.expert_map + ids.to(tl.int64) * routing.map_stride, is_mapped, other=-1)
    return tl.where((ids >= 0) & (ids < routing.local_experts), ids, -1).to(tl.int32)


@triton.jit
def _histogram(
    routing: RoutingParams,
    recv: RecvTokens,
    first: tl.tensor,
    end: tl.tensor,
    BINS: tl.constexpr,
    COUNT_TILE: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, COUNT_TILE):
        experts = _local_experts(routing, recv, start + tl.arange(0, COUNT_TILE), end)
        counts += tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)
    return counts


@triton.jit
def _sum_histograms(
    histograms: tl.tensor, run: tl.tensor, runs: tl.tensor, RUNS: tl.constexpr, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's slot count in the runs before this one, and in all runs."""
    before, totals = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, runs, RUNS):
        other = start + tl.arange(0, RUNS)[:, None]
        counts = tl.load(histograms + other * BINS + tl.arange(0, BINS)[None, :], other < runs, other=0)
        before += tl.sum(tl.where(other < run, counts, 0), 0)
        totals += tl.sum(counts, 0)
    return before, totals
