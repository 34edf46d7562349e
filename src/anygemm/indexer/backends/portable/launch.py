"""Choose the portable kernel's tile, and turn a problem into its launch."""

from anygemm.core.device import Device
from anygemm.core.integers import next_power_of_two
from anygemm.indexer.backends.portable.records import KeySource, Mode, Tile
from anygemm.indexer.problem import Logits, Problem
from anygemm.indexer.records import Filling, PageTable, divide_work
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer, narrowest
from anygemm.runtime.plan import Plan

_MAX_HEADS = 128
_MAX_DEPTH = 128


def choose_tile(problem: Problem, device: Device) -> Tile:
    """A prefill's count of rows plays no part, nor does a batch's count of requests."""
    heads, head_size = problem.q.shape[1], problem.keys.head_size
    fits = heads <= _MAX_HEADS and head_size <= _MAX_DEPTH
    heads = min(max(next_power_of_two(heads), 16), _MAX_HEADS)
    depth = min(max(next_power_of_two(head_size), 32), _MAX_DEPTH)
    wanted = _MAX_HEADS if problem.keys.page_table is None else next_power_of_two(problem.queries)
    queries = min(_MAX_HEADS // heads, wanted)
    if device.kind != "nvidia" or not fits or problem.q_scales is not None:  # BF16 operands need the room.
        return Tile(64, queries, heads, depth, stages=2)
    if device.capability in (90, 100):  # Warpgroup MMA reads both sides from shared memory, so it wants width.
        return Tile(128 if queries * heads <= 64 else 64, queries, heads, depth, blocks_per_sm=3)
    # The older MMA: each warp decodes 32 keys once, and takes the queries 64 columns at a time.
    queries = min(4 * 64 // heads if device.shared_memory > 1 << 17 else 2 * 64 // heads, wanted, 8)
    products = min(max(queries * heads // 64, 1), queries)
    if queries * heads <= (128 if device.shared_memory > 1 << 17 else 64):
        return Tile(64, queries, heads, depth, warps=2, blocks_per_sm=4, products=products)
    return Tile(128, queries, heads, depth, products=products)


def plan_logits(plan: Plan, problem: Problem, logits: Logits) -> None:
    q, keys, arch = problem.q, problem.keys, plan.device.capability
    heads, head_size, (pages, page_size, key_bytes) = q.shape[1], keys.head_size, keys.data.shape
    tile = plan.settings.tiling
    if not isinstance(tile, Tile):
        tile = choose_tile(problem, plan.device)
    ranges, teams = divide_work(problem, tile.queries, plan.grid(tile.blocks_per_sm * plan.device.sms))
    blocks, alignment, is_paged = teams.count * teams.members, keys.data_alignment, keys.page_table is not None
    is_mx = problem.q_scales is not None
    mode = Mode(
        head_size,
        key_bytes,
        page_size if is_paged else 0,
        alignment,
        keys.has_whole_scales,
        in_pairs=80 <= arch < 89 and alignment > 1 and q.has_aligned_rows and not is_mx,
        in_steps=heads > tile.heads or head_size > tile.depth,
        compressed=logits.compressed and not is_paged,
        is_mx=is_mx,
        is_fp4=keys.is_fp4,
        widens=not plan.device.is_gpu,
    )
    arguments = {
        "q": Matrices.vectorised(q),
        "q_scales": problem.q_scales and Matrices.scattered(problem.q_scales),
        "weights": Matrices.scattered(problem.weights),
        "heads": heads,
        "keys": KeySource(
            Pointer(keys.data.as_bytes()),
            narrowest(keys.data.strides[0] // alignment),
            narrowest(keys.data.strides[1] // alignment),
            Pointer(keys.scales, hinted=False),
            narrowest(keys.scales.strides[0]),
            narrowest(keys.scales.strides[1]),
        ),
        "table": PageTable.of(keys.page_table, pages),
        "ranges": ranges,
        "teams": teams,
        "out": Matrices.by_rows(logits.view),
        "filling": Filling.of(logits, blocks),
    }
    call = KernelCall(
        "anygemm.indexer.backends.portable.device.kernels:portable_logits",
        arguments,
        {"TILE": tile, "MODE": mode, "ARCH": arch},
        grid=blocks,
        warps=tile.warps,
        registers=tile.registers if plan.device.kind == "nvidia" else None,
        stages=1 if mode.in_steps else tile.stages,
        summary=f"{tile.queries} queries of {tile.heads} heads by {tile.keys} keys, {tile.stages} stages",
    )
    plan.launch(call)
