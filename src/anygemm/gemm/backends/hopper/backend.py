"""What the Hopper back end refuses and needs."""

from anygemm.core.dtypes import FP4, FP8
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16, Format
from anygemm.gemm.backend import GemmBackend, Needs, Product
from anygemm.gemm.backends.ampere.launch import can_read
from anygemm.gemm.backends.hopper import dense, grouped, k_grouped, streaming, weight_only
from anygemm.gemm.backends.hopper.heuristics.grouped import gathering_pays
from anygemm.gemm.problem import GemmOperand, GroupedProblem, Groups, Problem, Unscaled, quantises_only_weights
from anygemm.runtime.plan import Plan, Refusal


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
        if quantises_only_weights(a, b):
            return super().needs(a, b)
        return Needs(k_multiple=1, abutting_experts=True, gathers_vectors=True)

    def is_weight_only(self, plan: Plan, rows: float, weight: Operand) -> bool:
        """NVFP4 times its scales does not fit FP8, so its tokens are never quantised."""
        return (weight.format.is_nvfp4 or bool(plan.settings.weight_only)) and can_read(weight)

    def quantises_tokens(self, plan: Plan, tokens: Unscaled, weight: Operand) -> bool:
        return streaming.choose_spec(plan, tokens.data, weight) is not None

    def plan_dense(self, plan: Plan, problem: Problem) -> None:
        a, b = problem.a, problem.b
        if isinstance(a, Operand) or isinstance(b, Unscaled):
            dense.plan_gemm(plan, problem)
        elif self.is_weight_only(plan, problem.shape[0], b):
            weight_only.plan_dense(plan, problem)
        else:
            streaming.plan_gemm(plan, problem)

    def plan_grouped(self, plan: Plan, problem: GroupedProblem) -> None:
        has_float_tokens = isinstance(problem.a, Unscaled) and isinstance(problem.b, Operand)
        (weight_only if has_float_tokens else grouped).plan_grouped(plan, problem)

    def fuses_gating(self, plan: Plan, a_block: int, b: GemmOperand, groups: Groups) -> bool:
        return isinstance(b, Operand) and b.format.element == FP8 and grouped.fuses_gating(plan, a_block, b, groups)

    gathers_floats = staticmethod(weight_only.gathers)

    def gathers(self, b: GemmOperand, groups: Groups) -> bool:
        """The warps that gather are those that copy scales, so BF16 has none."""
        return isinstance(b, Operand) and gathering_pays(groups.expected_rows, b.shape[1])
