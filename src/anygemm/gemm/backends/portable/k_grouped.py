"""Turn a problem with groups along K into a launch of the portable kernel."""

import dataclasses

from anygemm.core.integers import lowest_bit
from anygemm.core.views import ALIGNMENT
from anygemm.gemm.backends.portable.records import LoopSpec, OperandArgs
from anygemm.gemm.backends.portable.tiling import choose_k_grouped_tiling
from anygemm.gemm.layout import KGroupLayout
from anygemm.gemm.problem import KGroupedProblem, Unscaled
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.plan import Plan


def plan_k_grouped(plan: Plan, problem: KGroupedProblem) -> None:
    (m, n, _), a, b, out, depths, addend = problem
    groups, scale_depth = out.shape[0], problem.scale_depth
    per_byte = max(a.format.values_per_item, b.format.values_per_item)
    if depths.alignment % per_byte:  # A group may start inside a byte, so values are loaded one by one.
        scale_depth = 1
    tiling = choose_k_grouped_tiling(m, n, groups, scale_depth, plan.device, isinstance(a, Unscaled))
    mode = LoopSpec.of(tiling, a, b, scale_depth, plan.device)
    arguments = {
        "left": OperandArgs.of(a, is_weight=True),
        "right": OperandArgs.of(b, is_weight=True),
        "out": Matrices.vectorised(out),
        "addend": Matrices.optional(addend),
        "layout": KGroupLayout.of(problem),
    }
    constants = {
        "KIND": depths.kind,
        "IN_PLACE": addend == out,
        "GRAIN": min(lowest_bit(depths.alignment), ALIGNMENT * per_byte),
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "MODE": dataclasses.replace(mode, ragged_k=False, peels=True, flat=depths.is_flat),
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.gemm.backends.portable.device.kernels:portable_k_grouped_gemm",
        arguments,
        constants,
        grid=plan.grid(groups * tiling.tiles(m, n)),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling),
    )
    plan.launch(call)
