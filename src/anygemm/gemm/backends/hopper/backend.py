"""What the Hopper back end refuses and needs."""

from anygemm.core.dtypes import FP4, FP8
from anygemm.core.views import View
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16, Format
from anygemm.gemm.backend import GemmBackend, Needs, Product
from anygemm.gemm.backends.ampere import launch as weight_only
from anygemm.gemm.backends.hopper import dense, grouped, k_grouped, streaming
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
from anygemm.gemm.backends.hopper.heuristics.grouped import gathering_pays
from anygemm.gemm.problem import GemmOperand, GroupedProblem, Groups, Problem, Unscaled
from anygemm.runtime.plan import Plan, Refusal

# With NVFP4, the Ampere kernel is faster up to these sizes.
_MOST_MMA_SYNC_TOKENS = 32
_MOST_MMA_SYNC_OUTPUTS = 48 << 10
_MOST_MMA_SYNC_ROWS = 12  # For each expert.
_LEAST_OUTPUTS = 128 * 64  # For each SM. With fewer, half of them would have no tile of gates and ups.


class Hopper(GemmBackend):
    plan_k_grouped = staticmethod(k_grouped.plan_k_grouped)

    def refusal(self, product: Product) -> Refusal | None:
        if obstacle := product.tensor_core_obstacle():
            return obstacle
        if product.kind == "summed":
            return Refusal("a sum over batches has one kernel for all GPUs")
        if product.kind == "k_grouped" and FP4 in (product.a.element, product.b.element):
            return Refusal("the Hopper kernel takes no FP4 in groups along K", "Quantise to FP8")
        if product.a.element == FP4:
            reason = f"{product.a_name} is FP4, which the Hopper kernel takes only as weights"
            return Refusal(reason, "Quantise it to FP8")
        if product.b.is_nvfp4 and product.a != BF16:
            return Refusal("the Hopper kernels multiply NVFP4 only by float tokens", "Pass those to linear or moe")
        if product.gaps and product.out and not dense.can_store_gaps(product.gaps, product.out):
            return Refusal(
                f"the Hopper kernel cannot store heads split as {tuple(product.gaps)} in this result",
                "Make the outer parts multiples of 64 and the gap one of 8, and align the result's rows to 16 bytes",
            )
        return None

    def needs(self, a: Format, b: Format) -> Needs:
        """K needs no padding, as TMA fills the end of a row with zeros."""
        if b.is_nvfp4:
            return super().needs(a, b)
        return Needs(k_multiple=1, abutting_experts=True, gathers_vectors=True)

    def is_weight_only(self, plan: Plan, rows: float, weight: Operand) -> bool:
        """NVFP4 times its scales does not fit FP8, so it is multiplied in BF16."""
        return weight.format.is_nvfp4 and weight_only.can_read(weight)

    def quantises_tokens(self, plan: Plan, tokens: Unscaled, weight: Operand) -> bool:
        return streaming.choose_spec(plan, tokens.data, weight) is not None

    def plan_dense(self, plan: Plan, problem: Problem) -> None:
        has_float_tokens = isinstance(problem.a, Unscaled) and isinstance(problem.b, Operand)
        if problem.b.format.is_nvfp4:
            m, n, _ = problem.shape
            is_large = m > _MOST_MMA_SYNC_TOKENS and m * n > _MOST_MMA_SYNC_OUTPUTS
            suits = problem.addend is None and _suits_wgmma(plan, problem.out, is_large)
            (dense.plan_gemm if suits else weight_only.plan_dense)(plan, problem)
        else:
            (streaming if has_float_tokens else dense).plan_gemm(plan, problem)

    def plan_grouped(self, plan: Plan, problem: GroupedProblem) -> None:
        rows, (experts, n, _) = problem.groups.expected_rows, problem.b.shape
        is_large = rows > _MOST_MMA_SYNC_ROWS and experts * max(rows, 64) * n >= plan.device.sms * _LEAST_OUTPUTS
        borrows = problem.b.format.is_nvfp4 and not _suits_wgmma(plan, problem.out, is_large)
        (weight_only if borrows else grouped).plan_grouped(plan, problem)

    def fuses_gating(self, plan: Plan, a_block: int, b: GemmOperand, groups: Groups) -> bool:
        return isinstance(b, Operand) and b.format.element == FP8 and grouped.fuses_gating(plan, a_block, b, groups)

    def gathers(self, b: GemmOperand, groups: Groups) -> bool:
        """The warps that gather are those that copy scales, so BF16 has none."""
        return isinstance(b, Operand) and gathering_pays(groups.expected_rows, b.shape[1])


def _suits_wgmma(plan: Plan, out: View, is_large: bool) -> bool:
    """For NVFP4. The Ampere kernel stores any result, and serves every batch in deterministic mode."""
    can_store = out.dtype.itemsize == 2 and out.has_aligned_rows and out.shape[-1] % 4 == 0
    tiling = plan.settings.tiling
    gains = isinstance(tiling, HopperConfig) if tiling else is_large and not plan.settings.deterministic
    return can_store and gains
