"""Turn a grouped problem into a launch of the Hopper kernel."""

import dataclasses

from anygemm.core.activations import kernel_form
from anygemm.core.formats import Operand
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.gemm.hopper import launch
from anygemm.gemm.hopper.grouped_tiling import Load, choose_tile, gating_pays, gating_tile
from anygemm.gemm.hopper.records import GatedOutput, Side, Tile, Work
from anygemm.gemm.hopper.tiling import Demands, Tiling, lay_out_memory
from anygemm.gemm.layout import Layout
from anygemm.gemm.problem import GATED_BLOCK, K_BLOCK, MMA_DEPTH, Gating, GroupedProblem, Groups, RowOrder
from anygemm.quant.operands import gatherable
from anygemm.quant.scheme import Scheme
from anygemm.runtime.kernels import Hinted, Long, Pointer
from anygemm.runtime.plan import Plan


def fuses_gating(plan: Plan, a_block: int, b: Operand, groups: Groups, order: RowOrder) -> bool:
    """The fused result is rounded less often, so deterministic mode must not choose by the batch."""
    experts, n, k = b.data.shape
    demands = Demands(min(a_block, b.block[2], K_BLOCK), min(b.block[1], 128), staged_size=1)
    is_whole = n % (2 * GATED_BLOCK) == 0 and groups.kind == "ends" and groups.alignment % 16 == 0
    if not (is_whole and b.data.numel and demands.scale_depth >= MMA_DEPTH and gating_tile(demands)):
        return False
    load = Load(experts, groups.expected_rows, groups.alignment, n, k)
    return plan.settings.deterministic or gating_pays(load, demands, plan.device.sms)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    (_, n, k), a, b, out, groups, sources, gating, addend, _order = problem
    experts = b.data.shape[0]
    can_stage = groups.kind == "counts" or groups.alignment % 16 == 0  # A warp stores 16 rows, all of one expert.
    demands = launch.demands(a, b, launch.staged_size(out) * can_stage, is_crowded=addend is not None)
    if gating and (fused := gating_tile(demands)):
        tile = fused
    elif isinstance(plan.settings.tiling, Tiling):
        tile = plan.settings.tiling.tile
    else:
        tile = choose_tile(Load(experts, groups.expected_rows, groups.alignment, n, k), demands, plan.device.sms)
    form = kernel_form(gating.activation)[0] if gating else None
    tile = dataclasses.replace(tile, layout=groups.kind, gathers=sources is not None, gating=form)
    memory, shared_memory = lay_out_memory(Tiling(tile), demands, plan.device.shared_memory)
    layout = Layout.of_product(problem, tile.result_columns)

    most_rows = 1.3 * groups.expected_rows
    box_rows = min(max(next_power_of_two(int(most_rows)), 16), 64)
    left = launch.side("left_map", a, box_rows, False, tile.rows if groups.kind == "counts" else groups.alignment)
    staged = demands.staged_size > 0
    output, epilogue = (
        (_gated(out, gating, tile), "store_gated") if gating else launch.output(out, tile, staged, addend)
    )
    arguments = {
        "left": _gathering(plan, left, a.data, sources) if sources else left,
        "right": launch.side("right_map", b, min(tile.result_columns, n), read_once=most_rows <= tile.rows),
        "output": output,
        "layout": layout,
        "work": Work(k, Hinted(1), ceil_div(k, tile.depth), 0, Hinted(1)),
        "memory": memory,
    }
    ending = f"fused {form}" if gating else "TMA stores" if staged else "direct stores"
    options = {
        "grid": min(problem.most_tiles_down(tile.rows) * layout.across, plan.sms),
        "shared_memory": shared_memory,
        "summary": f"{Tiling(tile)}, {memory.stages} stages, {'gathered rows, ' * tile.gathers}{ending}",
    }
    plan.launch(launch.kernel_call("hopper_grouped_gemm", arguments, epilogue, tile, **options))


def _gathering(plan: Plan, side: Side, data: View, sources: View) -> Side:
    data = gatherable(plan, data)
    stride = data.strides[0] if data.shape[0] > 1 else 0
    return side._replace(map=None, sources=Pointer(sources, False), data=Pointer(data.as_bytes()), data_stride=stride)


def _gated(out: View, gating: Gating, tile: Tile) -> GatedOutput:
    row_stride, column_stride = map(Long, gating.scales.strides)
    scales, floor = Pointer(gating.scales, hinted=False), Scheme((1, GATED_BLOCK)).floor
    _, alpha, beta, clamp = kernel_form(gating.activation)
    return GatedOutput(launch.output_map(out, tile), scales, row_stride, column_stride, floor, alpha, beta, clamp)
