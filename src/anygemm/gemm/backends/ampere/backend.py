"""What the Ampere back end takes: float tokens, with weights whose scale blocks suit the tensor cores."""

from anygemm.core.dtypes import FP4
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends.ampere import launch
from anygemm.gemm.problem import KGroupedProblem
from anygemm.runtime.plan import Plan, Refusal

# SM89's FP8 tensor cores have twice the rate. An L40S's datasheet puts the end of the memory bound near 200 rows in
# 16 bits, and an RTX 4090's near 80. Below it, quantising would only add a kernel.
_MOST_ROWS_WITH_FP8_CORES = 128


class Ampere(GemmBackend):
    plan_dense = staticmethod(launch.plan_dense)
    plan_grouped = staticmethod(launch.plan_grouped)

    def refusal(self, product: Product) -> Refusal | None:
        if product.a == BF16 and product.b != BF16:
            return None
        return Refusal("the Ampere kernel multiplies only float tokens by quantised weights")

    def is_weight_only(self, plan: Plan, rows: float, weight: Operand) -> bool:
        has_fp8_cores = plan.device.capability >= 89 and weight.format.element != FP4
        may_quantise = not (plan.settings.deterministic or plan.settings.weight_only)
        gains_by_fp8 = has_fp8_cores and rows > _MOST_ROWS_WITH_FP8_CORES and may_quantise
        return launch.can_read(weight) and not gains_by_fp8

    def plan_k_grouped(self, plan: Plan, problem: KGroupedProblem) -> None:
        raise AssertionError("groups along K have no float tokens")
