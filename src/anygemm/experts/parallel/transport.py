"""The interface of a transport, and the steps that both have: permuting received tokens, and adding partial sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anygemm.core.checks import check_lengths
from anygemm.core.dtypes import FP8
from anygemm.core.views import View
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.parallel.checks import DispatchInput
from anygemm.experts.parallel.config import SCALE_BLOCK, GroupConfig, Payload
from anygemm.experts.records import Permutation, Routing
from anygemm.experts.routing import max_permuted_rows
from anygemm.formats.operands import Operand
from anygemm.runtime.plan import Plan


class DispatchOutput(NamedTuple):
    """The received tokens, with a row for each live slot: tensors in a call, and their `View`s in a planner."""

    data: Any
    scales: Any
    layout: Any  # `ends`, or `counts` in the masked layout.
    slot_rows: Any

    @classmethod
    def allocate(
        cls, config: GroupConfig, tokens: int, alignment: int | None, device: torch.device
    ) -> "DispatchOutput":
        """Enough for any routing of so many tokens. With no `alignment` it is masked: a matrix for each expert."""
        experts = config.local_experts
        rows = (max_permuted_rows(tokens * config.top_k, experts, alignment),) if alignment else (experts, tokens)
        check_lengths("dispatch", "the sorted rows", rows if alignment else (experts * tokens,))
        return cls(
            torch.empty(*rows, config.hidden, dtype=FP8, device=device),
            torch.empty(*rows, config.scale_columns, dtype=torch.float32, device=device),
            torch.empty(experts, dtype=torch.int32, device=device),
            torch.empty(tokens, config.top_k, dtype=torch.int32, device=device),
        )


DISPATCH_OUTPUT_NAMES = ("the sorted data", "the sorted scales", "the layout", "slot_rows")


class Transport(Protocol):
    """Every method checks its arguments and compiles its kernels before it first waits for another rank.

    So kernels are chosen as if every rank had as many tokens as this one, and a nearly idle rank among busy ones gets
    smaller tiles than it should.
    """

    def moe(self, tensors: LayerTensors, options: LayerOptions) -> Sequence[torch.Tensor]:
        """Run the whole layer. Return its result, or nothing if `tensors.out` is given."""

    def dispatch(self, tensors: DispatchInput, alignment: int | None) -> tuple[DispatchOutput, Any]:
        """Return the rows for this rank's experts, masked if there is no `alignment`, and a handle for `combine`."""

    def combine(self, y: torch.Tensor, handle: Any, out: torch.Tensor) -> None: ...


def plan_permute_received(
    plan: Plan, backend: ExpertsBackend, payload: Payload, routing: Routing, out: DispatchOutput, alignment: int | None
) -> None:
    """The payload has scales, and at least one row."""
    assert payload.scales
    rows_per_expert = None if alignment else out.data.shape[1]
    permutation = Permutation(alignment or 1, out.layout, out.slot_rows, rows_per_expert=rows_per_expert)
    backend.plan_sort(plan, routing, permutation)
    data, scales = (plan.flatten("the sorted rows", view) for view in (out.data, out.scales))
    x = Operand.of(payload.data, payload.scales, (1, SCALE_BLOCK))
    backend.plan_permute(plan, x, permutation, Operand.of(data, scales, x.block), recv=routing.recv)


def plan_reduce(
    plan: Plan, backend: ExpertsBackend, y: View, rows: View, weights: View | None, addend: View | None, out: View
) -> None:
    """Add each token's `rows` of `y` into an `out` of any shape."""
    if out.numel:
        with plan.as_matrix(out) as matrix:
            addend = addend and plan.flatten("addend", addend)
            backend.plan_weighted_sum(plan, plan.flatten("y", y), rows, weights, matrix, addend=addend)
