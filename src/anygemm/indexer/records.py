"""Arguments of the indexer's kernels. On the host their fields are kernel arguments, and in a kernel their values."""

from typing import Any, NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.core.views import View
from anygemm.indexer.problem import Bounds, Logits, Problem
from anygemm.runtime.kernels import Pointer, narrowest

_FILL_COLUMNS = 1024  # The least that is worth looking up a row's range for.


class Ranges(NamedTuple):
    """`Bounds`, for rows in segments: runs of rows that pass over their keys together. The last may be short."""

    starts: Any
    start_segment_stride: Any
    start_row_stride: Any
    ends: Any
    end_segment_stride: Any
    end_row_stride: Any
    segments: Any
    segment_rows: Any
    rows: Any
    keys: Any
    longest: Any
    lag: Any  # How many keys less each row has than the next in its segment.

    @classmethod
    def of(cls, bounds: Bounds, requests: int, queries: int, together: int = 1) -> "Ranges":
        """A segment is a request, or `together` requests of one row each."""

        def addressing(view: View | None) -> tuple[Any, Any, Any]:
            if view is None:
                return None, None, None
            row_stride = view.strides[1] if together == 1 else view.strides[0]
            return Pointer(view, hinted=False), narrowest(view.strides[0] * together), narrowest(row_stride)

        sizes = ceil_div(requests, together), queries * together, requests * queries, bounds.keys, bounds.longest
        return cls(*addressing(bounds.starts), *addressing(bounds.ends), *sizes, int(bounds.staggered))


class PageTable(NamedTuple):
    entries: Any
    request_stride: Any
    stride: Any
    pages: Any  # Of the cache.

    @classmethod
    def of(cls, table: View | None, pages: int) -> "PageTable | None":
        if table is None:
            return None
        return cls(Pointer(table, hinted=False), narrowest(table.strides[0]), narrowest(table.strides[1]), pages)


class Teams(NamedTuple):
    """A segment with more rows than a tile is cut into parts. A team's blocks take them side by side, over the
    same keys at the same time, so that the cache is read from memory once."""

    count: Any
    members: Any
    parts: Any


class Filling(NamedTuple):
    """How the -inf outside the ranges is dealt out: in pieces of rows."""

    columns: Any
    piece: Any
    pieces: Any  # Of a row.

    @classmethod
    def of(cls, logits: Logits, workers: int) -> "Filling | None":
        rows, columns = logits.view.shape
        piece = align(ceil_div(columns, ceil_div(4 * workers, rows)), _FILL_COLUMNS)
        return cls(columns, piece, ceil_div(columns, piece)) if logits.fill else None


class Run(NamedTuple):
    """In a kernel: the keys that a block scores for a tile of a segment's rows."""

    segment: Any
    member: Any  # The first of those rows, counted within the segment.
    first: Any
    end: Any


def divide_work(problem: Problem, tile_rows: int, blocks: int) -> tuple[Ranges, Teams]:
    together = tile_rows if problem.keys.page_table is None else 1
    parts = ceil_div(problem.queries, tile_rows)
    members = min(parts, blocks)
    return Ranges.of(problem.bounds, problem.requests, problem.queries, together), Teams(
        blocks // members, members, parts
    )
