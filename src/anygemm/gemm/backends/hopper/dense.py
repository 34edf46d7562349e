"""Turn a dense problem and its tiling into a launch of the Hopper kernel."""

from anygemm.core.integers import ceil_div, reciprocal
from anygemm.core.views import View
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.records import BAND_ROWS, DenseSchedule, Side, Tile, Work
from anygemm.gemm.backends.hopper.tiling import Tiling, choose_tiling, lay_out_memory
from anygemm.gemm.problem import Factor, Gaps, Problem
from anygemm.runtime.kernels import Hinted, Long, Pointer, TensorMap
from anygemm.runtime.plan import Plan


def stores_gaps(gaps: Gaps, out: View) -> bool:
    """The kernel moves whole strips of its TMA stores."""
    return launch.staged_size(out) > 0 and gaps.left % 64 == gaps.right % 64 == gaps.middle % 8 == 0


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), a, b, out, addend, bias, alpha, gaps = problem
    is_crowded = addend is not None and (bias is not None or alpha is not None)
    loads_terms = bias is not None or (addend is not None and not launch.adds_in_l2(out, addend))
    can_swap = gaps is None and not (b.is_fp4 and plan.settings.deterministic)
    demands = launch.demands(a, b, launch.staged_size(out), is_crowded, can_swap, loads_terms)
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_tiling(m, n, k, demands, plan.device, plan.sms, plan.settings.deterministic)
    tile, splits, sharers = tiling
    left, right = (b, a) if tile.swapped else (a, b)
    rows, columns = (n, m) if tile.swapped else (m, n)
    down, across = tiling.extent(m, n)
    memory, shared_memory = lay_out_memory(tiling, demands, plan.device.shared_memory)
    staged = demands.staged_size > 0 and not tile.swapped
    output, epilogue = launch.output(out, tile, staged, addend, bias, alpha, gaps)

    # TMA fills rows past the end slowly, and the stale rows that a shorter box leaves are never stored.
    right_box = min(tile.columns, columns) if sharers == 1 else tile.columns // 2
    left_side = launch.side("left_map", left, min(tile.height, rows), read_once=across == 1)
    right_side = launch.side("right_map", right, right_box, read_once=down == 1)
    # Prefetching loses where blocks share their weights, or where the previous kernel may still be running.
    prefetches = m <= tile.tokens and not plan.settings.pdl
    arguments = {
        "left": _prefetched(left_side, b, prefetches) if tile.swapped else _with_last_map(left_side, rows, tile),
        "right": right_side if tile.swapped else _prefetched(right_side, b, prefetches),
        "output": output,
        "schedule": _schedule(rows, columns, down, across, min(down, BAND_ROWS // (tile.height * sharers))),
        "work": Work(k, splits, *divmod(ceil_div(k, tile.depth), splits), Hinted(1) if tile.fp4 else sharers),
        "memory": memory,
    }
    cluster = splits * sharers
    clusters = down * across if splits > 1 else min(down * across, plan.sms // cluster)  # A split has one tile.
    summary = f"{tiling}, {memory.stages} stages, {'TMA' if staged else 'direct'} stores"
    options = {"grid": clusters * cluster, "cluster": cluster, "shared_memory": shared_memory, "summary": summary}
    plan.launch(launch.kernel_call("hopper_dense_gemm", arguments, epilogue, tile, **options))


def _prefetched(side: Side, weights: Factor, is_on: bool) -> Side:
    """On or off, it is the same kernel."""
    if weights.is_fp4 or launch.is_transposed(weights):
        return side
    data = weights.data.as_bytes()
    return side._replace(early_data=Pointer(data, hinted=False), early_stride=Long(data.strides[0] if is_on else 0))


def _with_last_map(side: Side, rows: int, tile: Tile) -> Side:
    if tile.left_transposed:
        return side
    last_rows = rows % side.box_rows or side.box_rows
    last = TensorMap("last_map", side.map.view, (last_rows, side.map.box[1]), is_used=last_rows < side.box_rows)
    return side._replace(last_map=last, last_rows=last_rows)


def _schedule(rows: int, columns: int, down: int, across: int, band: int) -> DenseSchedule:
    full_bands, last_band = divmod(down, band)
    reciprocals = (Long(reciprocal(divisor)) for divisor in (band * across, band, last_band or 1))
    return DenseSchedule(rows, columns, down * across, band, band * across, full_bands, last_band, *reciprocals)
