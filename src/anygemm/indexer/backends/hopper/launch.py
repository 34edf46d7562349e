"""Choose the Hopper kernel's tile, and turn a problem into its launch."""

import dataclasses

from anygemm.core.integers import align, ceil_div, lowest_bit
from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.records import KeySource, QuerySource, Tile
from anygemm.indexer.problem import Logits, Problem
from anygemm.indexer.records import Filling, PageTable, divide_work
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer, TensorMap, cache_policy, narrowest
from anygemm.runtime.plan import Plan

_MAX_QUERIES = 8  # Of a warpgroup. Each two cost four registers for their rows.
_MIN_BOX = 4  # A warp looks up 32 boxes' pages at a time, which must fill a stage.
_STAGE_KEYS = 128
_STAGES = 4


def obstacle(problem: Problem) -> tuple[str, str] | None:
    """Why this kernel cannot serve a problem, and the remedy."""
    (_, heads, head_size), keys = problem.q.shape, problem.keys
    if problem.q_scales is not None:
        return "the Hopper kernel does not take MX scales", "Use FP8 with one scale for each key"
    if heads > records.MAX_WIDTH or head_size > records.ROW_BYTES:
        limits = f"Use at most {records.MAX_WIDTH} heads of at most {records.ROW_BYTES}"
        return f"{heads} heads of {head_size} do not fit one Hopper MMA", limits
    if keys.page_table is not None and (keys.data.shape[1] % _MIN_BOX or not keys.data.has_aligned_rows):
        remedy = (
            f"Use pages of a multiple of {_MIN_BOX} keys, with the cache, its page stride and the head size aligned"
        )
        return "TMA cannot address the cache's pages", f"{remedy} to 16 bytes"
    return None


def choose_tile(problem: Problem, shared_memory: int) -> Tile:
    """The widest MMA that the queries fill. With enough of them, both warpgroups use each key that is loaded."""
    (rows, heads, head_size), is_paged = problem.q.shape, problem.keys.page_table is not None
    heads = align(heads, 8)
    most = min(records.MAX_WIDTH // heads, _MAX_QUERIES)
    shares_keys = (problem.queries if is_paged else rows) > most
    queries, box = most, _STAGE_KEYS
    if is_paged:
        warpgroups = 2 * ceil_div(problem.queries, 2 * most) if shares_keys else 1
        queries, box = ceil_div(problem.queries, warpgroups), min(lowest_bit(problem.keys.data.shape[1]), _STAGE_KEYS)
    tile = Tile(heads, queries, align(head_size, 32), shares_keys, box, steps=2 if shares_keys else 1)
    return fit_stages(
        dataclasses.replace(tile, stages=_STAGES, slots=4 if tile.slot_bytes <= 1 << 14 else 2), shared_memory
    )


def fit_stages(tile: Tile, shared_memory: int) -> Tile:
    while tile.shared_memory > shared_memory:
        tile = dataclasses.replace(tile, stages=tile.stages - 1)
    return tile


def plan_logits(plan: Plan, problem: Problem, logits: Logits) -> None:
    q, weights, keys = problem.q, problem.weights, problem.keys
    tile = plan.settings.tiling
    if not isinstance(tile, Tile):
        tile = choose_tile(problem, plan.device.shared_memory)
    ranges, teams = divide_work(problem, tile.rows, plan.sms)
    blocks, (pages, page_size, _) = teams.count * teams.members, keys.data.shape
    arguments = {
        "queries": QuerySource(
            TensorMap("query_map", q, (tile.heads, records.ROW_BYTES)),
            cache_policy(read_once=False),
            q.shape[1],
            Pointer(weights, hinted=False),
            *map(narrowest, weights.strides),
        ),
        "keys": KeySource(
            TensorMap("key_map", keys.data, (tile.box, records.ROW_BYTES)),
            cache_policy(read_once=keys.page_table is not None and teams.parts == 1),
            page_size,
            Pointer(keys.scales, hinted=False),
            *map(narrowest, keys.scales.strides[:2]),
        ),
        "table": PageTable.of(keys.page_table, pages),
        "ranges": ranges,
        "teams": teams,
        "out": Matrices.by_rows(logits.view),
        "filling": Filling.of(logits, blocks * records.FILLING_WARPS),
    }
    call = KernelCall(
        "anygemm.indexer.backends.hopper.device.kernels:hopper_logits",
        arguments,
        {"COMPRESSED": logits.compressed and keys.page_table is None, "TILE": tile},
        grid=blocks,
        warps=4,
        registers=records.REGISTERS,
        shared_memory=tile.shared_memory,
        extra_warps=records.WARPS + records.LOADER_WARPS - 4,
        summary=f"{tile.rows} queries of {tile.heads} heads by {tile.keys} keys, {tile.stages} stages",
    )
    plan.launch(call)
