"""The checked description of a selection, which every back end takes."""

from collections.abc import Callable
from typing import NamedTuple

from anygemm.core.views import View
from anygemm.indexer.problem import Bounds, Logits

MAX_TOP_K = 8192  # A CTA must hold twice as many candidates in its registers.


class Selection(NamedTuple):
    logits: Logits
    bounds: Bounds
    queries_per_request: int
    out: View  # [rows, k]
    as_slots: bool = False  # Give each key's index among all keys, rather than its offset in its row's range.
    page_table: View | None = None  # Given where those indices are slots of a paged cache.
    cache_shape: tuple[int, int] = (1, 1)  # The cache's pages, and its page size.


Selector = Callable[[Selection], None]  # Adds a selection's steps to a plan.
