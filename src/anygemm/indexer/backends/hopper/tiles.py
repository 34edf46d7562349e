"""Choose the Hopper kernel's tile: a pure function of the problem and the size of shared memory."""

import dataclasses

from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.indexer.backends.hopper.records import MAX_MMA_N, LogitsTile
from anygemm.indexer.problem import Problem

_MAX_WARPGROUP_QUERIES = 8  # Each pair of queries costs a thread four registers for its output row.
_BLOCK_KEYS = 128
_KEY_STAGES = 4  # More gain nothing.


def choose_tile(problem: Problem, shared_memory: int) -> LogitsTile:
    """The widest MMA that the queries fill. If they fill more than one, both warpgroups use each key that is loaded."""
    (rows, heads, head_size), is_paged = problem.q.data.shape, problem.keys.page_table is not None
    heads, request_queries = align(heads, 8), problem.queries_per_request
    most = min(MAX_MMA_N // heads, _MAX_WARPGROUP_QUERIES)
    shares_keys = (request_queries if is_paged else rows) > most
    queries, box_keys = most, _BLOCK_KEYS
    if is_paged:
        warpgroups = 2 * ceil_div(request_queries, 2 * most) if shares_keys else 1
        queries = ceil_div(request_queries, warpgroups)
        box_keys = min(lowest_bit(problem.keys.data.shape[1]), _BLOCK_KEYS)  # A box must not cross a page's end.
    tile = LogitsTile(heads, queries, align(head_size, 32), shares_keys, box_keys, 2 if shares_keys else 1, _KEY_STAGES)
    if tile.query_stage_bytes <= 1 << 14:
        tile = dataclasses.replace(tile, query_stages=4)
    while tile.shared_memory > shared_memory:
        tile = dataclasses.replace(tile, key_stages=tile.key_stages - 1)
    return tile
