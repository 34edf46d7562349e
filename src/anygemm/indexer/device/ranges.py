"""Read ranges and page tables, in Triton and Gluon kernels alike. Whatever they hold, the keys lie in their buffer.

Work is balanced by laying the segments end to end, each as long as its cost, and giving every team an equal run.
"""

import triton
import triton.language as tl

from anygemm.indexer.records import Filling, PageTable, Ranges

_SET_UP = tl.constexpr(1)  # What loading a segment's queries costs, in tiles of keys.
_ALIGNMENT = tl.constexpr(16)  # Of a span's first key, so that stores fill whole sectors.


@triton.jit
def row_range(ranges: Ranges, segment: tl.tensor, member: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first key of a segment's row, and the one after its last. A row that does not exist has none."""
    top = tl.minimum(segment, ranges.segments) * ranges.segment_rows
    exists = member < tl.minimum(ranges.segment_rows, ranges.rows - top)
    start, end = exists.to(tl.int32) * 0, tl.where(exists, ranges.keys, 0)
    if ranges.starts is not None:
        found = _entry(ranges.starts, segment, ranges.start_segment_stride, member, ranges.start_row_stride, exists)
        start = tl.minimum(tl.maximum(found, 0), ranges.keys).to(tl.int32)
    if ranges.ends is not None:
        found = _entry(ranges.ends, segment, ranges.end_segment_stride, member, ranges.end_row_stride, exists)
        end = tl.minimum(tl.maximum(found, 0) - (ranges.segment_rows - 1 - member) * ranges.lag, end).to(tl.int32)
    return start, start + tl.minimum(tl.maximum(end - start, 0), ranges.longest)


@triton.jit
def _entry(
    entries: tl.tensor, row: tl.tensor, row_stride: tl.tensor, column: tl.tensor, stride: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    offset = tl.cast(row, tl.int64) * row_stride + tl.cast(column, tl.int64) * stride
    return tl.load(entries + offset, exists, other=0)


@triton.jit
def segment_span(ranges: Ranges, segment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that any of its rows needs."""
    first, reach = segment * 0 + ranges.keys, segment * 0
    for member in range(ranges.segment_rows):
        start, end = row_range(ranges, segment, member)
        first = tl.where(start < end, tl.minimum(first, start), first)
        reach = tl.where(start < end, tl.maximum(reach, end), reach)
    return tl.minimum(first, reach) & -_ALIGNMENT, reach


@triton.jit
def span_cost(first: tl.tensor, reach: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    return tl.where(reach > first, (reach - first + KEYS - 1) // KEYS + _SET_UP, 0)


@triton.jit
def share_of_span(
    first: tl.tensor, reach: tl.tensor, cost_end: tl.tensor, begin: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys of a segment whose cost ends at `cost_end` that fall to the run from `begin` to `end`. Maybe none."""
    tiles = (reach - first + KEYS - 1) // KEYS
    skipped, taken = tl.maximum(tiles - (cost_end - begin), 0), tiles - tl.maximum(cost_end - end, 0)
    return first + skipped * KEYS, tl.minimum(first + taken * KEYS, reach)


@triton.jit
def page_entry(table: PageTable, request: tl.tensor, index: tl.tensor) -> tl.tensor:
    """For `page_of`. They are apart so that the load can be in flight for a while."""
    entries = table.entries + tl.cast(request, tl.int64) * table.request_stride
    return tl.load(entries + tl.cast(index, tl.int64) * table.stride)


@triton.jit
def page_of(table: PageTable, entry: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry, 0), table.pages - 1).to(tl.int32)


@triton.jit
def piece_to_fill(ranges: Ranges, filling: Filling, index: tl.tensor, COMPRESSED: tl.constexpr) -> tl.tuple:
    """A piece's row, and four rising columns. Those between the first two and the last two are outside its range."""
    row, first = index // filling.pieces, index % filling.pieces * filling.piece
    last = first + tl.minimum(filling.piece, filling.columns - first)
    start, end = row_range(ranges, row // ranges.segment_rows, row % ranges.segment_rows)
    if COMPRESSED:
        start, end = start * 0, end - start
    return row, first, tl.minimum(tl.maximum(start, first), last), tl.minimum(tl.maximum(end, first), last), last
