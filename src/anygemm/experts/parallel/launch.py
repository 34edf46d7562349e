"""The layout of a rank's symmetric memory, and the arguments of the kernels that write into it."""

from typing import Any, NamedTuple

import torch

from anygemm.core.integers import ceil_div, log2, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.backends.portable import permutation as portable
from anygemm.experts.parallel.checks import LocalTokens
from anygemm.experts.parallel.config import CACHE_LINE, PARTIAL_SUM_DTYPE, SCALE_BLOCK, GroupConfig, Payload
from anygemm.experts.records import ROW_SCHEME, RecvTokens, SlotBias
from anygemm.experts.workspace import BumpAllocator
from anygemm.formats.operands import Operand
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

PEER_OFFSET_UNIT = 256  # In bytes.


class Peers(NamedTuple):
    """How a kernel addresses the other ranks' memory. On the host the fields are kernel arguments."""

    offsets: Any  # From this rank's symmetric memory to each rank's, in `PEER_OFFSET_UNIT`s.
    rank: Any
    ranks: Any
    capacity: Any


class SymmetricBuffers(NamedTuple):
    """Token t of rank r goes to row `r * capacity + t` of `recv`, on each rank that has one of its experts.

    The sum over rank s's experts comes back to row `s * capacity + t` of rank r's `partial_sums`.
    """

    recv: Payload  # Its ids are local to the receiver.
    recv_counts: View  # The tokens that each rank has sent.
    partial_sums: View
    size: int  # In bytes.

    @classmethod
    def of(cls, slot: int, config: GroupConfig) -> "SymmetricBuffers":
        allocator, rows = BumpAllocator(slot), config.max_recv_tokens
        recv = Payload(
            allocator.take((rows, config.hidden), config.dtype, CACHE_LINE),
            None if config.is_bf16 else allocator.take((rows, config.scale_columns), torch.float32),
            allocator.take((rows, config.top_k), torch.int32),
            allocator.take((rows, config.top_k), torch.float32),
        )
        recv_counts = allocator.take((config.ranks,), torch.int32)
        partial_sums = allocator.take((rows, config.hidden), PARTIAL_SUM_DTYPE, CACHE_LINE)
        return cls(recv, recv_counts, partial_sums, allocator.used)


def plan_send(
    plan: Plan, config: GroupConfig, tokens: LocalTokens, buffers: SymmetricBuffers, peers: Peers, sum_rows: View
) -> None:
    """`sum_rows` gets, for each token and rank, the row of `buffers.partial_sums` that will hold a sum, or -1."""
    recv = buffers.recv
    x, x_scales = tokens.x[:2] if isinstance(tokens.x, Operand) else (tokens.x, None)
    token_block, x_block = tokens.x.block if isinstance(tokens.x, Operand) else (1, SCALE_BLOCK)
    if not x.numel and x.dtype == recv.data.dtype:  # An empty pair comes without its scales.
        x_scales = recv.scales
    arguments = {
        "x": Matrices.vectorised(x),
        "x_scales": x_scales and Matrices.scattered(x_scales),
        "ids": Matrices.scattered(tokens.topk_ids),
        "weights": Matrices.scattered(tokens.topk_weights),
        "recv_data": _on_peers(recv.data, vectorised=True),
        "recv_scales": recv.scales and _on_peers(recv.scales),
        "recv_ids": _on_peers(recv.topk_ids),
        "recv_weights": _on_peers(recv.topk_weights),
        "recv_counts": _on_peers(buffers.recv_counts),
        "peers": peers,
        "sum_rows": Pointer(sum_rows, hinted=False),
        "tokens": x.shape[0],
        "top_k": config.top_k,
        "local_experts": config.local_experts,
        "token_shift": log2(token_block),
        "block_shift": log2(max(x_block // SCALE_BLOCK, 1)),
        "floor": ROW_SCHEME.floor,
        "columns": Hinted(config.hidden, wide=False),
    }
    columns, slots = portable.PERMUTE_COLUMNS, max(next_power_of_two(config.top_k), portable.SLOTS)
    call = KernelCall(
        "anygemm.experts.parallel.device.kernels:send_tokens",
        arguments,
        {"BLOCK": SCALE_BLOCK, "SLOTS": slots, "COLUMNS": columns, "ARCH": plan.device.capability},
        grid=plan.grid(max(x.shape[0] * ceil_div(config.hidden, columns), 1)),
        warps=1,  # More warps would each repeat the loop over the ranks.
        summary=f"send each token to the ranks of its experts, {columns} columns at a time",
    )
    plan.launch(call)


def plan_return_sums(
    plan: Plan,
    y: View,
    slot_rows: View,
    weights: View,
    partial_sums: View,
    recv: RecvTokens,
    peers: Peers,
    expected: int,
    bias: SlotBias | None = None,
) -> None:
    """The grid is sized for `expected` tokens, and still fills the GPU if more are received."""
    columns = partial_sums.shape[1]
    column_tiles = ceil_div(columns, portable.SUM_COLUMNS)
    ctas = max(expected * column_tiles, portable.RESIDENT_CTAS * plan.device.sms)
    arguments = {
        "y": Matrices.vectorised(y),
        "slot_rows": Matrices.by_rows(slot_rows),
        "weights": Matrices.by_rows(weights),
        **portable.bias_arguments(bias),
        "partial_sums": _on_peers(partial_sums, vectorised=True),
        "recv": recv,
        "peers": peers,
        "rows": y.shape[0],
        "top_k": slot_rows.shape[1],
        "columns": Hinted(columns, wide=False),
    }
    call = KernelCall(
        "anygemm.experts.parallel.device.kernels:return_sums",
        arguments,
        {"SLOTS": portable.SLOTS, "COLUMNS": portable.SUM_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(min(ctas, recv.chunk_size * column_tiles, portable.SUM_CTAS_PER_SM * plan.device.sms)),
        warps=portable.SUM_WARPS,
        registers=portable.vector_registers(plan, y, columns, portable.SUM_REGISTERS),
        summary=f"weight and add each token's rows for its source rank, {portable.SUM_COLUMNS} columns at a time",
    )
    plan.launch(call)


def _on_peers(view: View, vectorised: bool = False) -> Matrices:
    """The same matrix on every rank, as a batch whose index is a rank's entry in `Peers.offsets`."""
    stride = PEER_OFFSET_UNIT // view.dtype.itemsize
    if vectorised:
        return Matrices.vectorised(view)._replace(batch_stride=Hinted(stride))
    return Matrices.by_rows(view)._replace(batch_stride=Long(stride))
