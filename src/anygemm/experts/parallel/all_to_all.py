"""The transport for anywhere: `all_to_all_single` on rows of bytes, whose exact counts the host reads first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anygemm.core.activations import Activation
from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.parallel.transport import SENT_NAMES, SORTED_NAMES, Sorted, plan_sort, plan_total
from anygemm.experts.parallel.wire import (
    BLOCK,
    ROW_BYTES,
    SUM_DTYPE,
    Rows,
    Tokens,
    Wire,
    describe_sent,
    describe_shared_layer,
)
from anygemm.experts.permutation import ROW_SCHEME
from anygemm.experts.records import Choices
from anygemm.experts.steps import NAMES, OPTIONAL, WRITES, Arguments, Orders, local_layer
from anygemm.formats.backends.reference import repeat_scales
from anygemm.formats.functions import quantize_into
from anygemm.formats.operands import Operand
from anygemm.runtime.operation import Operation, is_dry_run
from anygemm.runtime.plan import Plan

MAX_CHUNKS = 4
CHUNK_TOKENS = 1024  # The fewest of a rank's tokens that are worth a chunk, as each chunk reads all weights.
ROW_GRAIN = 16


class _Trip(NamedTuple):
    """One chunk's rows, by the other rank."""

    sent: list[int]
    received: list[int]


