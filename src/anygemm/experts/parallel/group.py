"""`ExpertGroup`: the ranks that share a layer's experts."""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from anygemm.core.checks import check_dense, check_dtype, check_flag, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, FP8
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.views import View
from anygemm.experts.arguments import (
    OPTIONAL_TENSORS,
    TENSOR_NAMES,
    WRITTEN_TENSORS,
    LayerOptions,
    LayerTensors,
    with_records,
)
from anygemm.experts.local import allocate_result, plan_local_layer
from anygemm.experts.parallel import rendezvous
from anygemm.experts.parallel.checks import DispatchInput
from anygemm.experts.parallel.transport import Transport
from anygemm.gemm.grouped import check_alignment
from anygemm.runtime import gradients
from anygemm.runtime.operation import Operation, is_dry_run

_ids = itertools.count()
_groups: "weakref.WeakValueDictionary[int, ExpertGroup]" = weakref.WeakValueDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Dispatched:
    """The rows for this rank's experts, and their layout for `grouped_linear` and `activate`.

    It owns its memory, so other calls on the group may come before its `combine`.
    """

    x: Quantized  # [M, H], or [local experts, M, H] if masked. Dead rows are uninitialised.
    ends: torch.Tensor | None  # [local experts], unless masked.
    counts: torch.Tensor | None  # [local experts], if masked.
    _group_id: int = dataclasses.field(repr=False)
    _shape: tuple[int, ...] = dataclasses.field(repr=False)  # The shape of the x that this rank dispatched.
    _handle: Any = dataclasses.field(repr=False)


