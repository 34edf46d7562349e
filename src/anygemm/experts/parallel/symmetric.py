"""The transport within a node: kernels write live rows into the other ranks' memory, between torch's barriers.

Every call ends with all inboxes read, and writes to `returns` only after a barrier of its own. So calls may follow
each other in any order.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.core.activations import Activation
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.experts.parallel import launch
from anygemm.experts.parallel.launch import DISTANCE_BYTES, Memory
from anygemm.experts.parallel.transport import SENT_NAMES, SORTED_NAMES, Sorted, plan_sort, plan_total
from anygemm.experts.parallel.wire import BLOCK, Wire, describe_sent, describe_shared_layer
from anygemm.experts.records import Arrivals, Choices, Peers
from anygemm.experts.steps import (
    NAMES,
    OPTIONAL,
    WRITES,
    Arguments,
    Orders,
    allocate_result,
    plan_experts,
    prepare_experts,
    prepare_tokens,
)
from anygemm.experts.workspace import carve, plan_chunks
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16, ROW_FP8
from anygemm.gemm.problem import Unscaled
from anygemm.runtime.kernels import Pointer
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


class _Seat(NamedTuple):
    """A rank's place in its group, as an option of a plan. Cached plans must not keep the memory alive."""

    wire: Wire
    rank: int
    transport: "weakref.ref[SymmetricMemory]"


class _WayBack(NamedTuple):
    """What `dispatch` copies out of the inbox, so that other calls may come before `combine`."""

    return_rows: Any
    slot_rows: Any
    weights: Any
    counts: Any


