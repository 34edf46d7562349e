"""Turn a grouped problem into a launch of the Hopper kernel."""

import dataclasses

from anygemm.core.activations import kernel_form
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.formats.conversions import gatherable
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.grouped_tiling import Load, choose_tile, gating_pays, gating_tile, paired
from anygemm.gemm.backends.hopper.records import GatedOutput, Side, Tile, Work
from anygemm.gemm.backends.hopper.tiling import Demands, Tiling, lay_out_memory
from anygemm.gemm.layout import Layout
from anygemm.gemm.problem import GATED_BLOCK, K_BLOCK, MMA_DEPTH, Factor, Gating, GroupedProblem, Groups
from anygemm.runtime.kernels import Hinted, Long, Pointer
from anygemm.runtime.plan import Plan

_MANY_ROWS = 512  # Of an expert. With more, few tiles are short, and one load a stage beats two.
_MOST_ROWS = 1.3  # Of an expert, as a multiple of the mean.


def fuses_gating(plan: Plan, a_block: int, b: Operand, groups: Groups) -> bool:
    """The fused result is rounded less often, so deterministic mode must not choose by the batch."""
    experts, n, k = b.data.shape
    demands = Demands(min(a_block, b.block[2], K_BLOCK), min(b.block[1], 128), staged_size=1)
    demands = demands._replace(can_swap=_can_swap(plan, b, groups))
    is_whole = n % (2 * GATED_BLOCK) == 0 and groups.kind == "ends" and groups.alignment % 16 == 0
    if not (is_whole and b.data.numel and demands.scale_depth >= MMA_DEPTH and gating_tile(demands)):
        return False
    load = Load.of(groups, experts, n, k)
    return plan.settings.deterministic or gating_pays(load, demands, plan.device.sms)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    (_, n, k), a, b, out, groups, sources, gating, addend, _order = problem
    can_stage = groups.kind == "counts" or groups.alignment % 16 == 0  # A warp stores 16 rows, all of one expert.
    demands = launch.demands(a, b, launch.staged_size(out) * can_stage, addend is not None, _can_swap(plan, b, groups))
    load = Load.of(groups, b.data.shape[0], n, k, sources is not None)
    tiling = plan.settings.tiling
    if gating and (fused := gating_tile(demands)):
        tiling = paired(fused, load, plan.sms)
    elif not isinstance(tiling, Tiling):
        tiling = paired(choose_tile(load, demands, plan.device.sms), load, plan.sms)
    form = kernel_form(gating.activation)[0] if gating else None
    tile = dataclasses.replace(tiling.tile, layout=groups.kind, gathers=sources is not None, gating=form)
    sharers = tiling.sharers
    memory, shared_memory = lay_out_memory(Tiling(tile), demands, plan.device.shared_memory)
    layout = Layout.of_product(problem, tile.features)

    staged = demands.staged_size > 0 and not tile.swapped
    output, epilogue = (
        (_gated(out, gating, tile), "store_gated") if gating else launch.output(out, tile, staged, addend)
    )
    tokens, weights = _tokens(plan, problem, tile), _weights(problem, tile, sharers)
    arguments = {
        "left": weights if tile.swapped else tokens,
        "right": tokens if tile.swapped else weights,
        "output": output,
        "layout": layout,
        "work": Work(k, Hinted(1), ceil_div(k, tile.depth), 0, sharers if tile.can_pair else Hinted(1)),
        "memory": memory,
    }
    ending = f"fused {form}" if gating else "TMA stores" if staged else "direct stores"
    options = {
        "grid": min(problem.most_tiles_down(tile.tokens) * layout.across, plan.sms),
        "cluster": sharers,
        "shared_memory": shared_memory,
        "summary": f"{tiling}, {memory.stages} stages, {'gathered rows, ' * tile.gathers}{ending}",
    }
    plan.launch(launch.kernel_call("hopper_grouped_gemm", arguments, epilogue, tile, **options))


def _can_swap(plan: Plan, b: Factor, groups: Groups) -> bool:
    """FP4 rounds differently on the left. The other swapped tiles are so narrow that many rows take 4 times as long."""
    return not (plan.settings.deterministic if b.is_fp4 else groups.is_guess)


def _tokens(plan: Plan, problem: GroupedProblem, tile: Tile) -> Side:
    a, groups, sources = problem.a, problem.groups, problem.sources
    alignment = tile.tokens if groups.kind == "counts" else groups.alignment
    most_rows = _MOST_ROWS * groups.expected_rows
    if tile.swapped:
        parts = [rows for rows in range(8, tile.tokens, 8) if tile.tokens % rows == 0] if tile.fp4 else []
        box_rows = next((rows for rows in parts if rows >= most_rows), tile.tokens)
        side = launch.side("right_map", a, min(box_rows, a.shape[-2]), False, alignment)
    else:
        box_rows = min(max(next_power_of_two(int(most_rows)), 16), 128 if most_rows > _MANY_ROWS else 64, tile.height)
        side = launch.side("left_map", a, box_rows, False, alignment)
    if sources is None:
        return side
    assert isinstance(a, Operand), "the warps that gather run only with scales"
    data = gatherable(plan, a.data)
    stride = data.strides[0] if data.shape[0] > 1 else 0
    return side._replace(map=None, sources=Pointer(sources, False), data=Pointer(data.as_bytes()), data_stride=stride)


def _weights(problem: GroupedProblem, tile: Tile, sharers: int) -> Side:
    box_rows = tile.columns // 2 if sharers > 1 else min(tile.features, problem.shape[1])
    read_once = _MOST_ROWS * problem.groups.expected_rows <= tile.tokens
    side = launch.side("left_map" if tile.swapped else "right_map", problem.b, box_rows, read_once)
    return launch.reordered(side, problem.order)


def _gated(out: View, gating: Gating, tile: Tile) -> GatedOutput:
    row_stride, column_stride = map(Long, gating.scales.strides)
    scales, floor = Pointer(gating.scales, hinted=False), Scheme((1, GATED_BLOCK)).floor
    _, alpha, beta, clamp = kernel_form(gating.activation)
    return GatedOutput(launch.output_map(out, tile), scales, row_stride, column_stride, floor, alpha, beta, clamp)
