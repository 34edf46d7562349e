"""Turn a dense problem and its tiling into a launch of the Hopper kernel."""

import torch

from anygemm.core.integers import ceil_div, reciprocal
from anygemm.gemm.hopper import launch
from anygemm.gemm.hopper.records import BAND_ROWS, DenseSchedule, Work
from anygemm.gemm.hopper.tiling import Demands, Tiling, choose_tiling, lay_out_memory
from anygemm.gemm.problem import K_BLOCK, Problem
from anygemm.runtime.kernels import Long
from anygemm.runtime.plan import Plan


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), a, b, out, addend, bias, _, _ = problem
    demands = Demands(problem.scale_depth, min(b.block[0], 128), launch.staged_size(out), bool(addend and bias))
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(m, n, k, demands, plan.device, plan.sms, plan.settings.deterministic)
    tile, splits, sharers = tiling
    left, right = (b, a) if tile.swapped else (a, b)
    rows, columns = (n, m) if tile.swapped else (m, n)
    down, across = tiling.extent(m, n)
    memory, shared_memory = lay_out_memory(tiling, demands, plan.device.shared_memory)
    staged = demands.staged_size > 0 and not tile.swapped
    epilogue = "store_staged" if staged else "store_direct"
    if staged and addend == out and out.dtype == torch.float32 and bias is None:
        epilogue, addend = "add_staged", None

    # TMA fills rows past the end slowly, and the stale rows that a shorter box leaves are never stored.
    right_box = min(tile.columns, columns) if sharers == 1 else tile.columns // 2
    arguments = {
        "left": launch.side("left_map", left, min(tile.rows, rows), read_once=across == 1),
        "right": launch.side("right_map", right, right_box, read_once=down == 1),
        "output": launch.output(out, addend, bias, tile, staged),
        "schedule": _schedule(rows, columns, down, across, min(down, BAND_ROWS // (tile.rows * sharers))),
        "work": Work(k, splits, *divmod(ceil_div(k, K_BLOCK), splits), sharers),
        "memory": memory,
    }
    cluster = splits * sharers
    clusters = down * across if splits > 1 else min(down * across, plan.sms // cluster)  # A split has one tile.
    summary = f"{tiling}, {memory.stages} stages, {'TMA' if staged else 'direct'} stores"
    options = {"grid": clusters * cluster, "cluster": cluster, "shared_memory": shared_memory, "summary": summary}
    plan.launch(launch.kernel_call("hopper_dense_gemm", arguments, epilogue, tile, **options))


def _schedule(rows: int, columns: int, down: int, across: int, band: int) -> DenseSchedule:
    full_bands, last_band = divmod(down, band)
    reciprocals = (Long(reciprocal(divisor)) for divisor in (band * across, band, last_band or 1))
    return DenseSchedule(rows, columns, down * across, band, band * across, full_bands, last_band, *reciprocals)