class SymmetricMemory:
    def __init__(
        self, wire: Wire, rank: int, memory: torch.Tensor, addresses: Sequence[int], barrier: Callable[[], None]
    ) -> None:
        """`addresses` are those of every rank's `memory` in this process. `barrier` waits on the current stream."""
        distances = [(address - addresses[rank]) // DISTANCE_BYTES for address in addresses]
        self.memory = memory
        self.barrier = barrier
        self._shared = memory, torch.tensor(distances, device=memory.device)
        self._seat = _Seat(wire, rank, weakref.ref(self))

    def moe(self, tensors: Arguments, activation: Activation, orders: Orders) -> Sequence[torch.Tensor]:
        return _moe((*self._shared, *tensors), self._seat, activation, orders)

    def dispatch(self, tensors: Sequence[Any], alignment: int | None) -> tuple[Sorted, _WayBack]:
        wire = self._seat.wire
        rows = Sorted.allocate(wire, wire.ranks * wire.capacity, alignment, self.memory.device)
        return_rows, weights, counts = _dispatch((*self._shared, *tensors, *rows), self._seat, alignment)
        return rows, _WayBack(return_rows, rows.slot_rows, weights, counts)

    def combine(self, y: torch.Tensor, way_back: _WayBack, out: torch.Tensor) -> None:
        _combine((*self._shared, y, *way_back, out), self._seat)


def _enter(plan: Plan, seat: _Seat, memory: View, distances: View) -> tuple[Memory, Peers]:
    if plan.backend == "reference":
        expected = 'run kernels, as the group uses symmetric memory (transport="all_to_all" serves any)'
        raise bad_argument(plan.operation, "the back end", expected, "reference")
    wire = seat.wire
    return Memory.cut(memory.slot, wire), Peers(Pointer(distances, hinted=False), seat.rank, wire.ranks, wire.capacity)


def _plan_barrier(plan: Plan, seat: _Seat) -> None:
    plan.compute("wait for all ranks on the device", _wait, seat.transport)


def _wait(reference: "weakref.ref[SymmetricMemory]") -> None:
    transport = reference()
    assert transport is not None
    transport.barrier()


def _arrivals(wire: Wire, counts: View, first: int = 0, limit: int | None = None) -> Arrivals:
    return Arrivals(
        Pointer(counts, hinted=False), wire.ranks, wire.capacity, first, limit or wire.ranks * wire.capacity
    )


def _expected_tokens(wire: Wire, return_rows: View) -> int:
    """The host does not know the other ranks' counts, and takes them to be like its own."""
    return max(return_rows.shape[0], 1) * wire.ranks


def _plan_moe(plan: Plan, shared: View, distances: View, *arguments: Any) -> tuple[View, ...]:
    *tensors, seat, activation, orders = arguments
    views, wire = Arguments(*tensors), seat.wire
    tokens, experts = describe_shared_layer(plan, wire, views, activation, orders)
    memory, peers = _enter(plan, seat, shared, distances)
    inbox, rows, sizes = memory.inbox, wire.ranks * wire.capacity, experts.sizes(wire.top_k)
    scratch, chunk = plan_chunks(plan, rows, sizes, views.workspace)
    result = views.out or allocate_result(plan, views.x, views.x_scales)[0]
    return_rows = plan.allocate((tokens.ids.shape[0], wire.ranks), torch.int32)
    expected = min(_expected_tokens(wire, return_rows), chunk)
    experts = prepare_experts(plan, experts, BF16 if wire.is_bf16 else ROW_FP8)

    launch.send(plan, wire, tokens, memory, peers, return_rows)
    _plan_barrier(plan, seat)
    arrived = Operand.of(inbox.data, inbox.scales, (1, BLOCK)) if inbox.scales else Unscaled(inbox.data)
    x, buffers = prepare_tokens(plan, arrived, experts), carve(scratch.slot, chunk, sizes)
    for first in range(0, rows, chunk):  # Arrived tokens fill the first chunks, and the others' kernels exit at once.
        arrivals = _arrivals(wire, memory.counts, first, chunk)
        choices = Choices(inbox.ids, None, wire.local_experts, expected, arrivals, wire.experts)
        plan_experts(plan, experts, x, choices, buffers)
        slot_rows = buffers.routes.slot_rows
        launch.return_sums(plan, buffers.y, slot_rows, inbox.weights, memory.returns, arrivals, peers, expected)
    _plan_barrier(plan, seat)
    plan_total(plan, memory.returns, return_rows, None, views.addend, result)
    return (result,) if views.out is None else ()


def _plan_dispatch(plan: Plan, shared: View, distances: View, *arguments: Any) -> tuple[View, ...]:
    x, x_scales, ids, weights, *rows, seat, alignment = arguments
    wire = seat.wire
    tokens = describe_sent(plan, wire, x, x_scales, ids, weights, merges=alignment is None)
    memory, peers = _enter(plan, seat, shared, distances)
    return_rows = plan.allocate((math.prod(ids.shape[:-1]), wire.ranks), torch.int32)
    kept_weights, kept_counts = (
        plan.allocate(view.shape, view.dtype) for view in (memory.inbox.weights, memory.counts)
    )

    launch.send(plan, wire, tokens, memory, peers, return_rows)
    _plan_barrier(plan, seat)
    expected, arrivals = _expected_tokens(wire, return_rows), _arrivals(wire, memory.counts)
    choices = Choices(memory.inbox.ids, None, wire.local_experts, expected, arrivals)
    plan_sort(plan, memory.inbox, choices, Sorted(*rows), alignment)
    plan.copy("keep the routing weights", kept_weights, memory.inbox.weights)
    plan.copy("keep each rank's count", kept_counts, memory.counts)
    _plan_barrier(plan, seat)
    return return_rows, kept_weights, kept_counts


def _plan_combine(plan: Plan, shared: View, distances: View, y: View, *arguments: Any) -> tuple[View, ...]:
    return_rows, slot_rows, weights, counts, out, seat = arguments
    memory, peers = _enter(plan, seat, shared, distances)
    y, expected = plan.flatten("y", y), _expected_tokens(seat.wire, return_rows)
    _plan_barrier(plan, seat)
    launch.return_sums(plan, y, slot_rows, weights, memory.returns, _arrivals(seat.wire, counts), peers, expected)
    _plan_barrier(plan, seat)
    plan_total(plan, memory.returns, return_rows, None, None, out)
    return ()


_SHARED = ("the group's memory", "the group's peers")
_moe = Operation("moe", (*_SHARED, *NAMES), _plan_moe, OPTIONAL, writes=WRITES, is_part=True)
_dispatch = Operation("dispatch", (*_SHARED, *SENT_NAMES, *SORTED_NAMES), _plan_dispatch, OPTIONAL)
_combine = Operation("combine", (*_SHARED, "y", *_WayBack._fields, "out"), _plan_combine, writes=("out",), is_part=True)
