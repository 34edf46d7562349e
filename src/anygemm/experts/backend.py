"""What a back end provides for the steps around the experts' GEMMs."""

from typing import Protocol

from anygemm.core.activations import Activation
from anygemm.core.views import View
from anygemm.experts.records import Activator, GemvLayer, Permutation, RecvTokens, Router, Routing, SlotBias
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.problem import Groups
from anygemm.runtime.plan import Plan, Refusal


class ExpertsBackend(Protocol):
    """All arguments have been checked."""

    def symmetric_memory_refusal(self) -> Refusal | None:
        """Why its steps cannot read a receive buffer in place, by the counts of a `RecvTokens`, if they cannot."""

    def prefers_gemv(self, plan: Plan, routing: Routing, w13: Operand, w2: Operand) -> bool:
        """Whether `plan_gemv` takes this layer, and is faster than sorting its slots for the grouped GEMMs."""
        return False

    def plan_gemv(self, plan: Plan, layer: GemvLayer, routing: Routing, activation: Activation) -> None:
        """The whole layer, as matrix-vector products. Only for a layer that `prefers_gemv`."""
        raise AssertionError("a back end that prefers GEMV must plan it")

    def plan_route(
        self,
        plan: Plan,
        router: Router,
        logits: View,
        bias: View | None,
        is_padding: View | None,
        ids: View,
        weights: View,
    ) -> None:
        """`route`, for at least one token. `is_padding` is a column, and the results are contiguous matrices."""

    def plan_sort(self, plan: Plan, routing: Routing, permutation: Permutation, is_independent: bool = False) -> None:
        """Sort the slots by expert, stably, and fill in `permutation`. There is at least one slot and one expert.

        `is_independent` says that the previous step is this call's, and touches none of the sort's tensors.
        """

    def plan_permute(
        self,
        plan: Plan,
        x: View | Operand,
        permutation: Permutation,
        out: View | Operand,
        row_experts: View | None = None,
        recv: RecvTokens | None = None,
    ) -> None:
        """Copy each token to the rows of its slots, quantised by `ROW_SCHEME` if only `out` has scales.

        `row_experts` gets each row's expert, or -1.
        """

    def plan_activate(
        self,
        plan: Plan,
        gate_up: View,
        data: View,
        scales: View | None,
        groups: Groups | None,
        activator: Activator,
        scheme: Scheme,
        awaits_only_rows: bool = False,
    ) -> None:
        """Activate the live rows of non-empty batches of matrices. Columns of `data` past the result's get zeros.

        With no `scales`, the result is only rounded to the float type of `data`. `awaits_only_rows` says that the
        layout was complete before the previous kernel started.
        """

    def plan_weighted_sum(
        self,
        plan: Plan,
        y: View,
        slot_rows: View,
        weights: View | None,
        out: View,
        scale: float = 1.0,
        addend: View | None = None,
        bias: SlotBias | None = None,
        live_share: float = 1.0,
    ) -> None:
        """`out[t] = scale * sum(weights[t, k] * y[slot_rows[t, k]]) + addend[t]`, in FP32 and in the order of k.

        The views are matrices, and only `y` may be empty. With no `weights`, each is 1. A `bias` needs them.
        `live_share` is the share of slots that are expected to have a row, and affects only speed.
        """
