"""The checked description of a call for logits, which every back end takes.

Each query is a row of the result. Without a page table, each query counts as a request of its own.
"""

from typing import NamedTuple

from anygemm.core.views import View
from anygemm.formats.records import Format
from anygemm.indexer.keys import Keys


class Queries(NamedTuple):
    data: View  # [rows, heads, bytes of a head]
    scales: View | None  # [rows, heads]: a word of packed MX scales for each head, if the format has scales.
    format: Format

    def rows(self, first: int, count: int) -> "Queries":
        return Queries(self.data.rows(first, count), self.scales and self.scales.rows(first, count), self.format)


class Bounds(NamedTuple):
    """The range of keys that each query scores, as the caller gave it. Kernels clamp it to the two limits."""

    starts: View | None  # [requests, queries]. None means 0.
    ends: View | None  # [requests, queries]. None means `max_end`.
    max_end: int
    max_length: int  # A longer range is cut short.
    causal: bool = False  # `ends` repeats the end of a request's last query. Each earlier one scores one key less.

    def of_requests(self, first: int, count: int) -> "Bounds":
        starts, ends = (view and view.rows(first, count) for view in (self.starts, self.ends))
        return self._replace(starts=starts, ends=ends)

    def of_queries(self, first: int, count: int) -> "Bounds":
        starts, ends = (view and view.transposed().rows(first, count).transposed() for view in (self.starts, self.ends))
        return self._replace(starts=starts, ends=ends)


class Problem(NamedTuple):
    q: Queries
    weights: View  # [rows, heads]
    keys: Keys
    bounds: Bounds
    queries_per_request: int

    @property
    def rows(self) -> int:
        return self.q.data.shape[0]

    @property
    def heads(self) -> int:
        return self.q.data.shape[1]

    @property
    def requests(self) -> int:
        return self.rows // self.queries_per_request

    def of_requests(self, first: int, count: int) -> "Problem":
        """The part that scores these consecutive requests."""
        table, queries = self.keys.page_table, self.queries_per_request
        keys = self.keys._replace(page_table=table and table.rows(first, count))
        rows = first * queries, count * queries
        return Problem(
            self.q.rows(*rows), self.weights.rows(*rows), keys, self.bounds.of_requests(first, count), queries
        )

    def of_queries(self, first: int, count: int) -> "Problem":
        """The part that scores these consecutive queries. There must be one request, and its bounds not causal."""
        q, weights = self.q.rows(first, count), self.weights.rows(first, count)
        return Problem(q, weights, self.keys, self.bounds.of_queries(first, count), count)


class Logits(NamedTuple):
    """A matrix with a row for each query."""

    view: View
    compressed: bool  # Key j is in column `j - start` of its row. Otherwise it is in column j.
    fill: bool = False  # Write -inf outside each row's range.
