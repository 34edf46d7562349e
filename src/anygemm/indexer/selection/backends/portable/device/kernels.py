"""Exact top-k in plain Triton, in one pass over a row, with no atomics and no sort.

A CTA appends the logits above its current threshold, in order, to its list of candidates in `scratch`. When the list
is as long as its registers can hold, it searches for a higher threshold that k candidates reach, and drops the rest.
Each such search at least halves the list.
"""

import triton
import triton.language as tl

from anygemm.indexer.device.ranges import clamp_page, load_page_entry, row_range
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.portable.device.candidates import append, count_at_least, start_loading, unpack
from anygemm.indexer.selection.backends.portable.device.threshold import find_threshold
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_STORE_BLOCK = tl.constexpr(2048)  # Results that are written at a time.


@triton.jit
def select_in_slices(
    logits: Matrices,
    ranges: Ranges,
    scratch: tl.tensor,
    slice_results: tl.tensor,
    slices: tl.tensor,
    k: tl.tensor,
    COMPRESSED: tl.constexpr,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """For few long rows: the k largest of each slice of a row, for `select_in_rows` to choose from."""
    wait_for_previous_grid(ARCH)
    scratch += tl.program_id(0) * CAPACITY
    for item in range(tl.program_id(0), ranges.rows * slices, tl.num_programs(0)):
        row = item // slices
        start, end = row_range(ranges, row // ranges.rows_per_group, row % ranges.rows_per_group)
        length = _slice_length(end - start, slices, CAPACITY)
        first = item % slices * length
        if first < end - start:
            source = address(logits, 0, row, first if COMPRESSED else start + first)
            size = tl.minimum(length, end - start - first)
            count = _select(source, logits.column_stride, size, scratch, k, CAPACITY, THREADS, ARCH)
            for left in range(0, k, _STORE_BLOCK):
                index = left + tl.arange(0, _STORE_BLOCK)
                chosen = tl.load(scratch + index, index < count) + (first.to(tl.int64) << 32)
                tl.store(slice_results + item * k + index, chosen, index < count)


@triton.jit
def select_in_rows(
    logits: Matrices,
    ranges: Ranges,
    scratch: tl.tensor,
    slice_results: tl.tensor,
    slices: tl.tensor,
    k: tl.tensor,
    table: PageTable,
    page_size: tl.tensor,
    adds_start: tl.tensor,
    out: Matrices,
    COMPRESSED: tl.constexpr,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """The k largest of each row, from its logits, or from the results of `select_in_slices` if those are given."""
    wait_for_previous_grid(ARCH)
    scratch += tl.program_id(0) * CAPACITY
    for row in range(tl.program_id(0), ranges.rows, tl.num_programs(0)):
        request = row // ranges.rows_per_group
        start, end = row_range(ranges, request, row % ranges.rows_per_group)
        if slice_results is None:
            source = address(logits, 0, row, 0 if COMPRESSED else start)
            count = _select(source, logits.column_stride, end - start, scratch, k, CAPACITY, THREADS, ARCH)
        else:
            length = _slice_length(end - start, slices, CAPACITY)
            size = (end - start) // length * k + tl.minimum((end - start) % length, k)
            count = _select(slice_results + row * slices * k, 1, size, scratch, k, CAPACITY, THREADS, ARCH)
        for left in range(0, k, _STORE_BLOCK):
            index = left + tl.arange(0, _STORE_BLOCK)
            key = (tl.load(scratch + index, index < count, 0) >> 32).to(tl.int32)
            if table is None:
                key += start * adds_start
            elif count > 0:
                key = clamp_page(table, load_page_entry(table, request, key // page_size)) * page_size + key % page_size
            tl.store(address(out, 0, row, index), tl.where(index < count, key, -1), index < k)


@triton.jit
def _slice_length(length: tl.tensor, slices: tl.tensor, CAPACITY: tl.constexpr) -> tl.tensor:
    return tl.maximum((length - 1) // slices + 1, CAPACITY)


@triton.jit
def _select(
    source: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    scratch: tl.tensor,
    k: tl.tensor,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Leave the k largest of `size` logits or candidates in `scratch`, and return how many there are."""
    PER_THREAD: tl.constexpr = CAPACITY // THREADS
    CHUNK: tl.constexpr = CAPACITY // 2
    logits, offsets = unpack(start_loading(source, stride, 0, size, PER_THREAD, THREADS), 0, size)
    position, count, has_more = size * 0 + CAPACITY, tl.minimum(size, CAPACITY), size >= 0
    while has_more:
        has_more = position < size
        # Until the last search, a few more than k may stay: a loose threshold is found sooner.
        max_kept = tl.where(has_more, tl.minimum(k + k // 8, CHUNK), k)
        threshold, count = find_threshold(logits, count, k, max_kept)
        count = tl.minimum(count, max_kept)
        tl.debug_barrier()  # Every thread has read `scratch` before any overwrites it.
        _compact(logits, offsets, threshold, count, scratch, ARCH)
        if has_more:
            position, count = _collect(
                source, stride, position, size, threshold, scratch, count, CAPACITY, THREADS, ARCH
            )
        tl.debug_barrier()  # Every thread has written `scratch` before any reads it.
        if has_more:
            logits, offsets = unpack(start_loading(scratch, 1, 0, count, PER_THREAD, THREADS), 0, count)
    return count


@triton.jit
def _compact(
    logits: tl.tuple, offsets: tl.tuple, threshold: tl.tensor, count: tl.tensor, scratch: tl.tensor, ARCH: tl.constexpr
) -> None:
    """Store the candidates above the threshold, and enough of the earliest that equal it to make `count`."""
    above = count_at_least(logits, threshold, STRICTLY=True)
    both = above + (count_at_least(logits, threshold) - above << 16)  # Ties in the high half, so one scan serves.
    before = tl.cumsum(both, 0) - both
    ties = count - tl.sum(above)
    destination, ties = (before & 0xFFFF) + tl.minimum(before >> 16, ties), ties - (before >> 16)
    for index in tl.static_range(len(logits)):
        is_tied = logits[index] == threshold
        is_kept = (logits[index] > threshold) | (is_tied & (ties > 0))
        destination = append(scratch, destination, logits[index], offsets[index], is_kept, ARCH)
        ties -= is_tied.to(tl.int32)


@triton.jit
def _collect(
    source: tl.tensor,
    stride: tl.tensor,
    position: tl.tensor,
    size: tl.tensor,
    threshold: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Append the logits above the threshold, a chunk at a time, while they fit. Ties lose to the earlier candidates."""
    CHUNK: tl.constexpr = CAPACITY // 2
    fragments, fits = start_loading(source, stride, position, size, CHUNK // THREADS, THREADS), position < size
    while fits & (position < size):
        logits, offsets = unpack(fragments, position, size)
        fragments = start_loading(source, stride, position + CHUNK, size, CHUNK // THREADS, THREADS)
        above = count_at_least(logits, threshold, STRICTLY=True)
        destination, grown = count + tl.cumsum(above, 0) - above, count + tl.sum(above)
        fits = grown <= CAPACITY
        if fits:
            for index in tl.static_range(len(logits)):
                is_kept = logits[index] > threshold
                destination = append(scratch, destination, logits[index], offsets[index], is_kept, ARCH)
            position, count = position + CHUNK, grown
    return position, count
