"""Arguments that the kernels of every back end share. On the host their fields are kernel arguments, and in a
kernel their values.

Kernels see the rows of the result in *groups*, whose rows are scored against the same keys. A group is a paged
request's queries, or in prefill one tile of consecutive rows. `device/scheduler.py` tells how CTAs divide them.
"""

from typing import Any, NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.indexer.problem import Bounds, Logits, Problem
from anygemm.runtime.kernels import Pointer, narrowest

_MIN_FILL_COLUMNS = 1024  # A smaller chunk would not repay the loads of its row's range.


class Ranges(NamedTuple):
    """`Bounds`, indexed by group and by row within the group. The last group may be short."""

    starts: Any
    start_group_stride: Any
    start_row_stride: Any
    ends: Any
    end_group_stride: Any
    end_row_stride: Any
    groups: Any
    rows_per_group: Any
    rows: Any
    max_end: Any
    max_length: Any
    causal: Any  # 0 or 1

    @classmethod
    def of(cls, bounds: Bounds, requests: int, queries: int, requests_per_group: int = 1) -> "Ranges":
        """Several requests may form a group only if each has one query."""

        def addressing(view: View | None) -> tuple[Any, Any, Any]:
            if view is None:
                return None, None, None
            row_stride = view.strides[1] if requests_per_group == 1 else view.strides[0]
            return Pointer(view, hinted=False), narrowest(view.strides[0] * requests_per_group), narrowest(row_stride)

        sizes = ceil_div(requests, requests_per_group), queries * requests_per_group, requests * queries
        limits = bounds.max_end, bounds.max_length, int(bounds.causal)
        return cls(*addressing(bounds.starts), *addressing(bounds.ends), *sizes, *limits)


class PageTable(NamedTuple):
    entries: Any
    request_stride: Any
    entry_stride: Any
    cache_pages: Any

    @classmethod
    def of(cls, table: View | None, cache_pages: int) -> "PageTable | None":
        if table is None:
            return None
        return cls(Pointer(table, hinted=False), narrowest(table.strides[0]), narrowest(table.strides[1]), cache_pages)


class Schedule(NamedTuple):
    """The work is cut into equal partitions. The CTAs of one take a group's query tiles side by side. They read the
    same keys at the same time, so the cache comes from DRAM only once."""

    partitions: Any
    ctas_per_partition: Any
    query_tiles: Any  # In each group.


class Fill(NamedTuple):
    """To write the -inf outside the ranges, each row is cut into chunks, which the CTAs or warps take in turn."""

    columns: Any
    chunk_columns: Any
    chunks_per_row: Any

    @classmethod
    def of(cls, logits: Logits, workers: int) -> "Fill | None":
        if not logits.fill:
            return None
        rows, columns = logits.view.shape
        chunk_columns = align(ceil_div(columns, ceil_div(4 * workers, rows)), _MIN_FILL_COLUMNS)
        return cls(columns, chunk_columns, ceil_div(columns, chunk_columns))


class WorkTile(NamedTuple):
    """What the tile scheduler gives a CTA: one query tile of a group, and an interval of keys. Device only."""

    group: Any
    row_in_group: Any  # The query tile's first row.
    first_key: Any
    end_key: Any


def schedule_work(problem: Problem, block_queries: int, max_ctas: int) -> tuple[Ranges, Schedule]:
    requests_per_group = block_queries if problem.keys.page_table is None else 1
    query_tiles = ceil_div(problem.queries_per_request, block_queries)
    ctas_per_partition = min(query_tiles, max_ctas)
    ranges = Ranges.of(problem.bounds, problem.requests, problem.queries_per_request, requests_per_group)
    return ranges, Schedule(max_ctas // ctas_per_partition, ctas_per_partition, query_tiles)
