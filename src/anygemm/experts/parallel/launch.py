"""The layout of a rank's symmetric memory, and the arguments of the kernels that write into it."""

from typing import NamedTuple

import torch

from anygemm.core.integers import ceil_div, log2, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.backends.portable import permutation as portable
from anygemm.experts.parallel.wire import BLOCK, ROW_BYTES, SUM_DTYPE, Rows, Tokens, Wire
from anygemm.experts.permutation import ROW_SCHEME
from anygemm.experts.records import Arrivals, Peers
from anygemm.experts.workspace import Cutter
from anygemm.formats.operands import Operand
from anygemm.runtime.kernels import Hinted, KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

DISTANCE_BYTES = 256  # The unit of `Peers.distances`.


class Memory(NamedTuple):
    """Token t of rank r has row `r * capacity + t` of each rank's inbox.

    Rank r's sum for it returns to the row of that same form in its owner's `returns`.
    """

    inbox: Rows  # Its ids are local.
    counts: View  # Each rank's tokens.
    returns: View
    size: int  # In bytes.

    @classmethod
    def cut(cls, slot: int, wire: Wire) -> "Memory":
        cutter, rows = Cutter(slot), wire.ranks * wire.capacity
        inbox = Rows(
            cutter.take((rows, wire.hidden), wire.dtype, ROW_BYTES),
            None if wire.is_bf16 else cutter.take((rows, wire.scale_columns), torch.float32),
            cutter.take((rows, wire.top_k), torch.int32),
            cutter.take((rows, wire.top_k), torch.float32),
        )
        counts = cutter.take((wire.ranks,), torch.int32)
        returns = cutter.take((rows, wire.hidden), SUM_DTYPE, ROW_BYTES)
        return cls(inbox, counts, returns, cutter.used)


def send(plan: Plan, wire: Wire, tokens: Tokens, memory: Memory, peers: Peers, return_rows: View) -> None:
    """`return_rows` gets, for each token and rank, the row of `memory.returns` that will hold a sum, or -1."""
    inbox = memory.inbox
    x, x_scales = tokens.x[:2] if isinstance(tokens.x, Operand) else (tokens.x, None)
    token_block, x_block = tokens.x.block if isinstance(tokens.x, Operand) else (1, BLOCK)
    if not x.numel and x.dtype == inbox.data.dtype:  # An empty pair comes without its scales.
        x_scales = inbox.scales
    arguments = {
        "x": Matrices.vectorised(x),
        "x_scales": x_scales and Matrices.scattered(x_scales),
        "ids": Matrices.scattered(tokens.ids),
        "weights": Matrices.scattered(tokens.weights),
        "inbox_data": _shared(inbox.data, is_bulk=True),
        "inbox_scales": inbox.scales and _shared(inbox.scales),
        "inbox_ids": _shared(inbox.ids),
        "inbox_weights": _shared(inbox.weights),
        "inbox_counts": _shared(memory.counts),
        "peers": peers,
        "return_rows": Pointer(return_rows, hinted=False),
        "tokens": x.shape[0],
        "top_k": wire.top_k,
        "local_experts": wire.local_experts,
        "token_shift": log2(token_block),
        "block_shift": log2(max(x_block // BLOCK, 1)),
        "floor": ROW_SCHEME.floor,
        "columns": Hinted(wire.hidden, wide=False),
    }
    columns, slots = portable.SPREAD_COLUMNS, max(next_power_of_two(wire.top_k), portable.SLOTS)
    call = KernelCall(
        "anygemm.experts.parallel.device.kernels:send_tokens",
        arguments,
        {"BLOCK": BLOCK, "SLOTS": slots, "COLUMNS": columns, "ARCH": plan.device.capability},
        grid=plan.grid(max(x.shape[0] * ceil_div(wire.hidden, columns), 1)),
        warps=1,  # Each warp would repeat the walk over the ranks.
        summary=f"send each token to the ranks of its experts, {columns} columns at a time",
    )
    plan.launch(call)


def return_sums(
    plan: Plan, y: View, slot_rows: View, weights: View, returns: View, arrivals: Arrivals, peers: Peers, expected: int
) -> None:
    """The grid suits `expected` tokens, and still fills the GPU if more arrive."""
    columns = returns.shape[1]
    across = ceil_div(columns, portable.SUM_COLUMNS)
    blocks = max(expected * across, portable.RESIDENT_BLOCKS * plan.device.sms)
    arguments = {
        "y": Matrices.vectorised(y),
        "slot_rows": Matrices.by_rows(slot_rows),
        "weights": Matrices.by_rows(weights),
        "returns": _shared(returns, is_bulk=True),
        "arrivals": arrivals,
        "peers": peers,
        "rows": y.shape[0],
        "top_k": slot_rows.shape[1],
        "columns": Hinted(columns, wide=False),
    }
    call = KernelCall(
        "anygemm.experts.parallel.device.kernels:return_sums",
        arguments,
        {"SLOTS": portable.SLOTS, "COLUMNS": portable.SUM_COLUMNS, "ARCH": plan.device.capability},
        grid=plan.grid(min(blocks, arrivals.limit * across, portable.SUM_BLOCKS_PER_SM * plan.device.sms)),
        warps=portable.SUM_WARPS,
        registers=portable.vector_registers(plan, y, columns, portable.SUM_REGISTERS),
        summary=f"weight and add each token's rows for its owner, {portable.SUM_COLUMNS} columns at a time",
    )
    plan.launch(call)


def _shared(view: View, is_bulk: bool = False) -> Matrices:
    """The same matrix on every rank, as a batch that a rank's distance indexes."""
    stride = DISTANCE_BYTES // view.dtype.itemsize
    if is_bulk:
        return Matrices.vectorised(view)._replace(batch_stride=Hinted(stride))
    return Matrices.by_rows(view)._replace(batch_stride=Long(stride))
