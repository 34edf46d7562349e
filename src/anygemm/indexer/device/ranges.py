"""Read ranges and page tables, in Triton and Gluon kernels alike. Every value is clamped, so whatever the tensors
hold, the keys lie inside their buffer."""

import triton
import triton.language as tl

from anygemm.indexer.records import Fill, PageTable, Ranges


@triton.jit
def row_range(ranges: Ranges, group: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first key of a group's row, and the one after its last. A row that does not exist gets an empty range."""
    first_row = tl.minimum(group, ranges.groups) * ranges.rows_per_group
    exists = row < tl.minimum(ranges.rows_per_group, ranges.rows - first_row)
    start, end = exists.to(tl.int32) * 0, tl.where(exists, ranges.max_end, 0)
    if ranges.starts is not None:
        given = _load_bound(ranges.starts, group, ranges.start_group_stride, row, ranges.start_row_stride, exists)
        start = tl.minimum(tl.maximum(given, 0), ranges.max_end).to(tl.int32)
    if ranges.ends is not None:
        given = _load_bound(ranges.ends, group, ranges.end_group_stride, row, ranges.end_row_stride, exists)
        end = tl.minimum(tl.maximum(given, 0) - (ranges.rows_per_group - 1 - row) * ranges.causal, end).to(tl.int32)
    return start, start + tl.minimum(tl.maximum(end - start, 0), ranges.max_length)


@triton.jit
def _load_bound(
    bounds: tl.tensor, group: tl.tensor, group_stride: tl.tensor, row: tl.tensor, stride: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    offset = tl.cast(group, tl.int64) * group_stride + tl.cast(row, tl.int64) * stride
    return tl.load(bounds + offset, exists, other=0)


@triton.jit
def load_page_entry(table: PageTable, request: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The raw entry. `clamp_page` is a separate step, so that a caller can work on while the load is in flight."""
    entries = table.entries + tl.cast(request, tl.int64) * table.request_stride
    return tl.load(entries + tl.cast(index, tl.int64) * table.entry_stride)


@triton.jit
def clamp_page(table: PageTable, entry: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(entry, 0), table.cache_pages - 1).to(tl.int32)


@triton.jit
def chunk_to_fill(ranges: Ranges, fill: Fill, chunk: tl.tensor, COMPRESSED: tl.constexpr) -> tl.tuple:
    """`(row, left, live_start, live_end, right)`: -inf belongs in [left, live_start) and in [live_end, right)."""
    row, left = chunk // fill.chunks_per_row, chunk % fill.chunks_per_row * fill.chunk_columns
    right = left + tl.minimum(fill.chunk_columns, fill.columns - left)
    start, end = row_range(ranges, row // ranges.rows_per_group, row % ranges.rows_per_group)
    if COMPRESSED:
        start, end = start * 0, end - start
    return row, left, tl.minimum(tl.maximum(start, left), right), tl.minimum(tl.maximum(end, left), right), right
