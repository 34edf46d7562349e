"""The back ends of the backward pass's own steps. Those are bound by memory, so one kernel serves every GPU."""

from typing import Protocol

from anygemm.core.views import View
from anygemm.experts.backward.backends import reference
from anygemm.experts.backward.backends.portable import launch
from anygemm.experts.backward.records import GatingGradients
from anygemm.formats.operands import Operand
from anygemm.runtime.plan import Plan


class BackwardBackend(Protocol):
    """No result is empty. The functions of the same names say what they hold."""

    def plan_gather_columns(self, plan: Plan, x: View, row_tokens: View, out: Operand) -> None: ...

    def plan_gating_gradients(self, plan: Plan, problem: GatingGradients) -> None: ...


BACKENDS: dict[str, BackwardBackend] = {"portable": launch, "reference": reference}
