"""What the portable back end needs. It refuses nothing."""

from anygemm.formats.operands import Operand
from anygemm.formats.records import Format
from anygemm.gemm.backend import GemmBackend, Needs
from anygemm.gemm.backends.portable import dense, grouped, k_grouped
from anygemm.gemm.problem import MMA_DEPTH, GemmOperand, Groups, unfolded_depth


class Portable(GemmBackend):
    plan_dense = staticmethod(dense.plan_gemm)
    plan_grouped = staticmethod(grouped.plan_grouped)
    plan_k_grouped = staticmethod(k_grouped.plan_k_grouped)

    def needs(self, a: Format, b: Format) -> Needs:
        if unfolded_depth(a, b) < MMA_DEPTH:  # The FP32 loop loads values one by one.
            return Needs(aligned_rows=False, k_multiple=1)
        return super().needs(a, b)

    def gathers(self, b: GemmOperand, groups: Groups) -> bool:
        return isinstance(b, Operand)
