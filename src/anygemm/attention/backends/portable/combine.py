"""The second launch of split-KV attention. It reads only partial results, so it can follow any attention kernel."""

from anygemm.attention.problem import Problem
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_MIN_SPLITS = 4  # All smaller numbers share one kernel.
_FEW_HEADS = 32
# A tile is (heads, splits times columns). One warp takes it, as several would have to exchange their sums.
# Many heads get larger tiles, as thousands of small CTAs take longer to launch than to run.
_SMALL_TILE, _LARGE_TILE = (1, 1024), (2, 2048)


def plan_combine(plan: Plan, partial_out: View, partial_lse: View, problem: Problem, splits: int) -> None:
    """The partial results are contiguous and normalised, with `splits` consecutive rows for each token.

    They leave out the sinks, which are applied here. A split with no keys holds zeros and -inf.
    """
    out, lse = problem.out, problem.lse
    tokens, heads, value_size = out.shape
    max_splits = max(next_power_of_two(splits), _MIN_SPLITS)
    block_heads, head_values = _SMALL_TILE if heads <= _FEW_HEADS else _LARGE_TILE
    block_columns = head_values // max_splits
    column_tiles = max(ceil_div(value_size, block_columns), 1)
    head_tiles = ceil_div(heads, block_heads)
    tiles = tokens * head_tiles * column_tiles
    arguments = {
        "partial_out": Pointer(partial_out),
        "partial_lse": Pointer(partial_lse),
        "sinks": problem.sinks and Matrices.scattered(problem.sinks),
        "out": Pointer(out),
        "lse": Pointer(lse),
        "heads": heads,
        "splits": splits,
        "head_tiles": head_tiles,
        "column_tiles": column_tiles,
        "tiles": tiles,
        "value_size": Hinted(value_size, wide=False),
    }
    constants = {
        "MAX_SPLITS": max_splits,
        "BLOCK_HEADS": block_heads,
        "BLOCK_COLUMNS": block_columns,
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.attention.backends.portable.device.kernels:combine_splits",
        arguments,
        constants,
        grid=plan.grid(tiles),
        warps=1,
        summary=f"combine {splits} partial results",
    )
    plan.launch(call)
