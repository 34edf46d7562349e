"""The transport for any ranks: `all_to_all_single` on packed rows, whose exact counts the host reads first.

The local layer runs on the rows as they are received. A long prompt goes in chunks, and one travels while another is
multiplied. The kernels keep to the `num_sms` setting, so lowering it leaves SMs to NCCL.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anygemm.core.errors import AnygemmError, bad_argument
from anygemm.core.integers import align, ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.experts.arguments import (
    OPTIONAL_TENSORS,
    TENSOR_NAMES,
    WRITTEN_TENSORS,
    LayerOptions,
    LayerTensors,
    with_records,
)
from anygemm.experts.backends import BACKENDS
from anygemm.experts.local import local_layer
from anygemm.experts.parallel.checks import (
    DISPATCH_INPUT_NAMES,
    DispatchInput,
    describe_dispatch,
    describe_parallel_layer,
)
from anygemm.experts.parallel.config import PARTIAL_SUM_DTYPE, GroupConfig
from anygemm.experts.parallel.packing import packed_row_bytes, plan_pack, unpack
from anygemm.experts.parallel.transport import DISPATCH_OUTPUT_NAMES, DispatchOutput, plan_permute_received, plan_reduce
from anygemm.experts.records import Routing
from anygemm.runtime.operation import Operation, is_dry_run
from anygemm.runtime.plan import Plan

MAX_CHUNKS = 4
CHUNK_TOKENS = 1024  # The fewest of a rank's tokens that are worth a chunk, as each chunk reads all weights.
ROW_MULTIPLE = 16  # Row counts are padded to a multiple of at least this.

_EXAMPLE_ROWS = 2  # Stands in for the count of received rows, to compile the kernels before it is known.


class _Splits(NamedTuple):
    """The split sizes of one chunk's dispatch, in rows for each rank. Its combine swaps the two."""

    send: list[int]
    recv: list[int]


