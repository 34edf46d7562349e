"""The second launch of split-KV attention. It reads only partial results, so it can follow any attention kernel."""

from anygemm.attention.problem import Problem
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

_BLOCK_COLUMNS = 512
_MIN_UNROLL = 8  # All smaller numbers of splits share one kernel.


def plan_combine(plan: Plan, partial_out: View, partial_lse: View, problem: Problem, splits: int) -> None:
    """The partial results are contiguous and normalised, with `splits` consecutive rows for each token.

    They leave out the sinks, which are applied here. A split with no keys holds zeros and -inf.
    """
    out, lse = problem.out, problem.lse
    _, heads, value_size = out.shape
    column_tiles = max(ceil_div(value_size, _BLOCK_COLUMNS), 1)
    arguments = {
        "partial_out": Pointer(partial_out),
        "partial_lse": Pointer(partial_lse),
        "sinks": problem.sinks and Matrices.scattered(problem.sinks),
        "out": Pointer(out),
        "lse": Pointer(lse),
        "heads": heads,
        "splits": splits,
        "column_tiles": column_tiles,
        "tiles": lse.numel * column_tiles,
        "value_size": Hinted(value_size, wide=False),
    }
    constants = {
        "MAX_SPLITS": max(next_power_of_two(splits), _MIN_UNROLL),
        "BLOCK_COLUMNS": _BLOCK_COLUMNS,
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.attention.backends.portable.device.kernels:combine_splits",
        arguments,
        constants,
        grid=plan.grid(lse.numel * column_tiles),
        summary=f"combine {splits} partial results",
    )
    plan.launch(call)
