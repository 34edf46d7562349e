"""The back ends that quantise and convert. That is bound by memory, so one kernel serves every GPU."""

from typing import Protocol

from anygemm.core.views import View
from anygemm.formats.backends import reference
from anygemm.formats.backends.portable import launch as portable
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.runtime.plan import Plan


class FormatBackend(Protocol):
    """The views are non-empty batches of matrices, or for the last two also single ones."""

    def plan_quantize(self, plan: Plan, x: View, data: View, scales: View, scheme: Scheme) -> None: ...

    def plan_dequantize(self, plan: Plan, operand: Operand, out: View) -> None:
        """The scales are FP32."""

    def plan_widen_scales(self, plan: Plan, summary: str, scales: View, out: View) -> None: ...

    def plan_copy(self, plan: Plan, summary: str, source: View, out: View) -> None:
        """Columns of `out` past those of `source` get zeros."""


BACKENDS: dict[str, FormatBackend] = {"portable": portable, "reference": reference}