class _Schedule(NamedTuple):
    trips: list[_Trip]  # As many on every rank.
    tokens: torch.Tensor  # Of each row that is sent: by chunk, then rank, then token.
    return_rows: torch.Tensor  # [T, ranks]: that row, or -1.

    def split(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(rows, [sum(trip.sent) for trip in self.trips])


class _WayBack(NamedTuple):
    schedule: _Schedule
    slot_rows: torch.Tensor
    weights: torch.Tensor


class AllToAll:
    def __init__(self, wire: Wire, rank: int, process_group: dist.ProcessGroup, device: torch.device) -> None:
        self._wire = wire
        self._process_group = process_group
        self._device = device
        local = torch.arange(wire.experts, dtype=torch.int32, device=device) - rank * wire.local_experts
        self._expert_map = local.masked_fill((local < 0) | (local >= wire.local_experts), -1)

    def moe(self, tensors: Arguments, activation: Activation, orders: Orders) -> Sequence[torch.Tensor]:
        self._check_call("moe", tensors.x)
        (rows,) = _pack_layer(tensors, self._wire, activation, orders)
        out = tensors.out
        if out is None:
            dtype = tensors.x.dtype if tensors.x_scales is None else torch.bfloat16
            out = torch.empty(tensors.x.shape, dtype=dtype, device=self._device)
        chunks = min(max(len(rows) // CHUNK_TOKENS, 1), MAX_CHUNKS)
        # Kernels are chosen by what is known before the counts are, so that they compile before any wait.
        options = activation, orders, max(ceil_div(len(rows), chunks), 1) * self._wire.ranks

        def layer(arrived: torch.Tensor, sums: torch.Tensor) -> Arguments:
            data, scales, ids, weights = self._unpack(arrived)
            routing = {"ids": ids, "weights": weights, "expert_map": self._expert_map}
            return tensors._replace(x=data, x_scales=scales, **routing, addend=None, out=sums)

        local_layer.compile(layer(self._rows(2), self._sums(2)), *options)
        self._compile_total(len(rows), tensors.addend, out)
        if not is_dry_run():
            schedule = self._agree(rows, chunks)
            returns, returning = self._sums(self._padded(len(schedule.tokens))), []
            parts, places = schedule.split(schedule.tokens), schedule.split(returns[: len(schedule.tokens)])
            following = self._send(rows, parts[0], schedule.trips[0])
            for index, trip in enumerate(schedule.trips):
                arrived, arriving = following
                if index + 1 < len(parts):
                    following = self._send(rows, parts[index + 1], schedule.trips[index + 1])
                arriving.wait()
                sums = self._sums(len(arrived))
                local_layer(layer(arrived, sums), *options)
                returning.append(self._exchange(places[index], sums, trip.sent, trip.received))
            for work in returning:
                work.wait()
            _total((returns, schedule.return_rows, None, tensors.addend, out))
        return (out,) if tensors.out is None else ()

    def dispatch(self, tensors: Sequence[Any], alignment: int | None) -> tuple[Sorted, _WayBack]:
        self._check_call("dispatch", tensors[0])
        (rows,) = _pack(tensors, self._wire, alignment is None)
        options = self._wire, alignment, max(len(rows), 1) * self._wire.ranks
        result = Sorted.allocate(self._wire, 2, alignment, self._device)
        arrived = self._rows(2)
        _sort.compile((arrived, self._expert_map, *result), *options)
        if is_dry_run():
            schedule = _Schedule([], self._expert_map[:0], self._return_rows(len(rows)))
        else:
            schedule = self._agree(rows, 1)
            arrived, arriving = self._send(rows, schedule.tokens, schedule.trips[0])
            arriving.wait()
            result = Sorted.allocate(self._wire, len(arrived), alignment, self._device)
            _sort((arrived, self._expert_map, *result), *options)
        return result, _WayBack(schedule, result.slot_rows, self._unpack(arrived)[3].contiguous())

    def combine(self, y: torch.Tensor, way_back: _WayBack, out: torch.Tensor) -> None:
        self._check_call("combine", y)
        schedule, slot_rows, weights = way_back
        sums = self._sums(len(slot_rows))
        self._compile_total(len(schedule.return_rows), None, out)
        _total((y, slot_rows, weights, None, sums))
        if not is_dry_run():
            returns = self._sums(self._padded(len(schedule.tokens)))
            self._exchange(returns, sums, *schedule.trips[0]).wait()
            _total((returns, schedule.return_rows, None, None, out))

    def _check_call(self, operation: str, first: object) -> None:
        if isinstance(first, torch.Tensor) and first.device != self._device:
            raise bad_argument(operation, "the tensors", f"be on {self._device} like the group", first.device)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise AnygemmError(
                f"{operation}: the all-to-all transport reads counts on the host, so a CUDA graph cannot capture it. "
                'Call it outside the graph, or within a node use transport="symmetric_memory".'
            )

    def _agree(self, rows: torch.Tensor, chunks: int) -> _Schedule:
        """Cut this rank's tokens into `chunks`, and swap counts with the other ranks."""
        (ranks, local_experts), tokens = (self._wire.ranks, self._wire.local_experts), len(rows)
        length = max(ceil_div(tokens, chunks), 1)
        owners = self._unpack(rows)[2].long().div(local_experts, rounding_mode="floor") + 1  # Dead slots get 0.
        is_needed = torch.zeros(MAX_CHUNKS * length, ranks + 1, dtype=torch.bool, device=self._device)
        is_needed[:tokens].scatter_(1, owners, True)
        is_needed = is_needed[:, 1:].view(MAX_CHUNKS, length, ranks).transpose(1, 2).contiguous()
        told = torch.full((ranks, MAX_CHUNKS + 1), chunks, device=self._device)
        told[:, :MAX_CHUNKS] = is_needed.sum(2).T
        heard = torch.empty_like(told)
        dist.all_to_all_single(heard, told, group=self._process_group)
        (*sent, _), (*received, chunk_counts) = torch.stack([told.T, heard.T]).tolist()
        trips = [_Trip(*counts) for counts in zip(sent, received, strict=True)][: max(chunk_counts)]
        chunk, rank, token = is_needed.nonzero().T
        token, return_rows = chunk * length + token, self._return_rows(tokens).fill_(-1)
        return_rows[token, rank] = torch.arange(len(token), dtype=torch.int32, device=self._device)
        return _Schedule(trips, token, return_rows)

    def _send(self, rows: torch.Tensor, tokens: torch.Tensor, trip: _Trip) -> tuple[torch.Tensor, Any]:
        count = sum(trip.received)
        arrived = self._rows(self._padded(count))
        if count < len(arrived):
            arrived[count:].fill_(255)  # Ids of -1.
        words = rows.view(torch.int64).index_select(0, tokens)  # Bytes are copied one at a time.
        return arrived, self._exchange(arrived, words, trip.received, trip.sent)

    def _exchange(self, out: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int]) -> Any:
        """As bytes, since gloo refuses some dtypes. Padding does not travel."""
        out, rows = out[: sum(received)].view(torch.uint8), rows[: sum(sent)].view(torch.uint8)
        return dist.all_to_all_single(out, rows, received, sent, self._process_group, async_op=True)

    def _padded(self, count: int) -> int:
        """Counts change with each routing, and a new shape costs a new plan. So a doubling has at most eight."""
        grain = max(ROW_GRAIN, next_power_of_two(count) // 16)
        return min(align(count, grain), self._wire.ranks * self._wire.capacity)

    def _compile_total(self, tokens: int, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        _total.compile((self._sums(2), self._return_rows(tokens), None, addend, out))

    def _unpack(self, rows: torch.Tensor) -> list[Any]:
        return [view and view.bind([rows]) for view in _columns(View.of(0, rows), self._wire)]

    def _rows(self, count: int) -> torch.Tensor:
        return torch.empty(count, row_bytes(self._wire), dtype=torch.uint8, device=self._device)

    def _sums(self, count: int) -> torch.Tensor:
        return torch.empty(count, self._wire.hidden, dtype=SUM_DTYPE, device=self._device)

    def _return_rows(self, tokens: int) -> torch.Tensor:
        return torch.empty(tokens, self._wire.ranks, dtype=torch.int32, device=self._device)


def row_bytes(wire: Wire) -> int:
    """Of a token as it travels: its data, scales, ids and weights."""
    return align(align(wire.hidden * wire.dtype.itemsize, 4) + 4 * (wire.scale_columns + 2 * wire.top_k), ROW_BYTES)


def _columns(rows: View, wire: Wire) -> Rows:
    offset = 0

    def take(count: int, dtype: torch.dtype) -> View:
        nonlocal offset
        strides = row_bytes(wire) // dtype.itemsize, 1
        view = View(rows.slot, (rows.shape[0], count), strides, dtype, aligned=offset == 0, offset=offset)
        offset += align(count * dtype.itemsize, 4)
        return view

    data, scales = take(wire.hidden, wire.dtype), take(wire.scale_columns, torch.float32)
    return Rows(data, None if wire.is_bf16 else scales, take(wire.top_k, torch.int32), take(wire.top_k, torch.float32))


def _plan_rows(plan: Plan, wire: Wire, tokens: Tokens) -> tuple[View]:
    x, rows = tokens.x, plan.allocate((tokens.ids.shape[0], row_bytes(wire)), torch.uint8)
    data, scales, ids, weights = _columns(rows, wire)
    if not rows.numel:
        return (rows,)
    if isinstance(x, Operand):
        plan.copy("copy the tokens", data, x.data)
        block = x.block[0], max(x.block[1] // BLOCK, 1)
        plan.compute("copy their scales", _copy_scales, scales, x.scales, block)
    elif scales:
        quantize_into(plan, x, Operand.of(data, scales, (1, BLOCK)), ROW_SCHEME)
    else:
        plan.copy("copy the tokens", data, x)
    plan.compute("copy the ids", _copy_ids, ids, tokens.ids, wire.experts)
    plan.copy("copy the routing weights", weights, tokens.weights)
    return (rows,)


def _copy_scales(out: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]) -> None:
    is_spread = scales.shape != out.shape
    out.copy_(repeat_scales(scales, out.shape, (min(block[0], len(out)), block[1])) if is_spread else scales)


def _copy_ids(out: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
    out.copy_(ids.masked_fill((ids < 0) | (ids >= experts), -1))


def _plan_pack(plan: Plan, *arguments: Any) -> tuple[View]:
    x, x_scales, ids, weights, wire, merges = arguments
    return _plan_rows(plan, wire, describe_sent(plan, wire, x, x_scales, ids, weights, merges))


def _plan_pack_layer(plan: Plan, *arguments: Any) -> tuple[View]:
    *tensors, wire, activation, orders = arguments
    return _plan_rows(plan, wire, describe_shared_layer(plan, wire, Arguments(*tensors), activation, orders)[0])


def _plan_sort(plan: Plan, arrived: View, expert_map: View, *arguments: Any) -> tuple[()]:
    *views, wire, alignment, expected_tokens = arguments
    rows, result = _columns(arrived, wire), Sorted(*views)
    if arrived.numel:
        plan_sort(plan, rows, Choices(rows.ids, expert_map, wire.local_experts, expected_tokens), result, alignment)
    else:
        plan.compute("write the layout of no rows", torch.Tensor.zero_, result.layout)
    return ()


_pack = Operation("dispatch", SENT_NAMES, _plan_pack, OPTIONAL)
_pack_layer = Operation("moe", NAMES, _plan_pack_layer, OPTIONAL, writes=WRITES, is_part=True)
_sort = Operation("dispatch", ("the rows", "expert_map", *SORTED_NAMES), _plan_sort)
_total = Operation(
    "combine",
    ("y", "slot_rows", "weights", "addend", "out"),
    plan_total,
    ("weights", "addend"),
    writes=("out",),
    is_part=True,
)
