"""Float tokens times quantised weights: by `wgmma` where that is faster, and else by the Ampere kernel."""

from anygemm.core.views import View
from anygemm.formats.operands import Operand
from anygemm.gemm.backends.ampere import launch as ampere
from anygemm.gemm.backends.hopper import dense, grouped
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
from anygemm.gemm.backends.hopper.heuristics.grouped import gathering_pays
from anygemm.gemm.backends.hopper.spec.operands import WEIGHT_ONLY_KINDS
from anygemm.gemm.problem import GemmOperand, GroupedProblem, Groups, Problem
from anygemm.runtime.plan import Plan

# The Ampere kernel is faster up to these sizes.
_MOST_AMPERE_TOKENS = 32
_MOST_AMPERE_OUTPUTS = 48 << 10
_MOST_AMPERE_ROWS = 12  # For each expert.
_LEAST_SM_OUTPUTS = 128 * 64  # With fewer, half of the SMs would have no tile of gates and ups.


def plan_dense(plan: Plan, problem: Problem) -> None:
    m, n, _ = problem.shape
    is_large = m > _MOST_AMPERE_TOKENS and m * n > _MOST_AMPERE_OUTPUTS
    suits = problem.addend is None and _suits_wgmma(plan, problem.b, problem.out, is_large)
    (dense.plan_gemm if suits else ampere.plan_dense)(plan, problem)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    rows, (experts, n, _) = problem.groups.expected_rows, problem.b.shape
    is_large = rows > _MOST_AMPERE_ROWS and experts * max(rows, 64) * n >= plan.device.sms * _LEAST_SM_OUTPUTS
    (grouped if _suits_wgmma(plan, problem.b, problem.out, is_large) else ampere).plan_grouped(plan, problem)


def gathers(b: Operand, groups: Groups) -> bool:
    """Gathering costs the Ampere kernel nothing, as it copies tokens by `cp.async` anyway."""
    return not _has_wgmma(b) or gathering_pays(groups.expected_rows, b.shape[1])


def _has_wgmma(weight: GemmOperand) -> bool:
    return (weight.format.element, weight.format.scale) in WEIGHT_ONLY_KINDS


def _suits_wgmma(plan: Plan, weight: GemmOperand, out: View, is_large: bool) -> bool:
    """The Ampere kernel takes any weight and result, and serves every batch in deterministic mode."""
    can_store = out.dtype.itemsize == 2 and out.has_aligned_rows and out.shape[-1] % 4 == 0
    tiling = plan.settings.tiling
    gains = isinstance(tiling, HopperConfig) if tiling else is_large and not plan.settings.deterministic
    return _has_wgmma(weight) and can_store and gains
