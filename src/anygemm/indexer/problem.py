"""The checked description of a call for logits, which every back end takes."""

from typing import NamedTuple

from anygemm.core.views import View
from anygemm.indexer.keys import Keys


class Bounds(NamedTuple):
    """Each row's range of keys, before it is clamped. Without a page table, each row counts as a request."""

    starts: View | None  # [requests, queries]. None means 0.
    ends: View | None  # Likewise. None means `keys`.
    keys: int  # No range passes this.
    longest: int  # A longer range is cut short.
    staggered: bool = False  # `ends` holds the last query's, and each earlier query sees one key less.

    def of_requests(self, first: int, count: int) -> "Bounds":
        starts, ends = (view and view.rows(first, count) for view in (self.starts, self.ends))
        return self._replace(starts=starts, ends=ends)

    def of_queries(self, first: int, count: int) -> "Bounds":
        starts, ends = (view and view.transposed().rows(first, count).transposed() for view in (self.starts, self.ends))
        return self._replace(starts=starts, ends=ends)


class Problem(NamedTuple):
    q: View  # [requests * queries, heads, head size], or half as many bytes of FP4.
    weights: View  # [requests * queries, heads]
    keys: Keys
    bounds: Bounds
    queries: int  # Of a request.
    q_scales: View | None = None  # Like `weights`: words of MX scales. With them, the keys' scales are such words too.

    @property
    def requests(self) -> int:
        return self.q.shape[0] // self.queries

    def of_requests(self, first: int, count: int) -> "Problem":
        table = self.keys.page_table
        keys = self.keys._replace(page_table=table and table.rows(first, count))
        rows = self._of_rows(first * self.queries, count * self.queries)
        return rows._replace(keys=keys, bounds=self.bounds.of_requests(first, count))

    def of_queries(self, first: int, count: int) -> "Problem":
        """Of a single request, whose bounds are not staggered."""
        return self._of_rows(first, count)._replace(bounds=self.bounds.of_queries(first, count), queries=count)

    def _of_rows(self, first: int, count: int) -> "Problem":
        q, weights = (view.rows(first, count) for view in (self.q, self.weights))
        return self._replace(q=q, weights=weights, q_scales=self.q_scales and self.q_scales.rows(first, count))


class Logits(NamedTuple):
    """A matrix with a row for each query."""

    view: View
    compressed: bool  # A row's first key is in column 0, rather than in the column of its number.
    fill: bool = False  # Write -inf outside each row's range.
