"""Find the bin in which a cluster's histograms reach a count. Each CTA reads the others' through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.selection.backends.hopper import smem
from anygemm.indexer.selection.backends.hopper.device.records import Slice
from anygemm.primitives import lanes, memory, ptx, sm90

_PART_BYTES = gl.constexpr(4 * smem.BINS // 32)  # A 32nd of the bins, which a warp reads in one load.


@gluon.jit
def clear(base: gl.tensor, thread: gl.tensor, WARPS: gl.constexpr) -> None:
    zero = gl.to_tensor(0)
    for first in gl.static_range(0, 4 * smem.BINS, 16 * 32 * WARPS):
        memory.store_vector(base, smem.HISTOGRAM + first + 16 * thread, (zero, zero, zero, zero))


@gluon.jit
def sync_ranks(part: Slice, MAX_RANKS: gl.constexpr) -> None:
    if MAX_RANKS > 1 and part.ranks > 1:
        sm90.sync_cluster()
    else:
        ptx.sync_block()


@gluon.jit
def find_bin(part: Slice, needed: gl.tensor, WARPS: gl.constexpr, MAX_RANKS: gl.constexpr) -> gl.tuple:
    """The first bin by which `needed` logits have been counted, its logits, and how many of those are needed.

    Then two counts over the earlier slices: of that bin, and of the bins before it.
    """
    warp, lane = ptx.warp(), ptx.lane()
    ptx.sync_block()
    for first in gl.static_range(0, 32, WARPS):
        counts = memory.load_vector(part.smem + smem.HISTOGRAM + (first + warp) * _PART_BYTES + 16 * lane)
        total = lanes.reduce_sum(counts[0] + counts[1] + counts[2] + counts[3])
        memory.store_integer(part.smem + smem.BIN_SUMS + 4 * (first + warp), total)
    sync_ranks(part, MAX_RANKS)
    if warp == 0:
        sums, earlier_sums = _read_all(part, smem.BIN_SUMS + 4 * (lane & -4), MAX_RANKS)
        coarse, needed, before = _narrow(_pick(sums, lane & 3), _pick(earlier_sums, lane & 3), needed)
        counts, earlier = _read_all(part, smem.HISTOGRAM + coarse * _PART_BYTES + 16 * lane, MAX_RANKS)
        owner, needed, more = _narrow(_sum(counts), _sum(earlier), needed)
        fine, found = gl.to_tensor(0), (counts[0], needed, earlier[0], before + more)
        for index in gl.static_range(1, 4):  # Only the owner's result is used.
            is_later = found[0] < found[1]
            later = counts[index], found[1] - found[0], earlier[index], found[3] + found[2]
            fine += is_later.to(gl.int32)
            found = _either(is_later, later, found)
        found = (coarse * (smem.BINS // 32) + 4 * owner + fine,) + found
        for field in gl.static_range(5):
            memory.store_integer(part.smem + smem.CUT + 4 * field, lanes.shuffle(found[field], owner))
    ptx.sync_block()
    return memory.load_vector(part.smem + smem.CUT) + (memory.load_integer(part.smem + smem.CUT + 16),)


@gluon.jit
def _read_all(part: Slice, offset: gl.tensor, MAX_RANKS: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """Four counts summed over all slices, and over the earlier ones."""
    zero = gl.to_tensor(0)
    totals, earlier = (zero, zero, zero, zero), (zero, zero, zero, zero)
    if MAX_RANKS > 1 and part.ranks > 1:
        for first in range(0, part.ranks, 4):  # More loads at once would not fit the registers.
            for rank in gl.static_range(4):
                loaded = sm90.load_cluster_vector(part.smem + offset, first + rank, first + rank < part.ranks)
                totals, earlier = (
                    _add(totals, loaded),
                    _either(first + rank < part.rank, _add(earlier, loaded), earlier),
                )
    else:
        totals = memory.load_vector(part.smem + offset)
    return totals, earlier


@gluon.jit
def _narrow(count: gl.tensor, earlier: gl.tensor, needed: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The lane at which the counts reach `needed`, how many of its own are needed, and `earlier` summed before it."""
    is_before = lanes.inclusive_scan(count) < needed
    passed, earlier = lanes.reduce_sum(gl.where(is_before, count, 0)), lanes.reduce_sum(gl.where(is_before, earlier, 0))
    return lanes.reduce_sum(is_before.to(gl.int32)), needed - passed, earlier


@gluon.jit
def _pick(four: gl.tuple, index: gl.tensor) -> gl.tensor:
    return gl.where(index < 2, gl.where(index == 0, four[0], four[1]), gl.where(index == 2, four[2], four[3]))


@gluon.jit
def _sum(four: gl.tuple) -> gl.tensor:
    return four[0] + four[1] + four[2] + four[3]


@gluon.jit
def _add(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    return left[0] + right[0], left[1] + right[1], left[2] + right[2], left[3] + right[3]


@gluon.jit
def _either(condition: gl.tensor, first: gl.tuple, second: gl.tuple) -> gl.tuple:
    chosen = ()
    for index in gl.static_range(len(first)):
        chosen += (gl.where(condition, first[index], second[index]),)
    return chosen
