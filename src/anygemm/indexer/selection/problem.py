"""The checked description of a selection, which every back end takes."""

from collections.abc import Callable
from typing import NamedTuple

from anygemm.core.views import View
from anygemm.indexer.problem import Bounds, Logits

MAX_TOP_K = 8192  # A block holds at least twice as many candidates in its registers.


class Selection(NamedTuple):
    logits: Logits
    bounds: Bounds
    queries: int  # Of a request.
    out: View  # [rows, k]
    as_slots: bool = False  # Give each key's place among all keys, rather than in its row's range.
    page_table: View | None = None  # For slots in a cache.
    cache_shape: tuple[int, int] = (1, 1)  # Its pages and their size.


Selector = Callable[[Selection], None]  # Adds a selection to a plan.
