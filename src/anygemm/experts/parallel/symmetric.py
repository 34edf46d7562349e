"""The transport within a node: kernels write into the other ranks' symmetric memory, and the host never waits.

A layer has three phases, with one of torch's barriers between each two. A kernel writes each token into the receive
buffers of the ranks that need it. The sort and the first GEMM read that buffer in place, by counts on the device, and
the last kernel writes each partial sum to the token's source rank. That rank then adds them.

Every call ends with all receive buffers read, and writes partial sums only after a barrier of its own. So calls may
follow each other in any order.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anygemm.core.views import View
from anygemm.experts.arguments import (
    OPTIONAL_TENSORS,
    TENSOR_NAMES,
    WRITTEN_TENSORS,
    LayerOptions,
    LayerTensors,
    with_records,
)
from anygemm.experts.backend import ExpertsBackend
from anygemm.experts.backends import BACKENDS
from anygemm.experts.chunk import plan_chunk
from anygemm.experts.local import allocate_result
from anygemm.experts.parallel.checks import (
    DISPATCH_INPUT_NAMES,
    DispatchInput,
    describe_dispatch,
    describe_parallel_layer,
)
from anygemm.experts.parallel.config import SCALE_BLOCK, GroupConfig
from anygemm.experts.parallel.launch import PEER_OFFSET_UNIT, Peers, SymmetricBuffers, plan_return_sums, plan_send
from anygemm.experts.parallel.transport import DISPATCH_OUTPUT_NAMES, DispatchOutput, plan_permute_received, plan_reduce
from anygemm.experts.records import RecvTokens, Routing, SlotBias
from anygemm.experts.weights import prepare_experts, prepare_tokens
from anygemm.experts.workspace import partition_workspace, plan_workspace
from anygemm.formats.operands import Operand
from anygemm.formats.records import BF16, ROW_FP8
from anygemm.gemm.problem import Unscaled
from anygemm.runtime.kernels import Pointer
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


class _RankContext(NamedTuple):
    """What a planner knows of the group. It is part of a cached plan's key."""

    config: GroupConfig
    rank: int
    transport: "weakref.ref[SymmetricMemory]"  # Weak, so that cached plans do not keep the memory alive.


class _CombineHandle(NamedTuple):
    """What `combine` needs from `dispatch`. None of it is in symmetric memory, so other calls may come between them."""

    partial_sum_rows: Any
    slot_rows: Any
    recv_weights: Any
    recv_counts: Any


