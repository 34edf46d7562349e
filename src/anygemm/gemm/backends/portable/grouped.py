"""Turn a grouped problem into a launch of the portable kernel."""

from anygemm.gemm.backends.portable.records import LoopSpec, OperandArgs, has_fp4
from anygemm.gemm.backends.portable.tiling import PortableConfig, choose_grouped_fp4_tiling, choose_grouped_tiling
from anygemm.gemm.layout import Layout
from anygemm.gemm.problem import GroupedProblem, Unscaled, unfolded_depth
from anygemm.runtime.kernels import Hinted, KernelCall, Matrices
from anygemm.runtime.plan import Plan

_BLOCKS_PER_SM = 12  # More than fit at once, so that the GPU's own scheduler evens out the work.


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    _, a, b, out, groups, sources, _, addend, order, _ = problem
    experts, n, k = b.shape  # K with its padding, as in a dense product.
    tiling, scale_depth = plan.settings.tiling, unfolded_depth(a.format, b.format)
    if not isinstance(tiling, PortableConfig):
        facts = groups.expected_rows, experts, n, scale_depth, plan.device, plan.settings.deterministic
        if has_fp4(a, b):
            tiling = choose_grouped_fp4_tiling(*facts)
        else:
            tiling = choose_grouped_tiling(*facts, isinstance(a, Unscaled))
    tokens, width = (tiling.columns, tiling.rows) if tiling.swap_ab else (tiling.rows, tiling.columns)
    layout = Layout.of_product(problem, width)
    arguments = {
        "tokens": OperandArgs.of(a, is_weight=False, sources=sources),
        "weights": OperandArgs.of(b, is_weight=True, order=order),
        "out": Matrices.vectorised(out),
        "addend": Matrices.optional(addend),
        "layout": layout,
        "k": Hinted(k, wide=False),
    }
    constants = {
        "KIND": groups.kind,
        "SWAP_AB": tiling.swap_ab,
        "TOKENS": tokens,
        "WIDTH": width,
        "MODE": LoopSpec.of(tiling, a, b, scale_depth, plan.device),
        "ARCH": plan.device.capability,
    }
    call = KernelCall(
        "anygemm.gemm.backends.portable.device.kernels:portable_grouped_gemm",
        arguments,
        constants,
        grid=plan.grid(min(problem.most_tiles_down(tokens) * layout.across, _BLOCKS_PER_SM * plan.device.sms)),
        warps=tiling.warps,
        stages=tiling.stages,
        summary=str(tiling),
    )
    plan.launch(call)
