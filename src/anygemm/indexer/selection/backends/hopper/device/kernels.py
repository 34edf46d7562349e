"""Exact top-k in two passes over a row, which the CTAs of a cluster cut into slices.

The first pass counts the logits in bins of equal width. The second marks those of the better bins in a bitmap, and
collects the few candidates in the k-th logit's bin, which are then ranked. The bitmap gives the offsets in rising
order. Where a bin has too many candidates, as with ties, further passes count them by the digits of their sort keys.

Only counts and bits are updated atomically, and a candidate's rank does not depend on its place, so results repeat.
Unlike in the other Hopper kernels, a warp's lanes may branch apart here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.device.ranges import clamp_page, load_page_entry, row_range
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.hopper import smem
from anygemm.indexer.selection.backends.hopper.device import histogram
from anygemm.indexer.selection.backends.hopper.device import logits as order
from anygemm.indexer.selection.backends.hopper.device.records import Cut, Slice
from anygemm.primitives import lanes, memory, ptx, sm90
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_STORES = gl.constexpr(4)  # Results that a thread reads before it stores the first.


@gluon.jit
def hopper_topk(
    logits: Matrices,
    ranges: Ranges,
    k: gl.tensor,
    is_compressed: gl.tensor,
    table: PageTable,
    page_size: gl.tensor,
    adds_start: gl.tensor,
    out: Matrices,
    cluster: gl.tensor,
    bitmap: gl.tensor,
    WARPS: gl.constexpr,
    MAX_RANKS: gl.constexpr,
) -> None:
    thread, rank, base = ptx.read("%tid.x"), sm90.cluster_rank(), memory.smem_base()
    for row in range(ptx.read("%clusterid.x"), ranges.rows, ptx.read("%nclusterid.x")):
        request = row // ranges.rows_per_group
        histogram.clear(base, thread, WARPS)
        memory.store_integer(base + smem.APPENDED + 4 * (thread & 1), gl.to_tensor(0))  # And EARLIER_WINNERS.
        sm90.wait_for_previous_grid()  # This late, the steps above overlap it. Every CTA has a row.
        start, end = row_range(ranges, request, row - request * ranges.rows_per_group)
        length, ranks = end - start, gl.where(end - start > smem.LONGEST_SOLO_ROW, cluster, 1)
        if rank < ranks:
            first, count = gl.to_tensor(0), k
            if length > k:
                source = address(logits, 0, row, gl.where(is_compressed != 0, 0, start))
                part, values = _slice(source, length, rank, ranks, base, thread, WARPS)
                first, count = _select(part, values, k, base + bitmap, thread, WARPS, MAX_RANKS)
            for batch in range(0, count, _STORES * 32 * WARPS):
                offsets = ()
                for step in gl.static_range(_STORES):
                    index = gl.minimum(batch + step * 32 * WARPS + thread, count - 1)
                    offsets += (memory.load_integer(base + smem.HISTOGRAM + 4 * index) if length > k else index,)
                for step in gl.static_range(_STORES):
                    index, key = batch + step * 32 * WARPS + thread, gl.to_tensor(offsets[step])
                    if table is None:
                        key += start * adds_start
                    elif key < length:
                        page = clamp_page(table, load_page_entry(table, request, key // page_size))
                        key = page * page_size + key % page_size
                    key = gl.where(offsets[step] < length, key, -1)
                    memory.store_global(address(out, 0, row, first + index), key, index < count)
            ptx.sync_block()  # The next row's histogram takes the same memory.


@gluon.jit
def _slice(
    source: gl.tensor,
    length: gl.tensor,
    rank: gl.tensor,
    ranks: gl.tensor,
    base: gl.tensor,
    thread: gl.tensor,
    WARPS: gl.constexpr,
) -> tuple[Slice, gl.tuple]:
    """And the thread's first two groups, which are loaded along with the sample."""
    thread = ptx.pinned(thread)  # Else what follows from it would be kept in registers for every row.
    skew = (source.to(gl.int64) >> 2).to(gl.int32) & 3
    words = (length + skew + 31) >> 5
    slice_words = (words + ranks - 1) >> lanes.first_lane(ranks)
    first, end = gl.minimum(rank * slice_words, words), gl.minimum((rank + 1) * slice_words, words)
    part = Slice(source, length, skew, 4 * first, 4 * end, rank, ranks, base, 0.0, 0.0)
    values = order.load_group(part, 4 * first + thread), order.load_group(part, 4 * first + thread + 32 * WARPS)
    if first + thread < end:
        memory.prefetch_to_l2(source + gl.minimum(32 * (first + thread), length - 1))
    slope, intercept = order.fit_bins(source, length, base, thread, WARPS)
    return Slice(*part[:-2], slope, intercept), values


