"""Exact top-k in plain Triton, in one pass over a row, with no atomics and no sort.

A block collects, in order, the logits that are above its bar. When it holds as many as fit in its registers, it
searches for a higher bar that k of them reach, and drops the rest. Each such search at least halves what it holds.
"""

import triton
import triton.language as tl

from anygemm.indexer.device.ranges import page_entry, page_of, row_range
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.portable.device.candidates import append, count_reaching, start_loading, unpack
from anygemm.indexer.selection.backends.portable.device.threshold import find_threshold
from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_WRITTEN = tl.constexpr(2048)  # Results at a time.


@triton.jit
def select_in_slices(
    logits: Matrices,
    ranges: Ranges,
    held: tl.tensor,
    finalists: tl.tensor,
    slices: tl.tensor,
    k: tl.tensor,
    COMPRESSED: tl.constexpr,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """For few long rows: the k largest of each slice of a row, for `select_in_rows` to choose from."""
    wait_for_previous_grid(ARCH)
    held += tl.program_id(0) * CAPACITY
    for index in range(tl.program_id(0), ranges.rows * slices, tl.num_programs(0)):
        row = index // slices
        start, end = row_range(ranges, row // ranges.segment_rows, row % ranges.segment_rows)
        length = _slice_length(end - start, slices, CAPACITY)
        first = index % slices * length
        if first < end - start:
            source = address(logits, 0, row, first if COMPRESSED else start + first)
            size = tl.minimum(length, end - start - first)
            count = _select(source, logits.column_stride, size, held, k, CAPACITY, THREADS, ARCH)
            for left in range(0, k, _WRITTEN):
                place = left + tl.arange(0, _WRITTEN)
                chosen = tl.load(held + place, place < count) + (first.to(tl.int64) << 32)
                tl.store(finalists + index * k + place, chosen, place < count)


@triton.jit
def select_in_rows(
    logits: Matrices,
    ranges: Ranges,
    held: tl.tensor,
    finalists: tl.tensor,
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
    wait_for_previous_grid(ARCH)
    held += tl.program_id(0) * CAPACITY
    for row in range(tl.program_id(0), ranges.rows, tl.num_programs(0)):
        request = row // ranges.segment_rows
        start, end = row_range(ranges, request, row % ranges.segment_rows)
        if finalists is None:
            source = address(logits, 0, row, 0 if COMPRESSED else start)
            count = _select(source, logits.column_stride, end - start, held, k, CAPACITY, THREADS, ARCH)
        else:
            length = _slice_length(end - start, slices, CAPACITY)
            size = (end - start) // length * k + tl.minimum((end - start) % length, k)
            count = _select(finalists + row * slices * k, 1, size, held, k, CAPACITY, THREADS, ARCH)
        for left in range(0, k, _WRITTEN):
            place = left + tl.arange(0, _WRITTEN)
            key = (tl.load(held + place, place < count, 0) >> 32).to(tl.int32)
            if table is None:
                key += start * adds_start
            elif count > 0:
                key = page_of(table, page_entry(table, request, key // page_size)) * page_size + key % page_size
            tl.store(address(out, 0, row, place), tl.where(place < count, key, -1), place < k)


@triton.jit
def _slice_length(length: tl.tensor, slices: tl.tensor, CAPACITY: tl.constexpr) -> tl.tensor:
    return tl.maximum((length - 1) // slices + 1, CAPACITY)


@triton.jit
def _select(
    source: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    held: tl.tensor,
    k: tl.tensor,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """Leave the k largest of `size` logits or candidates in `held`, and return how many there are."""
    RUN: tl.constexpr = CAPACITY // THREADS
    CHUNK: tl.constexpr = CAPACITY // 2
    logits, offsets = unpack(start_loading(source, stride, 0, size, RUN, THREADS), 0, size)
    position, count, is_open = size * 0 + CAPACITY, tl.minimum(size, CAPACITY), size >= 0
    while is_open:
        is_open = position < size
        most = tl.where(is_open, tl.minimum(k + k // 8, CHUNK), k)  # A loose bar is found sooner.
        bar, count = find_threshold(logits, count, k, most)
        count = tl.minimum(count, most)
        tl.debug_barrier()  # Everything in `held` has been read.
        _keep(logits, offsets, bar, count, held, ARCH)
        if is_open:
            position, count = _collect(source, stride, position, size, bar, held, count, CAPACITY, THREADS, ARCH)
        tl.debug_barrier()
        if is_open:
            logits, offsets = unpack(start_loading(held, 1, 0, count, RUN, THREADS), 0, count)
    return count


@triton.jit
def _keep(
    logits: tl.tuple, offsets: tl.tuple, bar: tl.tensor, count: tl.tensor, held: tl.tensor, ARCH: tl.constexpr
) -> None:
    """Store those above the bar, and as many of the first that equal it as make `count`."""
    above = count_reaching(logits, bar, STRICTLY=True)
    both = above + (count_reaching(logits, bar) - above << 16)  # Two counts in one scan.
    before = tl.cumsum(both, 0) - both
    ties = count - tl.sum(above)
    place, ties = (before & 0xFFFF) + tl.minimum(before >> 16, ties), ties - (before >> 16)
    for index in tl.static_range(len(logits)):
        is_tied = logits[index] == bar
        place = append(held, place, logits[index], offsets[index], (logits[index] > bar) | (is_tied & (ties > 0)), ARCH)
        ties -= is_tied.to(tl.int32)


@triton.jit
def _collect(
    source: tl.tensor,
    stride: tl.tensor,
    position: tl.tensor,
    size: tl.tensor,
    bar: tl.tensor,
    held: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
    THREADS: tl.constexpr,
    ARCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Append what is above the bar, a chunk at a time, while it fits. What equals it comes too late to win."""
    CHUNK: tl.constexpr = CAPACITY // 2
    pieces, fits = start_loading(source, stride, position, size, CHUNK // THREADS, THREADS), position < size
    while fits & (position < size):
        logits, offsets = unpack(pieces, position, size)
        pieces = start_loading(source, stride, position + CHUNK, size, CHUNK // THREADS, THREADS)
        above = count_reaching(logits, bar, STRICTLY=True)
        place, grown = count + tl.cumsum(above, 0) - above, count + tl.sum(above)
        fits = grown <= CAPACITY
        if fits:
            for index in tl.static_range(len(logits)):
                place = append(held, place, logits[index], offsets[index], logits[index] > bar, ARCH)
            position, count = position + CHUNK, grown
    return position, count
