"""Turn a K-grouped problem into a launch of the Hopper kernel."""

import dataclasses

import torch

from anygemm.core.integers import ceil_div
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.records import MAP_BYTES, QUEUE_SLOTS, Side, Work
from anygemm.gemm.backends.hopper.tiling import Tiling, choose_batch_tiling, lay_out_memory
from anygemm.gemm.layout import DepthLayout
from anygemm.gemm.problem import Factor, KGroupedProblem
from anygemm.runtime.kernels import Hinted, Long, Pointer
from anygemm.runtime.plan import Plan


def plan_k_grouped(plan: Plan, problem: KGroupedProblem) -> None:
    (m, n, k), a, b, out, depths, addend = problem
    groups = out.shape[0]
    is_crowded = addend is not None and not launch.adds_in_l2(out, addend)
    demands = launch.demands(a, b, launch.staged_size(out), is_crowded)._replace(scale_depth=problem.scale_depth)
    tiling = plan.settings.tiling
    if not isinstance(tiling, Tiling):
        tiling = choose_batch_tiling(groups, m, n, ceil_div(k, groups), demands, plan.device, plan.sms)
    tile, sharers = dataclasses.replace(tiling.tile, depths=depths.kind), tiling.sharers
    memory, shared_memory = lay_out_memory(Tiling(tile), demands, plan.device.shared_memory)
    down, across = tiling.extent(m, n)
    grid = min(groups * down * across, plan.sms // sharers) * sharers
    maps = plan.allocate((grid, QUEUE_SLOTS, 2, MAP_BYTES), torch.uint8)
    output, epilogue = launch.output(out, tile, demands.staged_size > 0, addend)
    arguments = {
        "left": _side("left_map", a, tile.height, depths.is_flat),
        "right": _side("right_map", b, min(tile.columns, n) if sharers == 1 else tile.columns // 2, depths.is_flat),
        "output": output,
        "layout": DepthLayout.of(problem),
        "work": Work(k, Hinted(1), 0, 0, sharers, Pointer(maps), int(addend == out)),
        "memory": memory,
    }
    summary = f"{tiling}, {memory.stages} stages, {'TMA' if demands.staged_size else 'direct'} stores"
    options = {"grid": grid, "cluster": sharers, "shared_memory": shared_memory, "summary": summary}
    plan.launch(launch.kernel_call("hopper_k_grouped_gemm", arguments, epilogue, tile, **options))


def _side(symbol: str, operand: Factor, box_rows: int, is_flat: bool) -> Side:
    data, size = operand.data, operand.data.dtype.itemsize
    step = data.shape[0] if is_flat else data.strides[1]
    return launch.side(symbol, operand, box_rows, read_once=False)._replace(
        data=Pointer(data.as_bytes()), data_stride=Long(step * size), flat_size=size if is_flat else None
    )