@gluon.jit
def _select(
    part: Slice,
    values: gl.tuple,
    k: gl.tensor,
    bitmap: gl.tensor,
    thread: gl.tensor,
    WARPS: gl.constexpr,
    MAX_RANKS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Leave the slice's chosen offsets where the histogram was. Return their place in the result, and their number."""
    _count_bins(part, values, thread, WARPS)
    found, candidates, needed, earlier_candidates, earlier_chosen = histogram.find_bin(part, k, WARPS, MAX_RANKS)
    prefix, shift = gl.to_tensor(0).to(gl.int64), gl.to_tensor(order.KEY_BITS)
    while candidates > smem.MAX_CANDIDATES:
        histogram.sync_ranks(part, MAX_RANKS)  # The other CTAs have read this histogram.
        histogram.clear(part.smem, thread, WARPS)
        ptx.sync_block()
        _visit_bin(part, Cut(found, prefix, shift, candidates, needed, 0, 0), None, thread, WARPS, MAX_RANKS)
        digit, candidates, needed, earlier_candidates, more = histogram.find_bin(part, needed, WARPS, MAX_RANKS)
        prefix, shift, earlier_chosen = prefix << smem.BIN_BITS | digit, shift - smem.BIN_BITS, earlier_chosen + more
    cut = Cut(found, prefix, shift, candidates, needed, earlier_candidates, earlier_chosen)
    _visit_bin(part, cut, bitmap, thread, WARPS, MAX_RANKS)
    histogram.sync_ranks(part, MAX_RANKS)  # After this, no CTA touches another's memory.
    _mark_winners(part, cut, bitmap, WARPS)
    ptx.sync_block()
    first = earlier_chosen + memory.load_integer(part.smem + smem.EARLIER_WINNERS)
    return first, _list_marked(part, bitmap, thread, WARPS)


@gluon.jit
def _count_bins(part: Slice, loaded: gl.tuple, thread: gl.tensor, WARPS: gl.constexpr) -> None:
    if part.first_group + thread < part.end_group:
        _count_group(part, loaded[0])
    group, values = part.first_group + thread + 32 * WARPS, loaded[1]
    while group < part.end_group:
        group += 32 * WARPS
        following = order.load_group(part, group)
        _count_group(part, values)
        values = following


@gluon.jit
def _count_group(part: Slice, values: gl.tuple) -> None:
    for index in gl.static_range(len(values)):
        memory.count_in_smem(
            part.smem + smem.HISTOGRAM + 4 * (order.bin_bits(part, values[index]) - order.ROUNDER_BITS)
        )


@gluon.jit
def _visit_bin(
    part: Slice, cut: Cut, bitmap: gl.tensor, thread: gl.tensor, WARPS: gl.constexpr, MAX_RANKS: gl.constexpr
) -> None:
    """With no `bitmap`, count the candidates by their next digit. Else mark the chosen and collect the candidates."""
    group = part.first_group + thread
    values = order.load_group(part, group)
    while group < part.end_group:
        following, chosen, in_bin = order.load_group(part, group + 32 * WARPS), gl.to_tensor(0), gl.to_tensor(0)
        for index in gl.static_range(len(values)):
            bits = order.bin_bits(part, values[index])
            chosen |= gl.where(bits < cut.bin + order.ROUNDER_BITS, 1 << index, 0)
            in_bin |= gl.where(bits == cut.bin + order.ROUNDER_BITS, 1 << index, 0)
        while in_bin != 0:
            position = lanes.first_lane(in_bin)
            key = order.sort_key(part, group * smem.GROUP + position - part.skew)
            if key >> cut.shift == cut.prefix:
                if bitmap is None:
                    digit = (key >> cut.shift - smem.BIN_BITS).to(gl.int32) & smem.BINS - 1
                    memory.count_in_smem(part.smem + smem.HISTOGRAM + 4 * digit)
                else:
                    _append(part, cut, key, MAX_RANKS)
            chosen |= (key >> cut.shift < cut.prefix).to(gl.int32) << position
            in_bin &= in_bin - 1
        if bitmap is not None:
            memory.store_byte(bitmap + group - part.first_group, chosen)
        group, values = group + 32 * WARPS, following


@gluon.jit
def _append(part: Slice, cut: Cut, key: gl.tensor, MAX_RANKS: gl.constexpr) -> None:
    """To the list of every CTA."""
    index = cut.earlier_candidates + memory.take_number(part.smem + smem.APPENDED)
    if MAX_RANKS > 1 and part.ranks > 1:
        for rank in range(part.ranks):
            sm90.store_long(sm90.map_to_cluster_rank(part.smem + smem.CANDIDATES + 8 * index, rank), key)
    else:
        sm90.store_long(part.smem + smem.CANDIDATES + 8 * index, key)


@gluon.jit
def _mark_winners(part: Slice, cut: Cut, bitmap: gl.tensor, WARPS: gl.constexpr) -> None:
    """A warp ranks a candidate. Each CTA ranks them all, to learn how many the slices before its own have chosen."""
    lane, keys = ptx.lane(), part.smem + smem.CANDIDATES
    for candidate in range(ptx.warp(), cut.candidates, WARPS):
        key, better, first = memory.load_long(keys + 8 * candidate), gl.to_tensor(0), gl.to_tensor(0)
        while first < cut.candidates:
            better += ((first + lane < cut.candidates) & (memory.load_long(keys + 8 * (first + lane)) < key)).to(
                gl.int32
            )
            first += 32
        if (lanes.reduce_sum(better) < cut.needed) & (lane == 0):
            bit = (key.to(gl.int32) & (1 << order.OFFSET_BITS) - 1) + part.skew - smem.GROUP * part.first_group
            if bit < 0:
                memory.count_in_smem(part.smem + smem.EARLIER_WINNERS)
            elif bit < smem.GROUP * (part.end_group - part.first_group):
                memory.set_bits(bitmap + 4 * (bit >> 5), 1 << (bit & 31))


@gluon.jit
def _list_marked(part: Slice, bitmap: gl.tensor, thread: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """Each thread lists a run of the bitmap's 16-bit words, after those of the threads before it."""
    words, lane = (part.end_group - part.first_group) >> 1, ptx.lane()
    run = (words + 32 * WARPS - 1) // (32 * WARPS)
    word, end, count = thread * run, gl.minimum((thread + 1) * run, words), gl.to_tensor(0)
    while word < end:
        count += lanes.count_bits(memory.load_half_word(bitmap + 2 * word))
        word += 1
    place = lanes.inclusive_scan(count) - count
    memory.store_integer(part.smem + smem.WARP_VALUES + 4 * (thread >> 5), lanes.reduce_sum(count))
    ptx.sync_block()
    warp_count = gl.where(lane < WARPS, memory.load_integer(part.smem + smem.WARP_VALUES + 4 * lane), 0)
    place += lanes.reduce_sum(gl.where(lane < thread >> 5, warp_count, 0))
    total, word = lanes.reduce_sum(warp_count), thread * run
    while word < end:
        bits, offset = memory.load_half_word(bitmap + 2 * word), smem.GROUP * part.first_group + 16 * word - part.skew
        while bits != 0:
            memory.store_integer(part.smem + smem.HISTOGRAM + 4 * place, offset + lanes.first_lane(bits))
            bits, place = bits & bits - 1, place + 1
        word += 1
    ptx.sync_block()
    return total