class SymmetricMemory:
    def __init__(
        self,
        config: GroupConfig,
        rank: int,
        memory: torch.Tensor,
        addresses: Sequence[int],
        barrier: Callable[[], None],
    ) -> None:
        """`addresses` are those of every rank's `memory` in this process. `barrier` waits on the current stream."""
        offsets = [(address - addresses[rank]) // PEER_OFFSET_UNIT for address in addresses]
        self.memory = memory
        self.barrier = barrier
        self._offsets = torch.tensor(offsets, device=memory.device)
        self._context = _RankContext(config, rank, weakref.ref(self))

    def moe(self, tensors: LayerTensors, options: LayerOptions) -> Sequence[torch.Tensor]:
        return _moe((self.memory, self._offsets, *tensors), *options, self._context)

    def dispatch(self, tensors: DispatchInput, alignment: int | None) -> tuple[DispatchOutput, _CombineHandle]:
        config = self._context.config
        out = DispatchOutput.allocate(config, config.max_recv_tokens, alignment, self.memory.device)
        sum_rows, weights, counts = _dispatch((self.memory, self._offsets, *tensors, *out), self._context, alignment)
        return out, _CombineHandle(sum_rows, out.slot_rows, weights, counts)

    def combine(self, y: torch.Tensor, handle: _CombineHandle, out: torch.Tensor) -> None:
        _combine((self.memory, self._offsets, y, *handle, out), self._context)


def _plan_moe(
    plan: Plan, memory: View, offsets: View, views: LayerTensors, options: LayerOptions, context: _RankContext
) -> tuple[View, ...]:
    config = context.config
    tokens, experts = describe_parallel_layer(plan, config, views, options)
    backend, symmetric, peers = (
        _choose_backend(plan),
        SymmetricBuffers.of(memory.slot, config),
        _peers(context, offsets),
    )
    sizes = experts.sizes(config.top_k)
    workspace, chunk_size = plan_workspace(plan, config.max_recv_tokens, sizes, views.workspace)
    result = views.out or allocate_result(plan, views)
    sum_rows = plan.allocate((tokens.topk_ids.shape[0], config.ranks), torch.int32)
    expected = min(_expected_recv_tokens(config, sum_rows.shape[0]), chunk_size)
    prepared = prepare_experts(plan, experts, BF16 if config.is_bf16 else ROW_FP8, options)

    plan_send(plan, config, tokens, symmetric, peers, sum_rows)
    _plan_barrier(plan, context)
    data, scales, ids, weights = symmetric.recv
    x = prepare_tokens(plan, Operand.of(data, scales, (1, SCALE_BLOCK)) if scales else Unscaled(data), prepared)
    buffers = partition_workspace(workspace.slot, chunk_size, sizes)
    # The received tokens fill the first chunks. The kernels of the others exit at once.
    for first in range(0, config.max_recv_tokens, chunk_size):
        recv = _recv_tokens(config, symmetric.recv_counts, first, chunk_size)
        routing = Routing(ids, None, config.local_experts, expected, recv, config.global_experts, views.statistics)
        plan_chunk(plan, backend, prepared, options, x, routing, buffers)
        slot_rows, bias = buffers.permutation.slot_rows, views.w2_bias and SlotBias(views.w2_bias, routing)
        plan_return_sums(plan, buffers.y, slot_rows, weights, symmetric.partial_sums, recv, peers, expected, bias)
    _plan_barrier(plan, context)
    plan_reduce(plan, backend, symmetric.partial_sums, sum_rows, None, views.addend, result)
    return (result,) if views.out is None else ()


def _plan_dispatch(plan: Plan, memory: View, offsets: View, *arguments: Any) -> tuple[View, ...]:
    x, x_scales, ids, weights, *outputs, context, alignment = arguments
    config = context.config
    tokens = describe_dispatch(plan, config, DispatchInput(x, x_scales, ids, weights), masked=alignment is None)
    backend, symmetric, peers = (
        _choose_backend(plan),
        SymmetricBuffers.of(memory.slot, config),
        _peers(context, offsets),
    )
    sum_rows = plan.allocate((tokens.topk_ids.shape[0], config.ranks), torch.int32)
    recv_weights = plan.allocate(symmetric.recv.topk_weights.shape, torch.float32)
    recv_counts = plan.allocate(symmetric.recv_counts.shape, torch.int32)

    plan_send(plan, config, tokens, symmetric, peers, sum_rows)
    _plan_barrier(plan, context)
    expected, recv = _expected_recv_tokens(config, sum_rows.shape[0]), _recv_tokens(config, symmetric.recv_counts)
    routing = Routing(symmetric.recv.topk_ids, None, config.local_experts, expected, recv)
    plan_permute_received(plan, backend, symmetric.recv, routing, DispatchOutput(*outputs), alignment)
    plan.copy("keep the routing weights", recv_weights, symmetric.recv.topk_weights)
    plan.copy("keep each rank's count", recv_counts, symmetric.recv_counts)
    _plan_barrier(plan, context)
    return sum_rows, recv_weights, recv_counts


def _plan_combine(plan: Plan, memory: View, offsets: View, y: View, *arguments: Any) -> tuple[View, ...]:
    sum_rows, slot_rows, weights, counts, out, context = arguments
    config = context.config
    backend, symmetric, peers = (
        _choose_backend(plan),
        SymmetricBuffers.of(memory.slot, config),
        _peers(context, offsets),
    )
    y, expected = plan.flatten("y", y), _expected_recv_tokens(config, sum_rows.shape[0])
    _plan_barrier(plan, context)
    plan_return_sums(plan, y, slot_rows, weights, symmetric.partial_sums, _recv_tokens(config, counts), peers, expected)
    _plan_barrier(plan, context)
    plan_reduce(plan, backend, symmetric.partial_sums, sum_rows, None, None, out)
    return ()


def _choose_backend(plan: Plan) -> ExpertsBackend:
    return plan.choose(BACKENDS, lambda backend: backend.symmetric_memory_refusal())


def _peers(context: _RankContext, offsets: View) -> Peers:
    return Peers(Pointer(offsets, hinted=False), context.rank, context.config.ranks, context.config.capacity)


def _recv_tokens(config: GroupConfig, counts: View, chunk_start: int = 0, chunk_size: int | None = None) -> RecvTokens:
    chunk = chunk_start, chunk_size or config.max_recv_tokens
    return RecvTokens(Pointer(counts, hinted=False), config.ranks, config.capacity, *chunk)


def _expected_recv_tokens(config: GroupConfig, local_tokens: int) -> int:
    """The host does not know the other ranks' counts, and assumes that they equal its own."""
    return max(local_tokens, 1) * config.ranks


def _plan_barrier(plan: Plan, context: _RankContext) -> None:
    plan.compute("wait for all ranks on the device", _barrier, context.transport)


def _barrier(reference: "weakref.ref[SymmetricMemory]") -> None:
    transport = reference()
    assert transport is not None
    transport.barrier()


_GROUP_NAMES = ("the group's memory", "the group's peers")
_moe = Operation(
    "moe",
    (*_GROUP_NAMES, *TENSOR_NAMES),
    with_records(_plan_moe, own_tensors=len(_GROUP_NAMES)),
    OPTIONAL_TENSORS,
    writes=WRITTEN_TENSORS,
    is_part=True,
)
_dispatch = Operation(
    "dispatch", (*_GROUP_NAMES, *DISPATCH_INPUT_NAMES, *DISPATCH_OUTPUT_NAMES), _plan_dispatch, ("the scales of x",)
)
_combine = Operation(
    "combine", (*_GROUP_NAMES, "y", *_CombineHandle._fields, "out"), _plan_combine, writes=("out",), is_part=True
)