class _DispatchLayout(NamedTuple):
    chunks: list[_Splits]  # Every rank has the same number.
    send_tokens: torch.Tensor  # The token of each row that is sent, ordered by chunk, then rank, then token.
    partial_sum_rows: torch.Tensor  # [T, ranks]: the inverse map, or -1 where a token does not go to a rank.

    def by_chunk(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(rows[: len(self.send_tokens)], [sum(splits.send) for splits in self.chunks])


class _CombineHandle(NamedTuple):
    layout: _DispatchLayout
    slot_rows: torch.Tensor
    recv_weights: torch.Tensor


class AllToAll:
    def __init__(self, config: GroupConfig, rank: int, process_group: dist.ProcessGroup, device: torch.device) -> None:
        self._config = config
        self._process_group = process_group
        self._device = device
        local = torch.arange(config.global_experts, dtype=torch.int32, device=device) - rank * config.local_experts
        self._expert_map = local.masked_fill((local < 0) | (local >= config.local_experts), -1)

    def moe(self, tensors: LayerTensors, options: LayerOptions) -> Sequence[torch.Tensor]:
        self._check_call("moe", tensors.x)
        (packed,) = _pack_for_moe(tensors, *options, self._config)
        out = tensors.out
        if out is None:
            dtype = tensors.x.dtype if tensors.x_scales is None else torch.bfloat16
            out = torch.empty(tensors.x.shape, dtype=dtype, device=self._device)
        chunks = min(max(len(packed) // CHUNK_TOKENS, 1), MAX_CHUNKS)
        options = options._replace(expected_tokens=max(ceil_div(len(packed), chunks), 1) * self._config.ranks)
        example = self._local_tensors(tensors, self._empty_packed(_EXAMPLE_ROWS), self._empty_sums(_EXAMPLE_ROWS))
        local_layer.compile(example, *options)
        self._compile_reduce(len(packed), tensors.addend, out)
        if not is_dry_run():
            layout = self._exchange_counts(packed, chunks)
            partial_sums = self._run_chunks(tensors, options, packed, layout)
            _reduce((partial_sums, layout.partial_sum_rows, None, tensors.addend, out))
        return (out,) if tensors.out is None else ()

    def dispatch(self, tensors: DispatchInput, alignment: int | None) -> tuple[DispatchOutput, _CombineHandle]:
        self._check_call("dispatch", tensors.x)
        (packed,) = _pack_for_dispatch(tensors, self._config, alignment is None)
        options = self._config, alignment, max(len(packed), 1) * self._config.ranks
        out = DispatchOutput.allocate(self._config, _EXAMPLE_ROWS, alignment, self._device)
        received = self._empty_packed(_EXAMPLE_ROWS)
        _permute.compile((received, self._expert_map, *out), *options)
        if is_dry_run():
            layout = _DispatchLayout([], self._expert_map[:0], self._empty_sum_rows(len(packed)))
        else:
            layout = self._exchange_counts(packed, 1)
            received, work = self._start_dispatch(packed, layout.send_tokens, layout.chunks[0])
            work.wait()
            out = DispatchOutput.allocate(self._config, len(received), alignment, self._device)
            _permute((received, self._expert_map, *out), *options)
        return out, _CombineHandle(layout, out.slot_rows, self._unpack(received).topk_weights.contiguous())

    def combine(self, y: torch.Tensor, handle: _CombineHandle, out: torch.Tensor) -> None:
        self._check_call("combine", y)
        layout, slot_rows, weights = handle
        local_sums = self._empty_sums(len(slot_rows))
        self._compile_reduce(len(layout.partial_sum_rows), None, out)
        _reduce((y, slot_rows, weights, None, local_sums))
        if not is_dry_run():
            partial_sums, splits = self._empty_sums(self._padded(len(layout.send_tokens))), layout.chunks[0]
            self._start_all_to_all(partial_sums, local_sums, splits.send, splits.recv).wait()
            _reduce((partial_sums, layout.partial_sum_rows, None, None, out))

    def _check_call(self, operation: str, first: object) -> None:
        if isinstance(first, torch.Tensor) and first.device != self._device:
            raise bad_argument(operation, "the tensors", f"be on {self._device} like the group", first.device)
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise AnygemmError(
                f"{operation}: the all-to-all transport reads counts on the host, so a CUDA graph cannot capture it. "
                'Call it outside the graph, or within a node use transport="symmetric_memory".'
            )

    def _run_chunks(
        self, tensors: LayerTensors, options: LayerOptions, packed: torch.Tensor, layout: _DispatchLayout
    ) -> torch.Tensor:
        """Return the partial sums of this rank's tokens. Each chunk's dispatch starts before the previous one runs."""
        partial_sums, combines = self._empty_sums(self._padded(len(layout.send_tokens))), []
        chunk_tokens, chunk_sums = layout.by_chunk(layout.send_tokens), layout.by_chunk(partial_sums)
        in_flight = self._start_dispatch(packed, chunk_tokens[0], layout.chunks[0])
        for index, splits in enumerate(layout.chunks):
            received, work = in_flight
            if index + 1 < len(layout.chunks):
                in_flight = self._start_dispatch(packed, chunk_tokens[index + 1], layout.chunks[index + 1])
            work.wait()
            local_sums = self._empty_sums(len(received))
            local_layer(self._local_tensors(tensors, received, local_sums), *options)
            combines.append(self._start_all_to_all(chunk_sums[index], local_sums, splits.send, splits.recv))
        for work in combines:
            work.wait()
        return partial_sums

    def _local_tensors(self, tensors: LayerTensors, received: torch.Tensor, out: torch.Tensor) -> LayerTensors:
        """The caller's layer on the received tokens. The addend waits for the last sum, on the source rank."""
        data, scales, ids, weights = self._unpack(received)
        return tensors._replace(
            x=data,
            x_scales=scales,
            topk_ids=ids,
            topk_weights=weights,
            expert_map=self._expert_map,
            addend=None,
            out=out,
        )

    def _exchange_counts(self, packed: torch.Tensor, chunks: int) -> _DispatchLayout:
        """Split this rank's tokens into `chunks`, and tell each rank how many rows it gets in each."""
        ranks, tokens = self._config.ranks, len(packed)
        length = max(ceil_div(tokens, chunks), 1)
        slot_ranks = self._unpack(packed).topk_ids.long().div(self._config.local_experts, rounding_mode="floor")
        is_sent = torch.zeros(MAX_CHUNKS * length, ranks + 1, dtype=torch.bool, device=self._device)
        is_sent[:tokens].scatter_(1, slot_ranks + 1, True)  # Dead slots land in column 0, which is dropped.
        is_sent = is_sent[:, 1:].view(MAX_CHUNKS, length, ranks).transpose(1, 2).contiguous()
        # Each rank gets the row count of each chunk, and then the number of chunks.
        send_counts = torch.full((ranks, MAX_CHUNKS + 1), chunks, device=self._device)
        send_counts[:, :MAX_CHUNKS] = is_sent.sum(2).T
        recv_counts = torch.empty_like(send_counts)
        dist.all_to_all_single(recv_counts, send_counts, group=self._process_group)
        (*send, _), (*recv, chunk_counts) = torch.stack([send_counts.T, recv_counts.T]).tolist()
        splits = [_Splits(*counts) for counts in zip(send, recv, strict=True)][: max(chunk_counts)]
        chunk, rank, token = is_sent.nonzero().T
        token, sum_rows = chunk * length + token, self._empty_sum_rows(tokens).fill_(-1)
        sum_rows[token, rank] = torch.arange(len(token), dtype=torch.int32, device=self._device)
        return _DispatchLayout(splits, token, sum_rows)

    def _start_dispatch(self, packed: torch.Tensor, tokens: torch.Tensor, splits: _Splits) -> tuple[torch.Tensor, Any]:
        """Return the receive buffer, and the work to wait for."""
        count = sum(splits.recv)
        received = self._empty_packed(self._padded(count))
        if count < len(received):
            received[count:].fill_(255)  # The padding's ids become -1.
        rows = packed.view(torch.int64).index_select(0, tokens)  # As uint8, torch would copy a byte at a time.
        return received, self._start_all_to_all(received, rows, splits.recv, splits.send)

    def _start_all_to_all(self, out: torch.Tensor, rows: torch.Tensor, out_splits: list[int], splits: list[int]) -> Any:
        """Rows travel as bytes, since gloo refuses some dtypes. Padding does not travel."""
        out, rows = out[: sum(out_splits)].view(torch.uint8), rows[: sum(splits)].view(torch.uint8)
        return dist.all_to_all_single(out, rows, out_splits, splits, self._process_group, async_op=True)

    def _padded(self, count: int) -> int:
        """Counts change with each routing, and a new shape costs a new plan. So round to eight sizes per doubling."""
        multiple = max(ROW_MULTIPLE, next_power_of_two(count) // 16)
        return min(align(count, multiple), self._config.max_recv_tokens)

    def _compile_reduce(self, tokens: int, addend: torch.Tensor | None, out: torch.Tensor) -> None:
        _reduce.compile((self._empty_sums(_EXAMPLE_ROWS), self._empty_sum_rows(tokens), None, addend, out))

    def _unpack(self, packed: torch.Tensor) -> DispatchInput:
        return DispatchInput._make([view and view.bind([packed]) for view in unpack(View.of(0, packed), self._config)])

    def _empty_packed(self, count: int) -> torch.Tensor:
        return torch.empty(count, packed_row_bytes(self._config), dtype=torch.uint8, device=self._device)

    def _empty_sums(self, count: int) -> torch.Tensor:
        return torch.empty(count, self._config.hidden, dtype=PARTIAL_SUM_DTYPE, device=self._device)

    def _empty_sum_rows(self, tokens: int) -> torch.Tensor:
        return torch.empty(tokens, self._config.ranks, dtype=torch.int32, device=self._device)


def _plan_pack_for_moe(plan: Plan, views: LayerTensors, options: LayerOptions, config: GroupConfig) -> tuple[View]:
    tokens, _ = describe_parallel_layer(plan, config, views, options)
    return (plan_pack(plan, config, tokens),)


def _plan_pack_for_dispatch(plan: Plan, *arguments: Any) -> tuple[View]:
    *views, config, masked = arguments
    return (plan_pack(plan, config, describe_dispatch(plan, config, DispatchInput(*views), masked)),)


def _plan_permute(plan: Plan, received: View, expert_map: View, *arguments: Any) -> tuple[()]:
    *views, config, alignment, expected_tokens = arguments
    backend, payload, out = plan.choose(BACKENDS), unpack(received, config), DispatchOutput(*views)
    if received.numel:
        routing = Routing(payload.topk_ids, expert_map, config.local_experts, expected_tokens)
        plan_permute_received(plan, backend, payload, routing, out, alignment)
    else:
        plan.compute("write the layout of no rows", torch.Tensor.zero_, out.layout)
    return ()


def _plan_reduce(plan: Plan, y: View, rows: View, weights: View | None, addend: View | None, out: View) -> tuple[()]:
    plan_reduce(plan, plan.choose(BACKENDS), y, rows, weights, addend, out)
    return ()


_pack_for_moe = Operation(
    "moe", TENSOR_NAMES, with_records(_plan_pack_for_moe), OPTIONAL_TENSORS, writes=WRITTEN_TENSORS, is_part=True
)
_pack_for_dispatch = Operation("dispatch", DISPATCH_INPUT_NAMES, _plan_pack_for_dispatch, ("the scales of x",))
_permute = Operation("dispatch", ("the rows", "expert_map", *DISPATCH_OUTPUT_NAMES), _plan_permute)
_reduce = Operation(
    "combine",
    ("y", "slot_rows", "weights", "addend", "out"),
    _plan_reduce,
    ("weights", "addend"),
    writes=("out",),
    is_part=True,
)