class ExpertGroup:
    """Spreads a layer's experts over a process group: rank r holds the r-th contiguous range of them.

    All ranks build it together with the same settings, and then make the same calls in the same order, on one stream.
    They may hold different numbers of tokens, or none. A group serves every layer of these sizes.

    A token travels once to each rank that holds one of its experts, in FP8 with blocks of 128 columns (a pair must
    have blocks at least that wide). That rank returns its weighted sum in BF16, and the source rank adds those in
    FP32, in rank order. Under `torch.compile`, `moe` is one node, and `dispatch` and `combine` break the graph.

    A bad argument raises on its own rank before anything is sent, and the others wait for that rank's next call.
    After any other error the ranks must be restarted. Waiting ends at the process group's timeout, which should allow
    a minute or so for a rank that is compiling.

    Args:
        process_group: By default that of all ranks.
        num_experts: The experts of all ranks together, a multiple of the number of ranks.
        top_k: The experts that each token chooses.
        hidden: The hidden size.
        capacity: The most tokens that one rank passes to a call. Any routing of them fits, so none is dropped.
            Symmetric memory holds about `3 * ranks * capacity * hidden` bytes, and sizes each call's workspace and
            launches for `ranks * capacity` tokens, so choose no more than you need.
        token_dtype: `torch.bfloat16` for BF16 weights. Tokens then travel unquantised, and only `moe` sends them.
        transport: "symmetric_memory" for NVIDIA GPUs of one node, "all_to_all" for any ranks, or "auto" for the first
            that can serve. All-to-all waits on the host in each call, so a CUDA graph cannot capture it.
        device: By default the current GPU, or the CPU where there is none.
    """

    def __init__(
        self,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        capacity: int,
        token_dtype: torch.dtype = FP8,
        transport: Literal["auto", "symmetric_memory", "all_to_all"] = "auto",
        device: torch.device | str | int | None = None,
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise bad_argument(rendezvous.NAME, "torch.distributed", "be initialised", "no default process group")
        process_group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(process_group, dist.ProcessGroup):
            raise bad_argument(rendezvous.NAME, "process_group", "be a group that holds this rank", repr(process_group))
        self.device = rendezvous.choose_device(device)
        given = {"num_experts": num_experts, "top_k": top_k, "hidden": hidden, "capacity": capacity}
        formats = {"transport": transport, "token_dtype": token_dtype}
        config = rendezvous.agree_on_config(process_group, self.device, given | formats)
        self.rank, self.ranks, self.capacity = process_group.rank(), config.ranks, config.capacity
        self.local_experts = range(self.rank * config.local_experts, (self.rank + 1) * config.local_experts)
        self.token_dtype = token_dtype
        self._transport: Transport | None
        with torch.inference_mode(False):
            self.transport, self._transport = rendezvous.connect(process_group, self.device, config, transport)
            # Each call claims to write this, so that `torch.compile` neither drops nor reorders one.
            self._effect_token = torch.zeros(1, dtype=torch.int32, device=self.device)
        self._id = next(_ids)
        _groups[self._id] = self

    def dispatch(
        self,
        x: torch.Tensor | Pair,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        masked: bool = False,
        alignment: int = 128,
    ) -> Dispatched:
        """Send each token to the ranks of its experts, and sort what arrives here by expert, then rank, then slot.

        Symmetric memory allocates rows for any routing of `ranks * capacity` tokens: `top_k` for each, or one for each
        local expert if masked. Most are dead, so give `grouped_linear` its `expected_rows`.

        Args:
            x: [..., H]. An FP8 pair, or a float tensor, which is quantised per row in blocks of 128.
            topk_ids: [..., top-k], global, int32 or int64. A slot whose id is no expert's is skipped.
            topk_weights: [..., top-k], in a float type. `combine` applies them.
            masked: Give each expert a matrix of its own. All ranks must agree on this. A token that repeats an id
                then gets one row, and the weights of those slots are added.
            alignment: Unless masked, each expert's first row is a multiple of it.
        """
        name = "dispatch"
        if is_dynamo_compiling():
            untraced: Dispatched = _outside_the_graph(self.dispatch)(
                x, topk_ids, topk_weights, masked=masked, alignment=alignment
            )
            return untraced
        check_dtype(name, "the group's tokens (token_dtype)", self.token_dtype, (FP8,))
        data, scales = (x, None) if isinstance(x, torch.Tensor) else split_pair(name, "x", x)
        tensors = DispatchInput(x=data, x_scales=scales, topk_ids=topk_ids, topk_weights=topk_weights)
        row_alignment = None if check_flag(name, "masked", masked) else check_alignment(name, alignment)
        with torch.no_grad():
            rows, handle = self._open(name).dispatch(tensors, row_alignment)
        gradients.block_backward(name, (rows.data, rows.scales), (), (data, scales, topk_weights))
        ends, counts = (None, rows.layout) if masked else (rows.layout, None)
        return Dispatched(Quantized(rows.data, rows.scales), ends, counts, self._id, tuple(data.shape), handle)

    def combine(self, y: torch.Tensor, dispatched: Dispatched, *, out: torch.Tensor | None = None) -> torch.Tensor:
        """Weight and add each token's rows on the experts' ranks, and add those partial sums on its source rank.

        Args:
            y: The experts' results in BF16, FP16 or FP32, shaped like the data of `dispatched.x`.
            dispatched: What this group's `dispatch` returned.
            out: Shaped like the `x` that was dispatched, in a float type.

        Returns:
            `out`, or a new contiguous tensor of y's dtype.
        """
        name = "combine"
        if is_dynamo_compiling():
            untraced: torch.Tensor = _outside_the_graph(self.combine)(y, dispatched, out=out)
            return untraced
        if not isinstance(dispatched, Dispatched) or dispatched._group_id != self._id:
            actual = "that of another" if isinstance(dispatched, Dispatched) else type(dispatched).__name__
            raise bad_argument(name, "dispatched", "be the result of this group's dispatch", actual)
        check_dtype(name, "y", check_dense(name, "y", y).dtype, FLOAT_DTYPES)
        if y.shape != dispatched.x.data.shape:
            raise bad_argument(name, "y", f"have shape {list(dispatched.x.data.shape)} like the rows", list(y.shape))
        out = y.new_empty(dispatched._shape) if out is None else check_dense(name, "out", out)
        check_output(name, "out", View.of(0, out), dispatched._shape)
        gradients.check_writable(name, out)
        with torch.no_grad():
            self._open(name).combine(y, dispatched._handle, out)
        if not is_dry_run():  # `dispatch` made the rows' scales depend on the routing weights, so they stand in.
            gradients.block_backward(name, (), (out,), (y, dispatched.x.scales, out))
        return out

    def close(self) -> None:
        """Free the buffers. No graph that captured a call may be replayed afterwards."""
        self._transport = None

    def _open(self, operation: str) -> Transport:
        if self._transport is None:
            raise bad_argument(operation, "the group", "be open", "one that was closed")
        return self._transport


class _ParallelLayer(Operation):
    """`moe` with a group, as one opaque call. A compiled graph finds the group by its id."""

    def run(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Sequence[torch.Tensor]:
        """`run_expert_parallel` has put the group's effect token before the tensors, and its id after the options."""
        transport = _groups[options[-1]]._open("moe")
        with torch.no_grad():
            results = transport.moe(LayerTensors._make(tensors[1:]), LayerOptions._make(options[:-1]))
        return results if is_dry_run() else self._block_backward(results, tensors)


def run_expert_parallel(group: ExpertGroup, tensors: LayerTensors, options: LayerOptions) -> Sequence[torch.Tensor]:
    """Return the layer's result, or nothing if `tensors.out` is given."""
    if not isinstance(group, ExpertGroup):
        raise bad_argument("moe", "group", "be None or an ExpertGroup", type(group).__name__)
    return _parallel_layer((group._effect_token, *tensors), *options, group._id)


def _outside_the_graph(function: Any) -> Any:
    return torch.compiler.disable(function, reason="the rows that arrive depend on the other ranks")


_parallel_layer = _ParallelLayer(
    "moe with a group",
    ("the effect token", *TENSOR_NAMES),
    # Only tracing plans this operation, to name a bad argument. The local layer's checks do that.
    with_records(lambda plan, _token, views, options, _id: plan_local_layer(plan, views, options), own_tensors=1),
    OPTIONAL_TENSORS,
    writes=("the effect token", *WRITTEN_TENSORS),
    results=with_records(lambda plan, _token, views, *_: [allocate_result(plan, views)], own_tensors=1),
)
