"""The interface of both transports, and the steps that both take: sorting what arrives, and adding what returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anygemm.core.activations import Activation
from anygemm.core.checks import check_lengths
from anygemm.core.dtypes import FP8
from anygemm.core.views import View
from anygemm.experts.parallel.wire import BLOCK, Rows, Wire
from anygemm.experts.permutation import plan_spread, plan_sum_slots
from anygemm.experts.records import Choices, Routes
from anygemm.experts.routing import most_rows, plan_routes
from anygemm.experts.steps import Arguments, Orders
from anygemm.formats.operands import Operand
from anygemm.runtime.plan import Plan

SENT_NAMES = ("x", "the scales of x", "topk_ids", "topk_weights")
SORTED_NAMES = ("the sorted data", "the sorted scales", "the layout", "slot_rows")


class Sorted(NamedTuple):
    """The tokens that a rank has received, with a row for each live slot. The fields are tensors or their views."""

    data: Any
    scales: Any
    layout: Any  # `ends`, or `counts` if the data is a batch.
    slot_rows: Any

    @classmethod
    def allocate(cls, wire: Wire, tokens: int, alignment: int | None, device: torch.device) -> "Sorted":
        """Enough for any routing of so many tokens. With no `alignment`, a matrix for each expert."""
        experts = wire.local_experts
        rows = (most_rows(tokens * wire.top_k, experts, alignment),) if alignment else (experts, tokens)
        check_lengths("dispatch", "the sorted rows", rows if alignment else (experts * tokens,))
        return cls(
            torch.empty(*rows, wire.hidden, dtype=FP8, device=device),
            torch.empty(*rows, wire.scale_columns, dtype=torch.float32, device=device),
            torch.empty(experts, dtype=torch.int32, device=device),
            torch.empty(tokens, wire.top_k, dtype=torch.int32, device=device),
        )


class Transport(Protocol):
    """Every method checks its arguments and compiles its kernels before it first waits for another rank."""

    def moe(self, tensors: Arguments, activation: Activation, orders: Orders) -> Sequence[torch.Tensor]:
        """The result, unless `tensors.out` is given."""

    def dispatch(self, tensors: Sequence[Any], alignment: int | None) -> tuple[Sorted, Any]:
        """From the tensors of `SENT_NAMES`: the rows, and what `combine` needs to find the way back."""

    def combine(self, y: torch.Tensor, way_back: Any, out: torch.Tensor) -> None: ...


def plan_sort(plan: Plan, rows: Rows, choices: Choices, out: Sorted, alignment: int | None) -> None:
    """There is at least one row."""
    assert rows.scales
    expert_rows = None if alignment else out.data.shape[1]
    routes = Routes(alignment or 1, out.layout, out.slot_rows, None, expert_rows=expert_rows)
    plan_routes(plan, choices, routes)
    data, scales = (plan.flatten("the sorted rows", view) for view in (out.data, out.scales))
    x = Operand.of(rows.data, rows.scales, (1, BLOCK))
    plan_spread(plan, x, routes, Operand.of(data, scales, x.block), None, choices.arrivals)


def plan_total(plan: Plan, y: View, rows: View, weights: View | None, addend: View | None, out: View) -> tuple[()]:
    """Add each token's `rows` of `y`."""
    if out.numel:
        with plan.as_matrix(out) as matrix:
            addend = addend and plan.flatten("addend", addend)
            plan_sum_slots(plan, plan.flatten("y", y), rows, weights, matrix, addend=addend)
    return ()
